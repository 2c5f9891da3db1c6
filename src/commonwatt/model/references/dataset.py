"""The default architecture's `SiteDataset`: training batches and forecasts from one site's series."""

import copy
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, cast

import numpy as np

from commonwatt.core.arrays import Floats, Ints, Weights
from commonwatt.core.cache import Arrays
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.features.gridded_sites import GriddedSites
from commonwatt.features.rolling import WHOLE_GRID, RollingStatistics
from commonwatt.features.rolling_state import StateRecorder
from commonwatt.features.solar import compute_clear_sky
from commonwatt.model.daily_fits import create_site_fits, get_day, get_midnight_index
from commonwatt.model.daily_sums import MAX_LEAD_DAYS
from commonwatt.model.references import live, network
from commonwatt.model.references.batches import MAX_STALENESS_HOURS, BatchBuilder
from commonwatt.model.references.history import HistoryFeatures
from commonwatt.model.references.inference import start_forecasts
from commonwatt.model.references.network import ANCHORS_PER_SEQUENCE, QUANTILE_LEVELS
from commonwatt.model.references.network_inputs import SEQUENCE_STEPS, NetworkInputs
from commonwatt.model.references.ridge import RollingRidge
from commonwatt.model.refitting import find_live_knots
from commonwatt.model.registry import MODEL_HISTORY_DAYS, Batch, Scaler, TraceableForecast

_MAX_LIVE_PAIRS = 4096
_LIVE_ANCHOR_DAYS = 8
"""A cached state serves the anchors of one day, or of this many."""


def _compute_forecast_kw(weights: Any, inputs: Batch) -> Any:
    embedding = network.encode_anchors(weights, inputs["sequence"], inputs["state"])[inputs["place"]]
    return (inputs["base_kw"] + network.apply_head(weights, embedding, inputs) * inputs["scale_kw"]).T


class ReferenceDataset:
    """The `SiteDataset` methods take indices of the series. All other methods take indices of `grid`.

    The features of the whole series are computed on first use. A forecast from a few recent anchors needs them only
    once a day, since it resumes from a cached state.
    """

    def __init__(self, series: SiteSeries, horizon_steps: int, batch_size: int, first_anchor: int = -1) -> None:
        self._series, self._batch_size = series, batch_size
        self._horizon_steps, self._first_anchor = horizon_steps, first_anchor
        self._max_stale_steps = MAX_STALENESS_HOURS * 3600 // series.step_s
        self.scaler: Scaler = {}
        self.daily_fits = create_site_fits(series)
        self._end_index = len(series.power_kw) + horizon_steps + self._max_stale_steps
        self._inputs: NetworkInputs | None = None
        self._live_day = 0
        """The latest day of a live forecast."""

    @property
    def grid(self) -> CalendarGrid:
        return self._get_inputs().grid

    def _get_inputs(self, last_target: int = 0) -> NetworkInputs:
        """Return the features of the whole series, which extend at least to the series index `last_target`."""
        if self._inputs is None or last_target >= self._end_index:
            self._end_index = max(self._end_index, last_target + 1)
            self._inputs = self._compute_inputs(self._build_grid(), WHOLE_GRID)
        return self._inputs

    def _build_grid(self) -> CalendarGrid:
        start_index = max(self._first_anchor - MODEL_HISTORY_DAYS * DAY_S // self._series.step_s, 0)
        return CalendarGrid(self._series, self._end_index, SEQUENCE_STEPS, start_index)

    def _compute_inputs(self, grid: CalendarGrid, rolling: RollingStatistics) -> NetworkInputs:
        clear_sky = compute_clear_sky(self._series.info, grid.time_s, grid.step_s)
        history = HistoryFeatures(GriddedSites([self._series], grid, clear_sky), rolling)
        anchors = range(self._first_anchor + grid.offset, len(self._series.power_kw) + grid.offset)
        return NetworkInputs(history, self._inputs.ridge if self._inputs else RollingRidge(history, anchors))

    @lazy_property
    def _target_kw(self) -> Floats:
        trainable_kw = self.grid.pad(np.where(self._series.is_trainable, self._series.power_kw, np.nan))
        return np.where(self._get_inputs().history.is_pv_night[0], np.nan, trainable_kw)

    def _find_targets(self, begin: int, end: int) -> Ints:
        """Return the grid indices of the targets in the series' `begin:end`. The first day lacks history."""
        targets = np.flatnonzero(~np.isnan(self._target_kw))
        first_target = max(begin + self.grid.offset, targets[0] + self.grid.steps_per_day if len(targets) else 0)
        return targets[(targets >= first_target) & (targets < end + self.grid.offset)]

    def count_examples(self, begin: int, end: int) -> int:
        return len(self._find_targets(begin, end))

    def iter_batches(
        self, begin: int, end: int, rng: np.random.Generator, batch_count: int | None = None
    ) -> Iterator[dict[str, Floats]]:
        if len(targets := self._find_targets(begin, end)):
            batch_count = batch_count or -(-len(targets) // (ANCHORS_PER_SEQUENCE * self._batch_size))
            builder = self.create_batch_builder(targets[0], targets[-1] + 1)
            cast(RollingRidge, builder.inputs.ridge).limit_daily_fits(self._horizon_steps)
            yield from builder.sample_batches(batch_count, self._batch_size, self._horizon_steps, rng)

    def create_batch_builder(self, begin: int, end: int) -> BatchBuilder:
        """Targets outside `begin:end` are masked."""
        target_kw = np.full_like(self._target_kw, np.nan)
        target_kw[begin:end] = self._target_kw[begin:end]
        return BatchBuilder(self._get_inputs(), target_kw)

    def build_traceable_forecast(self, anchor: int, leads: Ints, origin: int) -> TraceableForecast:
        inputs = self._get_inputs(anchor + int(leads.max()))
        anchors, origins = np.array([[anchor], [origin]]) + inputs.grid.offset
        index_in_sequence = inputs.get_index_in_sequence(anchors)
        _, (sequence,), (state,) = inputs.slice_sequences(anchors - index_in_sequence)
        forecasts, head_inputs = inputs.build_head_inputs(anchors, leads[:, None], origins)
        return _compute_forecast_kw, {
            "sequence": sequence,
            "state": state,
            "place": index_in_sequence.astype(np.int32),
            **{name: values[0] for name, values in head_inputs.items()},
            "base_kw": forecasts.base_kw.ravel(),
            "scale_kw": forecasts.scale_kw.ravel(),
        }

    def predict(self, members: Sequence[Weights], anchors: Ints, leads: Ints, origins: Ints) -> Floats:
        if not leads.size:
            return np.zeros((len(members), *leads.shape, 1 + len(QUANTILE_LEVELS)), np.float32)
        if request := self.build_live_request(members, anchors, leads, origins):
            return live.start_batch([request])[0]()
        inputs = self._get_inputs(int((anchors + leads.max(1)).max()))
        days, live_day = get_day(self._series, anchors + 1), self._live_day
        if live_day and live_day - MAX_LEAD_DAYS < days.min() <= days.max() <= live_day:
            # The daily refit forecasts the last few days, for which the ridge need not be fitted again.
            state = self._fit_ridge(live_day, MAX_LEAD_DAYS, find_live_knots(self._series.step_s, leads))
            inputs = copy.copy(inputs)
            inputs.ridge = live.restore_ridge(inputs.grid, [state])
        return start_forecasts(inputs, [members], anchors + inputs.grid.offset, leads, origins + inputs.grid.offset)(0)

    def build_live_request(
        self, members: Sequence[Weights], anchors: Ints, leads: Ints, origins: Ints
    ) -> live.LiveRequest | None:
        series, max_lead = self._series, int(leads.max())
        days = get_day(series, anchors + 1)
        last_day = int(days.max()) if len(anchors) == 1 else max(int(days.max()), self._live_day)
        day_count = 1 if days.min() == last_day else _LIVE_ANCHOR_DAYS
        first_day, lead_days = last_day + 1 - day_count, live.find_lead_days(max_lead * series.step_s)
        is_small = days.min() >= first_day and leads.size <= _MAX_LIVE_PAIRS
        if not (lead_days and is_small and anchors.min() >= 0 and (len(anchors) == 1 or self._inputs is None)):
            return None

        record_features = partial(self._record_features, first_day, day_count, lead_days)
        feature_state = self.daily_fits.get(("features", day_count, lead_days), last_day, record_features)
        knots = find_live_knots(series.step_s, leads)
        ridge_state = self.daily_fits.get(
            ("ridge", day_count, knots), last_day, partial(self._fit_ridge, last_day, day_count, knots)
        )
        self._live_day = max(last_day, self._live_day)
        return live.LiveRequest(
            series, anchors, leads, origins, live.LiveState(members, lead_days, feature_state, ridge_state)
        )

    def _record_features(self, first_day: int, day_count: int, lead_days: int) -> Arrays:
        """Return the feature state for anchors on `day_count` days and, in case its refit is postponed, one more."""
        series = self._series
        end_index = get_midnight_index(series, first_day + day_count + 1 + lead_days)
        self._end_index = max(self._end_index, end_index)
        grid = self._build_grid()
        resume_index = max(get_midnight_index(series, first_day) - 1 + grid.offset, 0)
        recorder = StateRecorder(resume_index, (day_count + 1) * grid.steps_per_day)
        self._inputs = self._compute_inputs(grid, recorder)
        return live.pack_feature_state(self._inputs, recorder, end_index + grid.offset)

    def _fit_ridge(self, last_day: int, day_count: int, knots: range) -> Arrays:
        """Return the ridge's table for `day_count` days, from a larger state that the next day's fit continues."""

        @cache
        def fit_states() -> dict[int, Arrays]:
            inputs = self._get_inputs()
            earlier_by_knot = {knot: self.daily_fits.load(("ridge state", knot), last_day - 1) for knot in knots}
            first_day = inputs.grid.start_epoch_step // inputs.grid.steps_per_day
            return cast(RollingRidge, inputs.ridge).fit_day(last_day - first_day, earlier_by_knot)

        def get_state(knot: int) -> Arrays:
            return self.daily_fits.get(("ridge state", knot), last_day, lambda: fit_states()[knot])

        states = list(map(get_state, knots))
        table = np.stack([state["table"][-day_count:].T for state in states], axis=1)  # [row, knot, day]
        first_day = last_day + 1 - table.shape[-1]
        return {"table": np.pad(table, ((0, 0), (knots.start, 0), (0, 0))), "first_day": np.array([first_day])}
