"""Selection of a site's restatement. Declared events are removed first, then covariates, then level changes."""

import math

from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.covariates.restatement import build_covariate_restatement
from commonwatt.forecasting.events.declared import DeclaredEvents
from commonwatt.forecasting.events.detection_cache import get_level_histories
from commonwatt.forecasting.events.level_changes import LevelChanges
from commonwatt.forecasting.events.outages import find_ended_outages
from commonwatt.forecasting.events.restatement import RestatedForecasts
from commonwatt.forecasting.site_memo import SiteMemo
from commonwatt.forecasting.validation.delivery import ValidatedDelivery


def build_restated_forecasts(
    series: SiteSeries, delivery: ValidatedDelivery, detection_end: int | None, memo: SiteMemo | None
) -> tuple[RestatedForecasts | None, float]:
    """Return the restatement, or None if `series` needs none, and the first end index that it does not serve.

    Level changes are detected for forecasts from the readings before `detection_end`; None disables that.
    """
    if series.events:
        return RestatedForecasts(DeclaredEvents(series)), math.inf
    if covariates := build_covariate_restatement(series, delivery):
        return RestatedForecasts(covariates), math.inf
    if detection_end is None:
        return None, math.inf
    usable = delivery.usable
    histories, valid_until = (memo.get_level_histories if memo else get_level_histories)(usable, detection_end)
    outages = find_ended_outages(series, usable)
    if not histories and not outages:
        return None, valid_until
    return RestatedForecasts(LevelChanges(series, usable, histories, outages)), valid_until
