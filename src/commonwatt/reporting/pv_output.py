"""The output of PV systems against the expected, in the report and on the dashboard."""

from collections.abc import Mapping, Sequence

import numpy as np

from commonwatt.core.local_time import DAY_S
from commonwatt.forecasting.pv_shortfall import PvShortfall
from commonwatt.reporting.page import (
    MISSING_VALUE_TEXT,
    Block,
    Cell,
    CellValue,
    Details,
    Note,
    Plot,
    Table,
    format_percent,
    make_bar_trace,
    make_horizontal_line,
    to_local_datetimes,
)
from commonwatt.reporting.page.plots import GRAY
from commonwatt.reporting.site_alerts import SiteAlert

_MAX_ROWS = 100


def build_pv_output_blocks(
    pv_names: Sequence[str], shortfall_by_site: Mapping[str, PvShortfall], alert_by_site: Mapping[str, SiteAlert]
) -> list[Block]:
    """Return a table of the PV sites, lowest first, and an all-clear only if each was checked and has no alert."""
    rows: list[tuple[float, list[CellValue]]] = []
    for name in pv_names:
        shortfall, alert = shortfall_by_site.get(name), alert_by_site.get(name)
        site_cell = Cell(name, is_picker_link=True)
        since_cell = Cell(alert.since_text, sort_value=alert.since_s) if alert else MISSING_VALUE_TEXT
        if alert and not alert.is_shortfall:  # Its ratios predate the fault, or count a stuck meter as no output.
            rows.append(
                (-1, [site_cell, Cell(alert.problem, alert.tone, sort_value=-1), since_cell, MISSING_VALUE_TEXT])
            )
        elif shortfall:
            ratio = shortfall.median_recent_ratio
            ratio_cell = Cell(format_percent(ratio), "bad" if alert else "plain", sort_value=ratio)
            rows.append((ratio, [site_cell, ratio_cell, since_cell, shortfall.reference_name]))
    if not any(name in shortfall_by_site for name in pv_names):
        return []
    rows.sort(key=lambda row: row[0])
    caption = f"The lowest {_MAX_ROWS} of {len(rows):,}. " * (len(rows) > _MAX_ROWS)
    if unchecked_count := len(pv_names) - len(rows):
        caption += f"Not checked, for lack of readings, bright days or a reference: {unchecked_count:,}."
    columns = ["Site", "Last week's energy, of the expected", "Low since", "Expected from"]
    table = Table(columns, [cells for _, cells in rows[:_MAX_ROWS]], caption.strip())
    details = Details("PV output against the expected", [table])
    if unchecked_count or any(name in alert_by_site for name in pv_names):
        return [details]
    return [
        Note("No PV system keeps producing less than expected.", f"Systems checked: {len(rows):,}.", "good"),
        details,
    ]


def plot_pv_output(shortfall: PvShortfall) -> Plot:
    first_index = int(np.isfinite(shortfall.daily_ratios).argmax())
    noon_times = to_local_datetimes(shortfall.day_start_s + DAY_S // 2, shortfall.timezone)
    dates = noon_times.astype("datetime64[D]")[first_index:]
    traces = [
        make_bar_trace("Output", dates, 100 * shortfall.daily_ratios[first_index:]),
        make_horizontal_line("Usual", dates, 100, GRAY),
    ]
    caption = f"Expected from {shortfall.reference_name}. Dull days are left out."
    return Plot("Daily energy against the expected", traces, "", "%", caption)
