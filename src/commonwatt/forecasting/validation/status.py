"""The findings of validation, as flags, as the `status` column and as warnings."""

from enum import IntFlag, auto

import numpy as np
import polars as pl

from commonwatt.core.arrays import Ints
from commonwatt.core.labels import gather_labels

STALE_DAYS = 2
SHORT_HISTORY_DAYS = 7


class Status(IntFlag):
    STALE = auto()
    TRAILING_ZEROS = auto()
    FLAT = auto()
    SHORT_HISTORY = auto()
    NO_WEATHER_FORECAST = auto()
    EVENT = auto()
    LEVEL_CHANGE = auto()
    NO_COVARIATE = auto()


STATUS_MESSAGES = {
    Status.STALE: f"The readings of {{names}} end over {STALE_DAYS} days before the origin; provide newer readings.",
    Status.TRAILING_ZEROS: (
        "The latest readings of {names} are zeros, which are ignored as an incomplete delivery until they last a day; "
        "provide the complete readings."
    ),
    Status.FLAT: (
        "The readings have been flat at {names}; the prediction intervals cover both that level and a return to "
        "normal. Check whether the site is off or its meter is stuck."
    ),
    Status.SHORT_HISTORY: (
        f"There are fewer than {SHORT_HISTORY_DAYS} days of recent history for {{names}}, so the prediction intervals "
        "are wider; provide the earlier readings too, since a run stores none."
    ),
    Status.NO_WEATHER_FORECAST: (
        "The weather forecast of {names} does not cover the horizon, so the prediction intervals are wider; extend it "
        "to the end of the horizon, in columns named like forecast_temperature_c or forecast_ghi_wm2. Weather under "
        "a name without forecast_ counts as measured."
    ),
    Status.NO_COVARIATE: (
        "Covariates are missing for {names}, so their usual values are assumed, with wider prediction intervals where "
        "they matter; extend --future-covariates to the end of the horizon, and --past-covariates to the origin."
    ),
    Status.EVENT: (
        "The forecast of {names} includes a declared event. If its factor or change_kw is not in the events file, its "
        "size comes from its readings, and until there are any the prediction intervals extend to zero."
    ),
}
"""`{names}` stands for the list of sites."""

_LABELS = pl.Series(
    "status",
    ["+".join(str(flag.name).lower() for flag in Status(flags)) or "ok" for flags in range(2 ** len(Status))],
)


def format_status_column(flags: Ints) -> pl.Series:
    """Return the `status` column for an array of `Status` values: `ok`, or the flags' names joined by `+`."""
    return gather_labels(_LABELS, flags.ravel().astype(np.uint32))
