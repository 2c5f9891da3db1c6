"""The "Accuracy" section: the verdict, and a table of every site's scores."""

from collections.abc import Collection, Sequence

import numpy as np

from commonwatt.core import metrics
from commonwatt.evaluation.backtest_result import BacktestResult, estimate_gain
from commonwatt.evaluation.baselines import BASELINE_LABELS, can_retrain
from commonwatt.evaluation.gain_split import split_gain
from commonwatt.evaluation.significance import CONFIDENCE_LEVEL, GainEstimate
from commonwatt.evaluation.verdict import JOINING_LABELS, build_backtest_verdict
from commonwatt.model.registry import get_architecture
from commonwatt.reporting.page import (
    Block,
    Cell,
    CellValue,
    Note,
    StatCard,
    StatCardRow,
    Table,
    Text,
    Tone,
    format_percent,
)
from commonwatt.reporting.plain_summary import format_relative_error
from commonwatt.reporting.report.exchange_plot import format_latency, plot_median_late_site
from commonwatt.reporting.report.sampling import MAX_UNSAMPLED_SITES, RETRAINED_SITE_COUNT
from commonwatt.reporting.verdict import (
    build_gain_card,
    build_gain_cell,
    build_verdict_note,
    get_gain_parts,
    get_outcome_tone,
)
from commonwatt.training.run import Run

_SITE_KIND_LABELS = {"load": "load", "pv": "PV"}
_LOCAL_GAIN_LABEL = f"Gain over {BASELINE_LABELS['local']}"
_PERSISTENCE_CAPTION = "Persistence repeats the latest reading or, more than two hours ahead, the latest day."
_BACKTEST_CAPTION = (
    "Typically off: the mean absolute error as a share of the mean reading. "
    "A gain is the share of the baseline's root mean squared error (RMSE) that is saved, with its "
    f"{CONFIDENCE_LEVEL:.0%} confidence interval. It is too uncertain if the test days allow both a gain and twice the "
    f"baseline's error. {_PERSISTENCE_CAPTION} PV counts by day only."
)
_PARTS_CAPTION = (
    "The exchange's part compares the forecasts with and without the neighbors' signals. That of the shared weights "
    "compares the latter with training alone. A site without signals has no parts."
)


def get_coverage_tone(coverage: float) -> Tone:
    return "plain" if abs(coverage - 0.8) <= 0.1 else "warn"


def build_coverage_card(label: str, coverage: float) -> StatCard:
    return StatCard(label, format_percent(coverage), "ideally 80%", get_coverage_tone(coverage))


def build_backtest_overview(run: Run, results: Sequence[BacktestResult], compare: bool) -> tuple[Note, list[Block]]:
    """Return the verdict and the blocks that follow it. `compare` is whether training alone was to be a baseline."""
    estimate_by_label = _estimate_gains(results)
    gain_cards = [build_gain_card(label, estimate) for label, estimate in estimate_by_label.items()]
    gain_parts = get_gain_parts(split_gain(results))
    gain_cards[1:1] = [build_gain_card(label, estimate) for label, estimate in gain_parts.items()]
    mean_coverage = float(np.mean([result.coverage for result in results]))
    cards = StatCardRow([*gain_cards, build_coverage_card("Inside the 80% band", mean_coverage)])
    columns = ["Site", "Joining"] if _LOCAL_GAIN_LABEL in estimate_by_label else ["Site"]
    columns += ["Typically off", *estimate_by_label, "RMSE, kW", "Inside the 80% band", "Test days", "Kind"]
    table = Table(columns, [_build_site_row(result, estimate_by_label) for result in results], _BACKTEST_CAPTION)
    verdict = build_backtest_verdict(results, run.summary.kept_round)
    blocks = [cards, *plot_median_late_site(results), table]
    blocks += [_build_parts_table(results, gain_parts)] if gain_parts else []
    return build_verdict_note(verdict), [*blocks, *_build_site_notes(run), *_build_caveats(run, results, compare)]


def build_validation_overview(run: Run, linked_sites: Collection[str]) -> tuple[Note, list[Block]]:
    """Return the verdict and the blocks that follow it, from the validation scores, for a report with no backtest.

    `linked_sites` are the sites that have a choice in the page's picker.
    """
    rows = [
        [
            Cell(name, is_picker_link=name in linked_sites),
            format_percent(model.scores.get("skill"), 1, signed=True),
            model.scores.get("rmse_kw"),
            model.scores.get("persistence_rmse_kw"),
            _SITE_KIND_LABELS[model.info.kind],
        ]
        for name, model in run.sites.items()
    ]
    caption = f"On each site's validation period, the last part of its training data. {_PERSISTENCE_CAPTION}"
    table = Table(["Site", "Gain over persistence", "RMSE, kW", "Persistence, kW", "Kind"], rows, caption)
    skills = [
        metrics.compute_skill(model.scores["rmse_kw"], model.scores["persistence_rmse_kw"])
        for model in run.sites.values()
        if "skill" in model.scores
    ]
    if skills:
        better_count = sum(skill > 0 for skill in skills)
        headline = f"In validation the forecasts beat repeating past readings at {better_count} of {len(skills)} sites."
        if linked_sites:
            advice = "The readings given have nothing to test on; give later ones, or a shorter --latency."
        else:
            advice = (
                "Give the readings as well, later ones too, to see the forecasts tested and whether joining helped."
            )
        note = Note(headline, advice, "good" if better_count == len(skills) else "warn")
    else:
        note = Note("There are too few readings to judge the forecasts.", "Report again after a week or more of them.")
    return note, [table, *_build_site_notes(run)]


def _estimate_gains(results: Sequence[BacktestResult]) -> dict[str, GainEstimate]:
    """Return the gain over each baseline that `results` have, by label."""
    return {
        f"Gain over {label}": estimate
        for baseline, label in BASELINE_LABELS.items()
        if (estimate := estimate_gain(results, baseline))
    }


def _build_parts_table(results: Sequence[BacktestResult], part_labels: Collection[str]) -> Table:
    rows: list[list[CellValue]] = [
        [
            Cell(result.series.info.name, is_picker_link=True),
            f"{format_latency(result)} late" if result.latency_steps else "live",
            *map(build_gain_cell, map(get_gain_parts(split_gain([result])).get, part_labels)),
        ]
        for result in results
    ]
    return Table(["Site", "Readings", *part_labels], rows, _PARTS_CAPTION)


def _build_site_row(result: BacktestResult, gain_labels: Collection[str]) -> list[CellValue]:
    estimate_by_label = _estimate_gains([result])
    row: list[CellValue] = [Cell(result.series.info.name, is_picker_link=True)]
    if local_estimate := estimate_by_label.get(_LOCAL_GAIN_LABEL):
        row.append(Cell(JOINING_LABELS[local_estimate.outcome], get_outcome_tone(local_estimate.outcome)))
    elif _LOCAL_GAIN_LABEL in gain_labels:
        row.append("not compared")
    row.append(format_relative_error(result.relative_error))
    row += [build_gain_cell(estimate_by_label.get(label)) for label in gain_labels]
    return [
        *row,
        result.rmse_kw,
        Cell(format_percent(result.coverage), get_coverage_tone(result.coverage)),
        result.day_count,
        _SITE_KIND_LABELS[result.series.info.kind],
    ]


def _build_caveats(run: Run, results: Sequence[BacktestResult], compare: bool) -> list[Block]:
    caveats = []
    has_local_baseline = ["local" in result.baselines_kw for result in results]
    is_pretrained = get_architecture(run.settings).is_pretrained(run.settings)
    if is_pretrained and any(has_local_baseline):
        caveats.append(
            "Training alone also starts from the pretrained weights, so the gain over it is only what the others add."
        )
    if len(results) > MAX_UNSAMPLED_SITES:
        origin_count = int(np.median([len(result.origins) for result in results]))
        caveats.append(
            f"Each site is tested on about {origin_count:,} forecasts, at origins spread at random over its "
            "test period. That is enough for the figures over all sites, but those of a single site are less certain."
        )
    if (
        any(has_local_baseline)
        and not all(has_local_baseline)
        and sum(map(can_retrain, results)) > RETRAINED_SITE_COUNT
    ):
        caveats.append(
            f"Whether joining helped is tested at a random sample of {RETRAINED_SITE_COUNT} sites; the confidence "
            "interval covers the choice of days but not that of the sites. commonwatt compare tests every site."
        )
    if validation_count := sum(result.uses_validation_period for result in results):
        subject = "The sites are" if validation_count == len(results) else f"Of the sites, {validation_count} are"
        caveats.append(
            f"{subject} tested on the validation period, for lack of later readings. The networks did not learn from "
            "it, but it chose when they stopped, so the errors are a little optimistic."
        )
    if run.summary.mode == "federated" and not compare:
        caveats.append("Whether joining helped was not tested. To test it, write the report without --no-compare.")
    elif run.summary.mode == "federated" and not all(map(can_retrain, results)):
        caveats.append(
            "Whether joining helped was not tested at sites whose readings start later than their training data. "
            "To test it, give the earlier readings too."
        )
    return [Text(caveat) for caveat in caveats]


def _build_site_notes(run: Run) -> list[Block]:
    return [Text(f"{', '.join(site_names)}: {note}") for note, site_names in run.notes.items()]
