"""Undeclared outages of a PV site. The model follows one while it lasts, and does not see it afterwards."""

import numpy as np

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries

_MAX_IDLE_FRACTION_OF_PEAK = 0.002
_MIN_DURATION_S = 2 * DAY_S


def find_ended_outages(series: SiteSeries, usable: SiteSeries) -> list[slice]:
    """Return the periods without output. Each is known from the reading at its `stop`. `find_dropouts` covers load."""
    if series.info.kind != "pv":
        return []
    delivered_kw = series.delivered_kw
    output_indices = np.flatnonzero(usable.power_kw > _MAX_IDLE_FRACTION_OF_PEAK * np.fmax.accumulate(usable.power_kw))
    gaps = np.flatnonzero(np.diff(output_indices) * series.step_s > _MIN_DURATION_S)
    periods = [slice(int(output_indices[gap]) + 1, int(output_indices[gap + 1])) for gap in gaps]
    # A gap in the readings is no outage.
    return [period for period in periods if np.isfinite(delivered_kw[period]).sum() * series.step_s > DAY_S]
