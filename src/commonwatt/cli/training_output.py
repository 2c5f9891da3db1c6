"""The progress bar and the run summary that commands print."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from commonwatt.coordinator.summary import RunSummary
from commonwatt.core.text import sanitize_terminal_text
from commonwatt.members.loading import MemberLoader
from commonwatt.readings import Sources
from commonwatt.training.run import Run


@contextmanager
def show_progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback that draws a bar on a terminal, and otherwise prints a line for each new stage."""
    console = Console(stderr=True, markup=False, highlight=False)
    last_stage = "Reading"
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(last_stage, total=None)

        def update_progress(stage: str, completed: int, total: int) -> None:
            nonlocal last_stage
            progress.update(task, description=stage, completed=completed, total=total)
            if stage != last_stage and not console.is_terminal:
                last_stage = stage
                console.print(stage)

        yield update_progress


def print_run_summary(run: Run, run_directory: Path) -> None:
    numeric_columns = (Column(title, justify="right") for title in ("RMSE kW", "Persistence kW", "Skill"))
    table = Table(
        Column("Site", overflow="fold"),
        "Kind",
        *numeric_columns,
        title="On each site's validation period",
        box=box.SIMPLE_HEAD,
    )
    for name, model in run.sites.items():
        rmse_cells = (_format_kw(model.scores.get(key)) for key in ("rmse_kw", "persistence_rmse_kw"))
        skill_cell = f"{model.scores['skill']:.0%}" if "skill" in model.scores else "-"
        table.add_row(sanitize_terminal_text(name), model.info.kind, *rmse_cells, skill_cell)
    lines = [f"{', '.join(map(sanitize_terminal_text, names))}: {note}" for note, names in run.notes.items()]
    lines += [
        "Skill is how far the error is below that of persistence.",
        *_iter_summary_lines(run.summary),
        f"Wrote {run_directory}.",
    ]
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print("\n".join(lines), soft_wrap=True)


def print_member_weights(run: Run, readings: Sources, member_loader: MemberLoader) -> None:
    """Fit and print the weights of the run's external members, if it has any."""
    if not run.member_names:
        return
    from commonwatt.forecasting.members.summary import summarize_members

    Console(stderr=True).print("Weighting the external members on past forecasts")
    text_columns = (Column(title, overflow="fold") for title in ("Site", "Member"))
    numeric_columns = (Column(title, justify="right") for title in ("Weight", "RMSE over the networks'"))
    table = Table(*text_columns, *numeric_columns, box=box.SIMPLE_HEAD)
    for site_name, member_name, weight, error_ratio in summarize_members(run, readings, member_loader):
        ratio_cell = "-" if math.isnan(error_ratio) else f"{error_ratio:.2f}"
        table.add_row(*map(sanitize_terminal_text, (site_name, member_name)), f"{weight:.0%}", ratio_cell)
    Console(markup=False, emoji=False, highlight=False).print(table)


def _iter_summary_lines(summary: RunSummary) -> Iterator[str]:
    if summary.kept_round is not None and summary.rounds:
        source = f"those of round {summary.kept_round}" if summary.kept_round else "the starting ones, which none beat"
        yield f"Rounds run: {summary.rounds}. The shared weights are {source}."
    if unapplied_count := sum(report.outcome != "applied" for report in summary.history):
        yield f"Rounds skipped, refused or rolled back: {unapplied_count}. summary.json has the details."
    if summary.privacy:
        yield summary.privacy.describe()
    elif summary.mode == "federated":
        yield "No noise was added, so there is no privacy guarantee; --epsilon gives one."


def _format_kw(value_kw: float | None) -> str:
    if value_kw is None:
        return "-"
    return f"{value_kw:,.0f}" if value_kw >= 100 else f"{value_kw:.3g}"
