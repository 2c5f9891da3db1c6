"""Construction of a forecaster for each site from a run and readings."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from commonwatt.core.series import SiteSeries
from commonwatt.errors import ReadingsError
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.members.runner import MemberRunner
from commonwatt.model.registry import initialize_weights
from commonwatt.readings import Sources, read_sites
from commonwatt.readings.site_builder import SiteBuilder
from commonwatt.settings.inputs import InputSettings
from commonwatt.site.site_model import SiteModel
from commonwatt.training.run import Run, RunLike, load_run

log = logging.getLogger("commonwatt")


def build_forecasters(
    run: RunLike, readings: Sources, member_runners: Sequence[MemberRunner] = (), **inputs: Any
) -> list[SiteForecaster]:
    """Return a forecaster for each site in `readings`. A site that is not in `run` uses the shared model."""
    run = load_run(run)
    site_series = read_sites(readings, resolve_input_settings(run, **inputs), run.info_by_name, run.sites)
    return [
        SiteForecaster(_get_site_model(run, series), series, run.settings, member_runners) for series in site_series
    ]


def create_site_builder(run: Run, settings: InputSettings) -> SiteBuilder:
    return SiteBuilder(settings, run.info_by_name, run.sites)


def resolve_input_settings(run: Run, **inputs: Any) -> InputSettings:
    """Return the input settings stored in `run`, overridden by `inputs`."""
    overrides = InputSettings.from_values(**inputs)
    for name, path in (("sites", overrides.sites), ("events", overrides.events)):
        if isinstance(path, Path) and not path.expanduser().exists():
            raise ReadingsError(f"There is no {name} file {path}; check the path passed to --{name}.")
    stored_values = {name: getattr(run.settings, name) for name in InputSettings.model_fields}
    return InputSettings.from_values(**stored_values | inputs)


def _get_site_model(run: Run, series: SiteSeries) -> SiteModel:
    if series.info.name in run.sites:
        return run.sites[series.info.name]
    fallback_name = "shared" if run.shared else "initial"
    log.warning(
        f"Site {series.info.name!r} took no part in this run, so its forecasts come from the {fallback_name} model; "
        "if it is one of the run's sites, name it in the file or with --site-name."
    )
    weights = run.shared or initialize_weights(run.settings)
    return SiteModel(series.info, series.step_s, series.start_s, {"shared": weights})
