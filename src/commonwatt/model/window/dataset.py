"""The window architecture's `SiteDataset`: training batches and forecasts from one site's series."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from commonwatt.core.arrays import Floats, Ints, Weights
from commonwatt.core.series import SiteSeries
from commonwatt.errors import ReadingsError
from commonwatt.model.compilation import compile_function, copy_to_device
from commonwatt.model.daily_fits import create_site_fits
from commonwatt.model.registry import Batch, Scaler, TraceableForecast
from commonwatt.model.window.inputs import CHANNEL_NAMES, WindowFeatures, fit_scaler
from commonwatt.model.window.network import OUTPUT_STEP, apply_network, count_outputs
from commonwatt.settings import TrainingSettings

_compiled_network = compile_function(apply_network)
_WINDOWS_PER_CALL = 128
_OUTPUT_Z_SCORES = np.array([0, -1.2816, 0, 1.2816], np.float32)
"""Of the mean, q10, q50 and q90 of a normal distribution."""


class WindowDataset:
    def __init__(
        self, series: SiteSeries, settings: TrainingSettings, scaler: Scaler | int, first_anchor: int = -1
    ) -> None:
        self.scaler = fit_scaler(series, settings, scaler) if isinstance(scaler, int) else scaler
        self._series, self._settings = series, settings
        self.daily_fits = create_site_fits(series).extend(lambda _: (self.scaler, settings.model_dump_json()))
        self._horizon_steps = horizon_steps = math.ceil(settings.horizon.total_seconds() / series.step_s)
        self._features = WindowFeatures(series, settings, self.scaler, len(series.power_kw) + horizon_steps)
        self._power_channel = CHANNEL_NAMES[settings.window_inputs].index("power_kw")

        # If the site's step is shorter than `OUTPUT_STEP`, the leads between two outputs are interpolated.
        leads = np.arange(1, horizon_steps + 1)
        output_numbers = np.ceil(leads * series.step_s / OUTPUT_STEP.total_seconds()).clip(max=count_outputs(settings))
        is_trained = np.diff(output_numbers, append=np.inf) > 0
        self._trained_leads, self._output_indices = leads[is_trained], output_numbers[is_trained].astype(int) - 1
        knots = np.append(0, self._trained_leads)
        self._interpolation = np.array([np.interp(leads, knots, row) for row in np.eye(len(knots))], np.float32)
        """[knot, lead]. The first knot is the anchor's reading."""

        center_kw, scale_kw = self.scaler["power_kw"]
        targets = np.where(series.is_trainable, (series.power_kw - center_kw) / scale_kw, np.nan).astype(np.float32)
        self._targets = np.pad(targets, (0, horizon_steps + 1), constant_values=np.nan)
        has_target = sliding_window_view(np.isfinite(self._targets[1:]), horizon_steps)[:-1, self._trained_leads - 1]
        self._anchors = np.flatnonzero(np.isfinite(series.power_kw) & has_target.any(axis=1))

    def count_examples(self, begin: int, end: int) -> int:
        return len(self._select_anchors(begin, end))

    def iter_batches(
        self, begin: int, end: int, rng: np.random.Generator, batch_count: int | None = None
    ) -> Iterator[Batch]:
        epochs = (self._iter_epoch(begin, end, rng) for _ in range(batch_count or 1))
        return islice(chain.from_iterable(epochs), batch_count)

    def _iter_epoch(self, begin: int, end: int, rng: np.random.Generator) -> Iterator[Batch]:
        batch_size, anchors = self._settings.batch_size, rng.permutation(self._select_anchors(begin, end))
        # The last batch is padded with masked windows.
        padded_count = -(-len(anchors) // batch_size) * batch_size
        targets = np.full((padded_count, count_outputs(self._settings)), np.nan, np.float32)
        targets[: len(anchors), self._output_indices] = self._targets[anchors[:, None] + self._trained_leads]
        anchors, mask = np.resize(anchors, padded_count), np.isfinite(targets).astype(np.float32)
        targets = np.nan_to_num(targets)
        for start in range(0, padded_count, batch_size):
            rows = slice(start, start + batch_size)
            yield {"windows": self._features.slice_windows(anchors[rows]), "targets": targets[rows], "mask": mask[rows]}

    def predict(self, members: Sequence[Weights], anchors: Ints, leads: Ints, origins: Ints) -> Floats:
        """A lead beyond the horizon uses a window shifted by whole horizons, with no reading after the anchor."""
        targets = anchors[:, None] + leads
        if (end_index := int(targets.max(initial=0)) + 1) > self._features.end_index:
            self._features = WindowFeatures(self._series, self._settings, self.scaler, end_index)
        shifts, lead_indices = np.divmod(leads - 1, self._horizon_steps)
        # One integer key for each (anchor, shift), so that each distinct window is evaluated once.
        shift_count = int(shifts.max(initial=0)) + 1
        keys, window_indices = np.unique((anchors[:, None] + 1) * shift_count + shifts, return_inverse=True)
        scaled = self._predict_scaled(members, keys // shift_count - 1, keys % shift_count * self._horizon_steps)
        center_kw, scale_kw = self.scaler["power_kw"]
        mean_kw = center_kw + scale_kw * scaled[:, window_indices.reshape(targets.shape), lead_indices]
        return mean_kw[..., None] + self._estimate_spread_kw(targets, leads)[..., None] * _OUTPUT_Z_SCORES

    def build_live_request(self, members: Sequence[Weights], anchors: Ints, leads: Ints, origins: Ints) -> None:
        """A window needs no cached state."""

    def build_traceable_forecast(self, anchor: int, leads: Ints, origin: int) -> TraceableForecast:
        """Supports only the horizon that directly follows `anchor`."""
        if leads[0] != 1:
            raise ReadingsError(
                f"An exported window network needs the reading just before its origin, but site "
                f"{self._series.info.name} lacks the last {leads[0] - 1} interval(s); "
                "add those readings or choose an earlier origin."
            )
        center_kw, scale_kw = self.scaler["power_kw"]

        def forecast_kw(weights: Weights, inputs: Batch) -> jax.Array:
            windows = inputs["windows"]
            latest = windows[-1, :, self._power_channel : self._power_channel + 1]
            knot_values = jnp.concatenate([latest, apply_network(weights, windows)[:, self._output_indices]], axis=1)
            mean_kw = center_kw + scale_kw * (knot_values @ self._interpolation).T
            return mean_kw + inputs["spread_kw"][:, None] * _OUTPUT_Z_SCORES

        windows = self._features.slice_windows(np.array([anchor]))
        return forecast_kw, {"windows": windows, "spread_kw": self._estimate_spread_kw(anchor + leads, leads)}

    def _select_anchors(self, begin: int, end: int) -> Ints:
        """Return the anchors whose whole horizon lies in `begin:end`."""
        start, stop = np.searchsorted(self._anchors, (begin - 1, end - self._horizon_steps))
        return self._anchors[start:stop]

    def _predict_scaled(self, members: Sequence[Weights], anchors: Ints, shift_steps: Ints) -> Floats:
        """Return scaled power as [member, window, lead], from windows that end `shift_steps` after `anchors`."""
        scaled = np.empty((len(members), len(anchors), self._horizon_steps), np.float32)
        members = copy_to_device(list(members))
        for start in range(0, len(anchors), _WINDOWS_PER_CALL):
            rows = np.minimum(np.arange(start, start + _WINDOWS_PER_CALL), len(anchors) - 1)
            if shift_steps[rows].any():
                windows = self._features.slice_stale_windows(anchors[rows], anchors[rows] + shift_steps[rows])
            else:
                windows = self._features.slice_windows(anchors[rows])
            for member_scaled, weights in zip(scaled, members, strict=True):
                outputs = np.asarray(_compiled_network(weights, windows))[:, self._output_indices]
                knot_values = np.column_stack([windows[-1, :, self._power_channel], outputs])
                member_scaled[rows] = knot_values @ self._interpolation
        return scaled

    def _estimate_spread_kw(self, targets: Ints, leads: Ints) -> Floats:
        """Estimate the error's standard deviation from naive forecast errors, since the network gives only a mean.

        The resulting prediction intervals are calibrated later.
        """
        one_step_error_kw, one_day_error_kw = self.scaler["errors_kw"]
        spread_kw = np.minimum(one_step_error_kw * np.sqrt(leads), max(one_step_error_kw, one_day_error_kw))
        if self._series.info.kind == "pv" and self._series.info.latitude is not None:
            clear_sky_kwm2 = self._features.clear_sky.plane_kwm2[targets + self._features.grid.offset]
            spread_kw = spread_kw * (0.3 + 2 * clear_sky_kwm2)
        return spread_kw.astype(np.float32)
