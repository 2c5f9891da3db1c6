"""One site on the dashboard: its rank, its row and its own view."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commonwatt.core.local_time import DAY_S
from commonwatt.forecasting.exceedance import get_power_limits
from commonwatt.forecasting.validation.status import STALE_DAYS
from commonwatt.reporting.limit_risks import (
    LimitRisk,
    assess_limit,
    build_risk_card,
    format_probability,
    get_limit_direction,
    make_limit_lines,
)
from commonwatt.reporting.page import (
    MISSING_VALUE_TEXT,
    Block,
    Cell,
    CellValue,
    Note,
    Plot,
    StatCardRow,
    Tone,
    format_number,
    format_percent,
    format_time,
    make_forecast_traces,
    make_line_trace,
    make_time_cell,
    to_local_datetimes,
)
from commonwatt.reporting.page.plots import BLACK, ZOOM_CAPTION
from commonwatt.reporting.plain_summary import format_relative_error
from commonwatt.reporting.site_alerts import SiteWarnings
from commonwatt.server.forecast_refresher import SiteForecastStatus

COLUMNS = (
    "Site",
    "Status",
    "Chance of exceeding",
    "Forecast until",
    "Latest reading",
    "Typically off",
    "Error ratio",
    "In band",
)


def _build_chance_cell(risk: LimitRisk) -> Cell:
    text = f"{format_probability(risk.probability)} ({get_limit_direction(risk.info, risk.limit).lower()})"
    return Cell(text, risk.tone, sort_value=risk.probability)


@dataclass(frozen=True)
class DashboardSite:
    status: SiteForecastStatus
    origin_s: int | None
    end_s: int | None
    """The end of the forecast."""

    @classmethod
    def from_status(cls, status: SiteForecastStatus) -> "DashboardSite":
        if status.forecast is None:
            return cls(status, None, None)
        origin_s = status.forecast["timestamp"].to_physical()[0] // 1_000_000
        return cls(status, origin_s, origin_s + len(status.forecast) * status.step_s)

    @property
    def name(self) -> str:
        return self.status.info.name

    @property
    def is_drifting(self) -> bool:
        return bool(self.status.drift and self.status.drift.is_alerting)

    def has_passed(self, now_s: float) -> bool:
        return self.end_s is not None and self.end_s <= now_s

    def _get_times_s(self) -> np.ndarray:
        return np.arange(self.origin_s or 0, self.end_s or 0, self.status.step_s)

    def assess_limits(self, now_s: int) -> list[LimitRisk]:
        """Return the risk of each limit in the intervals that have not ended by `now_s`."""
        info, table = self.status.info, self.status.forecast
        if table is None or self.origin_s is None or not (limits := get_power_limits(info)):
            return []
        values_kw = np.stack([table.get_column(name).to_numpy() for name in ("forecast_kw", "q10_kw", "q90_kw")], 1)
        return [
            assess_limit(
                info,
                limit,
                self._get_times_s(),
                values_kw,
                table.get_column(limit.column).to_numpy(),
                table.get_column(f"{limit.column}_any")[0],
                (now_s - self.origin_s) // self.status.step_s,
            )
            for limit in limits
        ]

    def build_row(self, risks: Sequence[LimitRisk], warnings: SiteWarnings, now_s: int) -> list[CellValue]:
        status, drift, info = self.status, self.status.drift, self.status.info
        risk = max(risks, key=lambda risk: risk.probability, default=None)
        latest_s = status.readings.end_s if status.readings else None
        age_s = now_s - (latest_s or now_s) - info.latency_s
        drift_tone: Tone = "warn" if self.is_drifting else "plain"
        return [
            Cell(self.name, is_picker_link=True),
            self._build_status_cell(warnings, now_s),
            _build_chance_cell(risk) if risk and not risk.has_passed else MISSING_VALUE_TEXT,
            make_time_cell(self.end_s, info.timezone, "warn" if self.has_passed(now_s) else "plain"),
            make_time_cell(latest_s, info.timezone, "warn" if age_s > STALE_DAYS * DAY_S else "plain"),
            format_relative_error(drift.relative_error if drift else None),
            Cell(format_number(drift.error_ratio if drift else None), drift_tone),
            Cell(format_percent(drift.coverage if drift else None), drift_tone),
        ]

    def _build_status_cell(self, warnings: SiteWarnings, now_s: int) -> Cell:
        if alert := warnings.alert_by_site.get(self.name):
            return Cell("produces too little" if alert.is_shortfall else alert.problem, alert.tone)
        problems = {
            "no forecast": self.status.forecast is None,
            "out of date": self.has_passed(now_s),
            "check the readings": self.name in warnings.findings_by_site,
            "errors have grown": self.is_drifting,
        }
        return next((Cell(text, "warn") for text, applies in problems.items() if applies), Cell("ok"))

    def build_forecast_blocks(self, risks: Sequence[LimitRisk], now_s: int) -> list[Block]:
        status, info, table = self.status, self.status.info, self.status.forecast
        if table is None or self.end_s is None:
            return [Note("No forecast yet.", status.error_message or "", "warn")]
        # The history is limited to six horizons, or 24 steps if that is longer, so that a short forecast stays visible.
        history_steps = max(6 * len(table), 24)
        history_times = to_local_datetimes(status.recent_time_s[-history_steps:], info.timezone)
        forecast_times = to_local_datetimes(self._get_times_s(), info.timezone)
        traces = [
            make_line_trace("Readings", history_times, status.recent_power_kw[-history_steps:], BLACK),
            *make_forecast_traces(forecast_times, table["forecast_kw"], table["q10_kw"], table["q90_kw"]),
            *make_limit_lines(info, np.concatenate([history_times, forecast_times])),
        ]
        title = f"{'Generation' if info.kind == 'pv' else 'Load'} of {info.name}"
        blocks: list[Block] = []
        if self.has_passed(now_s):
            text = f"It ended at {format_time(self.end_s, info.timezone)}; post newer readings."
            blocks.append(Note("This forecast is out of date.", text, "warn"))
        if risks:
            blocks.append(StatCardRow([build_risk_card(risk) for risk in risks]))
        return [*blocks, Plot(title, traces, f"Time in {info.timezone}", "kW", ZOOM_CAPTION, wide=True)]
