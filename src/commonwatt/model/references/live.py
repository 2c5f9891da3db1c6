"""Forecasts from the newest anchors, which resume the features from a state that is cached once a day.

Sites that share a calendar, their anchors and their leads are computed together. Indices that are common to sites are
*epoch steps*, counted from 1970-01-01.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Floats, Ints, Weights
from commonwatt.core.batch_memo import BatchMemo
from commonwatt.core.batches import map_batches
from commonwatt.core.cache import Arrays
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features import profiles
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.features.gridded_sites import GriddedSites, get_stacking_key
from commonwatt.features.rolling_state import ResumedStatistics, StateRecorder
from commonwatt.features.solar import ClearSky
from commonwatt.features.table import FeatureTable
from commonwatt.model.daily_fits import WEATHER_LOOKAHEAD_S
from commonwatt.model.references.history import SOLAR_DRIFT_NAMES, FeatureMemo, HistoryFeatures
from commonwatt.model.references.inference import start_forecasts
from commonwatt.model.references.network_inputs import NetworkInputs
from commonwatt.model.references.ridge import FittedRidge
from commonwatt.model.refitting import compute_lead_knots, stack_arrays

_SITES_PER_BATCH = 256
_LEAD_DAYS = (3, 9, 32, 128)
"""A cached feature state serves the leads up to one of these."""


@dataclass(frozen=True)
class LiveState:
    """What one site's forecasts share during a day, at the leads with the same `find_live_knots` and `lead_days`."""

    members: Sequence[Weights]
    lead_days: int
    features: Arrays
    """From `pack_feature_state`."""
    ridge: Arrays
    """`table` [row, knot, day] from `first_day` on, counted from 1970-01-01."""
    memo: FeatureMemo = field(default_factory=FeatureMemo)
    batch_memo: BatchMemo = field(default_factory=BatchMemo)

    @lazy_property
    def batch_key(self) -> Hashable:
        return self.ridge["table"].shape, self.features["layout"].tobytes(), self.ridge["first_day"].tobytes()


class LiveRequest(NamedTuple):
    """The arguments of `SiteDataset.predict`, with the cached state that they need."""

    series: SiteSeries
    anchors: Ints
    leads: Ints
    origins: Ints
    state: LiveState

    def advance(self, series: SiteSeries, anchors: Ints, leads: Ints, origins: Ints) -> "LiveRequest | None":
        is_served = find_lead_days(leads.max().item() * series.step_s) == self.state.lead_days
        return LiveRequest(series, anchors, leads, origins, self.state) if is_served else None

    def get_batch_key(self) -> Hashable:
        epoch_step = self.series.start_s // self.series.step_s
        epoch_steps = [index + epoch_step for index in (*self.anchors.tolist(), *self.origins.tolist())]
        return get_stacking_key(self.series), self.state.batch_key, self.leads.tobytes(), *epoch_steps


def find_lead_days(max_lead_s: int) -> int | None:
    """Return `LiveState.lead_days`, or None if no state serves so long a lead."""
    return next((days for days in _LEAD_DAYS if max_lead_s + WEATHER_LOOKAHEAD_S <= days * DAY_S), None)


def pack_feature_state(inputs: NetworkInputs, recorder: StateRecorder, end_index: int) -> Arrays:
    """Return the state of `inputs`, which were built with `recorder`, for targets before the grid index `end_index`."""
    grid, resume_index = inputs.grid, recorder.resume_index
    start_index = max(resume_index // grid.steps_per_day - profiles.HISTORY_DAYS - 1, 0) * grid.steps_per_day
    epoch_steps = np.array([start_index, resume_index, end_index]) + grid.start_epoch_step
    clear_sky = {name: values[0, start_index:end_index] for name, values in vars(inputs.history.clear_sky).items()}
    drift = {name: inputs.history.solar_drift[name][0, resume_index:end_index] for name in SOLAR_DRIFT_NAMES}
    return (
        clear_sky | drift | {"layout": np.append(epoch_steps, recorder.max_step_count), "rolling": recorder.get_state()}
    )


def restore_ridge(grid: CalendarGrid, states: Sequence[Arrays]) -> FittedRidge:
    """Return the ridge of the sites with these values of `LiveState.ridge`."""
    first_day = states[0]["first_day"].item() - grid.start_epoch_step // grid.steps_per_day
    return FittedRidge(grid, np.stack([state["table"] for state in states], axis=1), first_day)


def start_live(requests: Sequence[LiveRequest]) -> list[Callable[[], Floats]]:
    """Return a function that waits for each request's result. Those with the same batch key are computed together."""
    return map_batches(start_batch, requests, LiveRequest.get_batch_key, _SITES_PER_BATCH)


def start_batch(requests: Sequence[LiveRequest]) -> list[Callable[[], Floats]]:
    """Like `start_live`, for requests with the same batch key."""
    first, states = requests[0], [request.state for request in requests]
    memo, series, leads = BatchMemo.join([state.batch_memo for state in states]), first.series, first.leads
    start_index = first.state.features["layout"][0].item() - series.start_s // series.step_s
    anchors, origins = first.anchors - start_index, first.origins - start_index

    def start_leads(leads: Ints) -> Callable[[int], Floats]:
        inputs = _resume_inputs(requests, memo, anchors)
        return start_forecasts(inputs, [state.members for state in states], anchors, leads, origins)

    # A silent meter keeps its anchor. Without weather, its forecast for a target is then the same from every origin.
    known = memo.get("forecasts", _KnownForecasts, anchors.tobytes())
    is_repeated, known.is_used = known.is_used, True
    if not is_repeated or series.weather or series.forecast_weather:
        wait_for_site = start_leads(leads)
        return [partial(wait_for_site, site) for site in range(len(requests))]
    if leads.min() not in known.leads or leads.max() not in known.leads:
        lead_range = range(leads.min(), max(_find_max_lead(first), leads.max()) + 1)
        known.wait_for_site, known.leads = start_leads(np.array([lead_range])), lead_range
    select_leads = partial(_select_leads, known.wait_for_site, leads[0] - known.leads.start)
    return [partial(select_leads, site) for site in range(len(requests))]


@dataclass
class _KnownForecasts:
    """The forecasts from one anchor."""

    is_used: bool = False
    leads: range = range(0)
    wait_for_site: Callable[[int], Floats] = field(init=False)


def _select_leads(wait_for_site: Callable[[int], Floats], columns: Ints, site: int) -> Floats:
    return wait_for_site(site)[:, :, columns]


def _find_max_lead(request: LiveRequest) -> int:
    """Return the longest lead that the state serves, up to a day beyond those of `request`."""
    step_s, state = request.series.step_s, request.state
    knots, knot_count = compute_lead_knots(step_s), state.ridge["table"].shape[1]
    max_lead = min(request.leads.max() + DAY_S // step_s, (state.lead_days * DAY_S - WEATHER_LOOKAHEAD_S) // step_s)
    return max_lead if knot_count == len(knots) else min(max_lead, knots[knot_count - 1])


def _resume_inputs(requests: Sequence[LiveRequest], memo: BatchMemo, anchors: Ints) -> NetworkInputs:
    """Return the inputs for the grid indices `anchors`."""
    series, states = requests[0].series, [request.state for request in requests]
    start_step, resume_step, end_step, max_step_count = states[0].features["layout"].tolist()
    start_index = start_step - series.start_s // series.step_s
    grid = memo.get("grid", lambda: CalendarGrid(series, start_index + end_step - start_step, 0, start_index))
    arrays: Arrays = memo.get("features", lambda: stack_arrays([state.features for state in states]))
    ridge = memo.get("ridge", lambda: restore_ridge(grid, [state.ridge for state in states]))
    clear_sky = ClearSky(arrays["horizontal_kwm2"], arrays["plane_kwm2"], arrays["night"])
    sites = GriddedSites([request.series for request in requests], grid, clear_sky)
    steps = slice(resume_step - start_step, int(anchors.max()) + 1)
    rolling = ResumedStatistics(arrays["rolling"], steps, max_step_count)
    solar_drift = FeatureTable({name: arrays[name] for name in SOLAR_DRIFT_NAMES}, steps.start)
    history = HistoryFeatures(sites, rolling, solar_drift, [state.memo for state in states])
    return NetworkInputs(history, ridge, slice(int(anchors.min()) - steps.stop, None))
