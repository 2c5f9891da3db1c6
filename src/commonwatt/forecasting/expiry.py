"""Detection of forecasts that lie wholly in the past."""

from datetime import UTC, datetime

import numpy as np
import polars as pl


def describe_expired_forecasts(table: pl.DataFrame, step_s: int, now_s: float) -> str | None:
    """Return a warning in ASCII if a forecast of `table` ends by `now_s`. It is ordered by its first column."""
    names = table.to_series()
    is_last_row = np.append((names[1:] != names[:-1]).to_numpy(), True)
    column, duration_s = ("end", 0) if "end" in table.columns else ("timestamp", step_s)
    ends_s = table[column].to_numpy()[is_last_row].astype("datetime64[s]").astype(np.int64) + duration_s
    expired_ends_s = ends_s[ends_s <= now_s].tolist()
    if not expired_ends_s:
        return None
    subject = "The forecast lies"
    if len(ends_s) > 1:
        subject = f"{len(expired_ends_s):,} of the {len(ends_s):,} forecasts lie{'s' * (len(expired_ends_s) == 1)}"
    end_time = datetime.fromtimestamp(max(expired_ends_s), UTC)
    return (
        f"{subject} wholly in the past, up to {end_time:%Y-%m-%d %H:%M} UTC; "
        "for a current forecast, provide newer readings or set the origin to now."
    )
