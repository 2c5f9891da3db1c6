"""The `train` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from commonwatt.cli.options import TRAINING_SECTIONS, ConfigOption, PresetOption, ReadingsArgument, with_options
from commonwatt.settings.members import MemberSettings


@with_options(*TRAINING_SECTIONS, MemberSettings)
def train(
    readings: ReadingsArgument,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The output directory. An interrupted run resumes.")],
    preset: PresetOption = None,
    config: ConfigOption = None,
    start_from: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Continue from this run's weights and settings.")
    ] = None,
    **options: Any,
) -> None:
    """Train every site on this machine."""
    from commonwatt.coordinator.strategies.custom import register_aggregation_option
    from commonwatt.settings import resolve_settings

    member = options.pop("member", None)
    options = register_aggregation_option(options)
    if start_from is None:
        resolve_settings(preset, config, **options)  # Rejects an invalid option before the slow imports below.
    from commonwatt.cli.training_output import print_member_weights, print_run_summary, show_progress_bar
    from commonwatt.members.loading import MemberLoader
    from commonwatt.training import simulation

    member_loader = MemberLoader(member)
    with show_progress_bar() as on_progress:
        run = simulation.train(readings, out, preset, config, on_progress, start_from, member_loader, **options)
    print_run_summary(run, out)
    print_member_weights(run, readings, member_loader)
