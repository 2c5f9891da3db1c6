"""Plots as plotly.js figures. They are plain data, because plotly's Python classes take seconds to validate."""

import base64
import html
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from commonwatt.core.arrays import Ints
from commonwatt.core.local_time import to_local_time_s

BLUE, ORANGE, GREEN, PURPLE, RED, LIGHT_BLUE, GOLD, GRAY, BLACK = PALETTE = (
    "#1668b8",
    "#e07b18",
    "#14936f",
    "#9a5bc2",
    "#cf3b3b",
    "#56b4e9",
    "#b99a12",
    "#8a94a3",
    "#1c2430",
)
ZOOM_CAPTION = "Drag sideways or pinch to zoom."


@dataclass(frozen=True)
class PlotTrace:
    """One series of a plot, from a `make_*` function. If `color` is None, it gets the next unused one in `PALETTE`."""

    name: str
    x: NDArray[Any]
    y: NDArray[Any]
    color: str | None
    style: dict[str, Any]


def to_local_datetimes(time_s: Ints, timezone: str) -> NDArray[np.datetime64]:
    """Convert Unix times to naive local datetimes in `timezone`, for an x axis."""
    return to_local_time_s(np.asarray(time_s, np.int64), timezone).astype("datetime64[s]")


def make_line_trace(
    name: str, x: ArrayLike, y: ArrayLike, color: str | None = None, *, dashed: bool = False, markers: bool = False
) -> PlotTrace:
    """Return a line with a gap wherever `y` is NaN."""
    style = {
        "mode": "lines+markers" if markers or np.size(y) == 1 else "lines",
        "line": {"width": 1.7, "dash": "dot" if dashed else "solid"},
    }
    return PlotTrace(name, np.asarray(x), np.asarray(y), color, style)


def make_scatter_trace(name: str, x: ArrayLike, y: ArrayLike, color: str | None = None) -> PlotTrace:
    return PlotTrace(name, np.asarray(x), np.asarray(y), color, {"mode": "markers", "opacity": 0.7})


def make_band_trace(name: str, x: ArrayLike, low: ArrayLike, high: ArrayLike, color: str = BLUE) -> PlotTrace:
    """Return the area between `low` and `high`, as one closed polygon for each segment without NaN."""
    x, low, high = np.asarray(x), np.asarray(low), np.asarray(high)
    finite_indices = np.flatnonzero(np.isfinite(low + high))
    segment_starts = np.flatnonzero(np.diff(finite_indices) > 1) + 1
    segments = np.split(finite_indices, segment_starts) if len(finite_indices) else []
    x_parts = [part for indices in segments for part in (x[indices], x[indices[::-1]], x[indices[:1]])]
    y_parts = [part for indices in segments for part in (low[indices], high[indices[::-1]], [np.nan])]
    fill_color = color + "30"  # The suffix is the alpha channel.
    style: dict[str, Any] = {"mode": "none", "fill": "toself", "fillcolor": fill_color, "hoverinfo": "skip"}
    if len(x) == 1:
        style |= {"mode": "lines", "line": {"width": 10, "color": fill_color}}
    return PlotTrace(name, np.concatenate([x[:0], *x_parts]), np.concatenate([[], *y_parts]), color, style)


def make_bar_trace(
    name: str,
    x: ArrayLike,
    y: ArrayLike,
    color: str | None = None,
    *,
    error_bounds: tuple[ArrayLike, ArrayLike] | None = None,
) -> PlotTrace:
    """Return bars. `error_bounds` adds error bars from its lower to its upper values."""
    style: dict[str, Any] = {"type": "bar"}
    if error_bounds is not None:
        below, above = _encode_array(np.subtract(y, error_bounds[0])), _encode_array(np.subtract(error_bounds[1], y))
        style["error_y"] = {"array": above, "arrayminus": below, "color": BLACK, "thickness": 1.2, "width": 3}
    return PlotTrace(name, np.asarray(x), np.asarray(y), color, style)


def make_horizontal_line(name: str, x: ArrayLike, y: float, color: str = RED) -> PlotTrace:
    """Return a dashed line at `y` across the range of `x`, such as a limit."""
    x = np.asarray(x)
    return make_line_trace(name, np.concatenate([x[:1], x[-1:]]), [y, y], color, dashed=True)


def make_forecast_traces(x: ArrayLike, mean: ArrayLike, q10: ArrayLike, q90: ArrayLike) -> list[PlotTrace]:
    return [make_band_trace("80% band", x, q10, q90), make_line_trace("Forecast", x, mean, BLUE)]


@dataclass(frozen=True)
class Plot:
    """A figure whose traces have numbers, text or datetimes as `x`. Adjacent plots share a row unless `wide`."""

    title: str
    traces: Sequence[PlotTrace]
    x_title: str = ""
    y_title: str = ""
    caption: str = ""
    wide: bool = False
    log_x: bool = False
    log_y: bool = False
    horizontal: bool = False
    """Whether to swap the axes, for bars with long labels."""
    stacked: bool = False
    from_zero: bool = False

    def to_figure(self) -> dict[str, Any]:
        dtype_kinds = {trace.x.dtype.kind for trace in self.traces}
        if "M" in dtype_kinds:
            x_type = "date"
        elif dtype_kinds & set("UO"):
            x_type = "category"
        else:
            x_type = "log" if self.log_x else "linear"
        x_axis: dict[str, Any] = {
            "type": x_type,
            "title": {"text": _escape_label(self.x_title)},
            "showgrid": x_type != "category",
        }
        y_axis: dict[str, Any] = {
            "type": "log" if self.log_y else "linear",
            "title": {"text": _escape_label(self.y_title)},
        }
        y_axis |= {"rangemode": "tozero"} if self.from_zero else {}
        if dtype_kinds == {"i"} and all(np.ptp(trace.x) <= 8 for trace in self.traces if trace.x.size):
            x_axis["tickmode"] = "linear"  # Avoids fractional ticks on a short integer axis.
        if self.horizontal:
            x_axis, y_axis = y_axis, x_axis | {"autorange": "reversed"}
        used_colors = {trace.color for trace in self.traces}
        unused_colors = (color for color in PALETTE * len(self.traces) if color not in used_colors)
        hovers_on_points = self.horizontal or any(trace.style.get("mode") == "markers" for trace in self.traces)
        return {
            "data": [self._serialize_trace(trace, trace.color or next(unused_colors, GRAY)) for trace in self.traces],
            "layout": {
                "xaxis": x_axis,
                "yaxis": y_axis,
                "showlegend": len(self.traces) > 1,
                "barmode": "relative" if self.stacked else "group",
                "hovermode": "closest" if hovers_on_points else "x unified",
            },
        }

    def _serialize_trace(self, trace: PlotTrace, color: str) -> dict[str, Any]:
        x_key, y_key = ("y", "x") if self.horizontal else ("x", "y")
        data = {"name": _escape_label(trace.name), y_key: _encode_array(trace.y), "marker": {"color": color, "size": 6}}
        data |= {key.replace("error_y", f"error_{y_key}"): value for key, value in trace.style.items()}
        if self.horizontal:
            data["orientation"] = "h"
        if trace.x.dtype.kind in "UO":
            return data | {x_key: [_escape_label(str(label)) for label in trace.x]}
        if trace.x.dtype.kind == "M":
            return data | {x_key: _encode_time_deltas(trace.x)}
        return data | {x_key: _encode_array(trace.x, "f8")}


def _escape_label(text: str) -> str:
    """Escape `text`, because plotly.js interprets some HTML tags in labels, including links."""
    return html.escape(text, quote=False)


def _encode_time_deltas(times: NDArray[np.datetime64]) -> dict[str, list[tuple[int, int]]]:
    """Run-length encode the seconds between consecutive `times`, for `decodeTimeDeltas` in page.js.

    Numeric times cannot be passed directly, because plotly.js would convert them to the browser's time zone.
    """
    deltas_s = np.diff(times.astype("datetime64[s]").astype(np.int64), prepend=0).tolist()
    return {"timeDeltas": [(delta_s, len(list(run))) for delta_s, run in groupby(deltas_s)]}


def _encode_array(values: ArrayLike, dtype: str = "f4") -> dict[str, str]:
    return {"dtype": dtype, "bdata": base64.b64encode(np.asarray(values, f"<{dtype}").tobytes()).decode()}
