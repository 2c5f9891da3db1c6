"""Which limit is at risk, when and by how much, in the report and on the dashboard."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.series import SiteInfo
from commonwatt.forecasting.exceedance import PowerLimit, get_power_limits
from commonwatt.reporting.page import (
    Block,
    Cell,
    CellValue,
    Details,
    StatCard,
    Table,
    Tone,
    format_number,
    format_percent,
    format_time,
    make_horizontal_line,
    make_time_cell,
)
from commonwatt.reporting.page.plots import PURPLE, RED, PlotTrace

LIMIT_COLORS = (RED, PURPLE)
MIN_SHOWN_PROBABILITY = 0.01
WARNING_PROBABILITY = 0.1
_CRITICAL_PROBABILITY = 0.5
_COLUMNS = [
    "Site",
    "Chance of exceeding",
    "Limit",
    "Riskiest interval",
    "Forecast then, kW",
    "Band's end, kW",
    "Margin, kW",
]
_CAPTION = (
    "The chance is that of exceeding the limit at any time in the forecast; if part of that has passed, it is an upper "
    "bound for the rest. Power is in the limit's direction. One reading in ten lies beyond the band's end, and the "
    "margin is what is left from there to the limit."
)


@dataclass(frozen=True)
class LimitRisk:
    """A limit's riskiest interval, which starts at `time_s`. Power is positive in the limit's direction."""

    info: SiteInfo
    limit: PowerLimit
    probability: float
    """Of exceeding the limit at any time in the forecast."""
    time_s: int
    forecast_kw: float
    band_end_kw: float
    has_passed: bool
    """Whether the whole forecast lies in the past."""

    @property
    def margin_kw(self) -> float:
        return abs(self.limit.power_kw) - self.band_end_kw

    @property
    def label(self) -> str:
        return f"{get_limit_direction(self.info, self.limit)} above {format_number(abs(self.limit.power_kw), 'kW')}"

    @property
    def tone(self) -> Tone:
        if self.has_passed or self.probability < WARNING_PROBABILITY:
            return "plain"
        return "bad" if self.probability >= _CRITICAL_PROBABILITY else "warn"


def get_limit_direction(info: SiteInfo, limit: PowerLimit) -> str:
    if limit.column == "p_over_backfeed":
        return "Back-feed"
    return "Output" if info.kind == "pv" else "Import"


def make_limit_lines(info: SiteInfo, local_times: np.ndarray) -> list[PlotTrace]:
    return [
        make_horizontal_line(f"{get_limit_direction(info, limit)} limit", local_times, limit.power_kw, color)
        for limit, color in zip(get_power_limits(info), LIMIT_COLORS, strict=False)
    ]


def format_probability(probability: float) -> str:
    if probability < MIN_SHOWN_PROBABILITY:
        return "<1%"
    return ">99%" if probability > 0.99 else format_percent(probability)


def assess_limit(
    info: SiteInfo,
    limit: PowerLimit,
    time_s: Ints,
    values_kw: Floats,
    interval_probability: Floats,
    horizon_probability: float,
    passed_count: int,
) -> LimitRisk:
    """Assess a forecast `values_kw` [interval, (mean, q10, q90)], less its first `passed_count` intervals.

    If all have passed, it is assessed whole.
    """
    has_passed = passed_count >= len(time_s)
    first_index = 0 if has_passed else max(passed_count, 0)
    probabilities = interval_probability[first_index:]
    if first_index:
        horizon_probability = min(horizon_probability, float(probabilities.sum()))
    band_ends_kw = limit.sign * values_kw[first_index:, 2 if limit.sign > 0 else 1]
    # Between chances that round to the same percentage, the smaller margin decides.
    index = int(np.lexsort([band_ends_kw, probabilities.round(2)])[-1])
    forecast_kw = limit.sign * float(values_kw[first_index + index, 0])
    riskiest_s = int(time_s[first_index + index])
    return LimitRisk(info, limit, horizon_probability, riskiest_s, forecast_kw, float(band_ends_kw[index]), has_passed)


def rank_risks(risks: Sequence[LimitRisk]) -> list[LimitRisk]:
    """Sort by descending probability and then by the relative margin, with the forecasts that have passed last."""
    return sorted(
        risks, key=lambda risk: (risk.has_passed, -risk.probability, risk.margin_kw / (abs(risk.limit.power_kw) or 1))
    )


def build_risk_blocks(risks: Sequence[LimitRisk], max_row_count: int | None = None, remark: str = "") -> list[Block]:
    """Return a table with a row for each site and limit, riskiest first. Forecasts that have passed are set apart."""

    def build_table(ranked_risks: Sequence[LimitRisk], remark: str) -> Table:
        if len(shown_risks := ranked_risks[:max_row_count]) < len(ranked_risks):
            remark += f" These are the {len(shown_risks)} riskiest of {len(ranked_risks):,} limits."
        return _build_risk_table(shown_risks, remark)

    ranked_risks = rank_risks(risks)
    current_count = sum(not risk.has_passed for risk in risks)
    blocks: list[Block] = [build_table(ranked_risks[:current_count], remark)] if current_count else []
    if passed_risks := ranked_risks[current_count:]:
        table = build_table(passed_risks, "These forecasts have ended, for lack of newer readings.")
        blocks.append(Details(f"Limits without a current forecast ({len(passed_risks):,})", [table]))
    return blocks


def _build_risk_table(risks: Sequence[LimitRisk], remark: str) -> Table:
    rows: list[list[CellValue]] = [
        [
            Cell(risk.info.name, is_picker_link=True),
            Cell(format_probability(risk.probability), risk.tone, sort_value=risk.probability),
            risk.label,
            make_time_cell(risk.time_s, risk.info.timezone),
            risk.forecast_kw,
            risk.band_end_kw,
            Cell(format_number(risk.margin_kw), risk.tone if risk.margin_kw < 0 else "plain"),
        ]
        for risk in risks
    ]
    return Table(_COLUMNS, rows, f"{remark} {_CAPTION}".strip(), stacks_on_phone=True)


def build_risk_card(risk: LimitRisk) -> StatCard:
    margin = f"{format_number(abs(risk.margin_kw), 'kW')} {'beyond' if risk.margin_kw < 0 else 'short of'} the limit"
    hint = f"Riskiest at {format_time(risk.time_s, risk.info.timezone)}, when the band ends {margin}"
    return StatCard(
        f"Chance of {risk.label[0].lower()}{risk.label[1:]}", format_probability(risk.probability), hint, risk.tone
    )
