"""Detection of covariates that a forecast lacks."""

from collections.abc import Iterator

import numpy as np

from commonwatt.core.arrays import Bools, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.site.site_model import SiteModel

_MAX_PAST_AGE_S = 3 * DAY_S
_PROBE_SPACING_S = 3600


def iter_missing_covariates(
    model: SiteModel, series: SiteSeries, issue_indices: Ints, targets: Ints
) -> Iterator[tuple[str, Bools]]:
    """Yield each covariate of `model` or `series` that some of `targets` [origin, lead] lack, with their mask."""
    trained_names = model.statistics.covariate_names if model.statistics else ()
    for name in sorted({*trained_names, *series.covariates}):
        covariate, issue_s = series.covariates.get(name), series.get_times_s(issue_indices)[:, None]
        if covariate is None:
            is_missing: Bools = np.ones((1, 1), bool)
        elif covariate.is_future:
            is_missing = np.isnan(covariate.get_latest_available(targets, issue_s))
        else:
            ages = np.arange(1, _MAX_PAST_AGE_S // series.step_s + 1, max(_PROBE_SPACING_S // series.step_s, 1))
            recent_values = covariate.get_latest_available(issue_indices[:, None] - ages, issue_s)
            is_missing = np.asarray(np.isnan(recent_values).all(1, keepdims=True))
        if is_missing.any():
            yield name, np.broadcast_to(is_missing, targets.shape)
