"""Detection of PV systems that persistently produce less than expected.

The forecast cannot serve as the reference, because it soon adapts to a fault. Each day's energy is divided by a
reference signal (the rest of the group, or else the irradiance), and the last week's ratios are compared with those
of the preceding months.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.cache import compute_digest
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import Fault, SiteInfo, SiteSeries
from commonwatt.features.solar import compute_clear_sky
from commonwatt.forecasting.lookback import take_or_nan
from commonwatt.model.daily_fits import fit_cache, identify_metadata

_RECENT_DAYS, _BASELINE_DAYS = 7, 90
_MIN_RECENT_DAYS, _MIN_BASELINE_DAYS = 4, 10
_MIN_PEERS, _MAX_PEERS = 2, 20
_MIN_LAST_DAY_S = 16 * 3600
_SHORTFALL_RATIO_THRESHOLD = 0.85
_MIN_SHORTFALL_DAY_FRACTION = 0.8
"""A site is flagged when at least this fraction of its recent evaluated days is below the ratio threshold."""
_MIN_RELATIVE_INSOLATION = 0.4
"""Days whose reference energy is below this fraction of its 90th percentile are not evaluated."""

_PeerOutputs = dict[tuple[str, int, int], Floats | None]
"""A cache of `_normalize_output`, by the peer's name and the start and step of the grid."""


@dataclass(frozen=True)
class PvShortfall:
    reference_name: str
    timezone: str
    day_start_s: Ints
    daily_ratios: Floats
    """Each day's energy divided by the expected energy; NaN for a day with low insolation or too few readings."""

    @property
    def recent_ratios(self) -> Floats:
        ratios = self.daily_ratios[-_RECENT_DAYS:]
        return ratios[~np.isnan(ratios)]

    @property
    def median_recent_ratio(self) -> float:
        return float(np.median(self.recent_ratios))

    @property
    def is_flagged(self) -> bool:
        return bool(np.mean(self.recent_ratios < _SHORTFALL_RATIO_THRESHOLD) >= _MIN_SHORTFALL_DAY_FRACTION)

    @property
    def onset_index(self) -> int:
        """The day from which the ratios are closer to their recent level than to the usual one."""
        midpoint = (1 + self.median_recent_ratio) / 2
        deficits = np.nan_to_num(midpoint - self.daily_ratios).clip(midpoint - 1, 1 - midpoint)
        return len(deficits) - 1 - int(np.cumsum(deficits[::-1]).argmax())

    @property
    def onset_date(self) -> date:
        noon_s = int(self.day_start_s[self.onset_index]) + DAY_S // 2
        return datetime.fromtimestamp(noon_s, ZoneInfo(self.timezone)).date()

    def describe_level(self) -> str:
        """Return the warning text that follows the site's name."""
        return (
            f"gave {self.median_recent_ratio:.0%} of the energy expected from {self.reference_name} in the last "
            f"{_RECENT_DAYS} days; check for a failed string or inverter, dirt, snow or new shade."
        )

    def describe(self) -> str:
        return f"has been low since {self.onset_date}, and {self.describe_level()}"


def split_into_peer_sets(infos: Iterable[SiteInfo]) -> list[list[str]]:
    """Return the names of the PV sites in sets whose members are each other's reference: a group, or part of one."""
    names_by_group: dict[str | None, list[str]] = {}
    for info in sorted(infos, key=lambda info: info.name):
        if info.kind == "pv":
            names_by_group.setdefault(info.group or None, []).append(info.name)
    peer_sets = [[name] for name in names_by_group.pop(None, [])]
    for names in names_by_group.values():
        set_count = -(-len(names) // (_MAX_PEERS + 1))
        peer_sets += [names[index::set_count] for index in range(set_count)]
    return peer_sets


def compute_pv_shortfalls(sites: Sequence[SiteSeries]) -> dict[str, PvShortfall]:
    """Return the shortfall, by site name, of each PV site that has a reference signal and enough evaluated days.

    A site that a first pass flags is left out of the others' reference, since it would make them look too good.
    """
    series_by_name = {series.info.name: series for series in sites}
    shortfall_by_site: dict[str, PvShortfall] = {}
    for names in split_into_peer_sets(series.info for series in sites):
        members = [series_by_name[name] for name in names]
        peer_outputs: _PeerOutputs = {}
        shortfalls = [compute_pv_shortfall(series, members, _MIN_PEERS, peer_outputs) for series in members]
        healthy = [site for site, value in zip(members, shortfalls, strict=True) if not (value and value.is_flagged)]
        if len(healthy) < len(members):
            # The healthy sites agree with each other, so one of them is enough as a reference.
            min_peer_count = 1 if len(healthy) >= _MIN_PEERS else _MIN_PEERS
            shortfalls = [
                compute_pv_shortfall(series, healthy, min_peer_count, peer_outputs)
                or (value if value and value.is_flagged else None)
                for series, value in zip(members, shortfalls, strict=True)
            ]
        shortfall_by_site |= {name: value for name, value in zip(names, shortfalls, strict=True) if value}
    return shortfall_by_site


def compute_pv_shortfall(
    series: SiteSeries,
    sites: Sequence[SiteSeries],
    min_peer_count: int = _MIN_PEERS,
    peer_outputs: _PeerOutputs | None = None,
) -> PvShortfall | None:
    """Compare `series` with its best usable reference signal, taking peers from `sites`; None if there is none."""
    info = series.info
    if info.kind != "pv" or not series.raw_end_index:
        return None
    peers = [
        site
        for site in sites
        if info.group and site.info.group == info.group and site.info.kind == "pv" and site.info.name != info.name
    ]
    grid = _DailyGrid(series)
    peer_outputs = {} if peer_outputs is None else peer_outputs
    keys = [(peer.info.name, int(grid.time_s[0, 0]), series.step_s) for peer in peers[:_MAX_PEERS]]
    for key, peer in zip(keys, peers, strict=False):
        if key not in peer_outputs:
            peer_outputs[key] = _normalize_output(grid.align_values(peer, peer.power_kw))
    normalized_outputs = [output for key in keys if (output := peer_outputs[key]) is not None]
    for reference_name, reference in _iter_reference_signals(grid, normalized_outputs, min_peer_count):
        if (daily_ratios := _compute_daily_energy_ratios(grid.output_kw, reference)) is not None:
            return _exclude_fault_from_baseline(
                PvShortfall(reference_name, info.timezone, grid.time_s[:, 0], daily_ratios)
            )
    return None


def _exclude_fault_from_baseline(shortfall: PvShortfall) -> PvShortfall:
    """Scale a flagged site's ratios by those before the onset, if there are enough."""
    if not shortfall.is_flagged:
        return shortfall
    earlier_ratios = shortfall.daily_ratios[: min(shortfall.onset_index, _BASELINE_DAYS)]
    if np.count_nonzero(earlier_ratios > 0) < _MIN_BASELINE_DAYS:
        return shortfall
    return replace(shortfall, daily_ratios=shortfall.daily_ratios / np.fmax(np.nanmedian(earlier_ratios), 1))


class _DailyGrid:
    """A site's baseline and recent periods as [day, interval]. The last day is that of the latest reading."""

    def __init__(self, series: SiteSeries) -> None:
        self.series = series
        day_count = _RECENT_DAYS + _BASELINE_DAYS
        # Days end at a local midnight, so that each has a date. The last is left out unless its afternoon is known.
        end_s = series.raw_end_s
        time_of_day_s = int(to_local_time_s(np.array([end_s]), series.info.timezone)[0]) % DAY_S
        end_s += DAY_S * (time_of_day_s >= _MIN_LAST_DAY_S) - time_of_day_s // series.step_s * series.step_s
        self.time_s = (end_s + np.arange(-day_count * DAY_S, 0, series.step_s)).reshape(day_count, -1)
        # Cleaning masks a failed inverter's zeros as stuck values, but they are the evidence of a shortfall.
        is_stuck = series.faults is not None and series.faults == Fault.STUCK
        self.output_kw = self.align_values(series, np.where(is_stuck, 0, series.power_kw))

    def align_values(self, series: SiteSeries, values: Floats) -> Floats:
        """Sample `values`, which are on the grid of `series`, at the midpoint of each [day, interval]."""
        return take_or_nan(values, (self.time_s + self.series.step_s // 2 - series.start_s) // series.step_s)


def _normalize_output(output_kw: Floats) -> Floats | None:
    """Return None for a peer that is silent in the recent period, since it would shift the median of only that."""
    if (output_kw[-_RECENT_DAYS:] > 0).any(1).sum() < _MIN_RECENT_DAYS:
        return None
    peak_kw = np.quantile(np.nan_to_num(output_kw), 0.99)
    return output_kw / peak_kw if peak_kw > 0 else None


def _iter_reference_signals(
    grid: _DailyGrid, normalized_outputs: Sequence[Floats], min_peer_count: int
) -> Iterator[tuple[str, Floats]]:
    """Yield the name and values [day, interval] of each signal that output should be proportional to, best first."""
    series = grid.series
    if len(normalized_outputs) >= min_peer_count:
        sorted_outputs = np.sort(normalized_outputs, axis=0)  # NaN sorts last.
        peer_counts = np.isfinite(sorted_outputs).sum(0)
        middle_outputs = np.take_along_axis(sorted_outputs, np.stack([(peer_counts - 1) // 2, peer_counts // 2]), 0)
        yield "the rest of its group", np.where(peer_counts >= min_peer_count, middle_outputs.mean(0), np.nan)
    if "ghi_wm2" in series.weather:
        ghi_wm2 = grid.align_values(series, series.weather["ghi_wm2"])
        yield "the measured irradiance", _estimate_plane_irradiance_wm2(grid, ghi_wm2)


def _estimate_plane_irradiance_wm2(grid: _DailyGrid, ghi_wm2: Floats) -> Floats:
    """Transpose `ghi_wm2` to the panels' plane. The clear-sky gain from tilt applies only to the direct fraction."""
    info, time_s, step_s = grid.series.info, grid.time_s.ravel(), grid.series.step_s
    digest = compute_digest("clear sky", identify_metadata(grid.series), int(time_s[0]), len(time_s))
    clear_sky = fit_cache.get_or_compute(digest, lambda: vars(compute_clear_sky(info, time_s, step_s)))
    clear_horizontal_wm2, clear_plane_wm2 = (
        1000 * irradiance_kwm2.reshape(ghi_wm2.shape) + 20
        for irradiance_kwm2 in (clear_sky["horizontal_kwm2"], clear_sky["plane_kwm2"])
    )
    direct_fraction = (ghi_wm2 / clear_horizontal_wm2).clip(0, 1) ** 2
    return ghi_wm2 * (1 + direct_fraction * (clear_plane_wm2 / clear_horizontal_wm2 - 1))


def _compute_daily_energy_ratios(output_kw: Floats, reference: Floats) -> Floats | None:
    """Return output over `reference` per day, relative to the baseline median; None with too few evaluated days."""
    is_observed = np.isfinite(output_kw + reference)
    daily_output, daily_reference = (np.where(is_observed, values, 0).sum(1) for values in (output_kw, reference))
    if not (daily_reference > 0).any():
        return None
    min_reference = _MIN_RELATIVE_INSOLATION * np.quantile(daily_reference[daily_reference > 0], 0.9)
    ratios = daily_output / np.where(daily_reference >= min_reference, daily_reference, np.nan)
    baseline, recent = (period[~np.isnan(period)] for period in np.split(ratios, [_BASELINE_DAYS]))
    if len(baseline) < _MIN_BASELINE_DAYS or len(recent) < _MIN_RECENT_DAYS or np.median(baseline) <= 0:
        return None
    return ratios / np.median(baseline)
