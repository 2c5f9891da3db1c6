"""The first screen of the report and of the dashboard, in words that need no statistics."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from commonwatt.reporting.limit_risks import WARNING_PROBABILITY, LimitRisk
from commonwatt.reporting.page import StatCard, Tone, format_count, format_percent

_KIND_LABELS = {"load": "for load", "pv": "for PV"}


def describe_typical_error(relative_errors: Sequence[tuple[Literal["load", "pv"], float]]) -> str | None:
    """Return a sentence on the median of the sites' finite relative errors, by kind of site; None if there is none."""
    median_by_kind = {
        kind: float(np.median(errors))
        for kind in _KIND_LABELS
        if (errors := [error for site_kind, error in relative_errors if site_kind == kind and np.isfinite(error)])
    }
    parts = [
        f"{format_relative_error(median)} off" + f" {_KIND_LABELS[kind]}" * (len(median_by_kind) > 1)
        for kind, median in median_by_kind.items()
    ]
    return f"The forecasts are typically {' and '.join(parts)}." if parts else None


def format_relative_error(relative_error: float | None) -> str:
    return format_percent(relative_error, int(relative_error is not None and relative_error < 0.01))


def build_attention_cards(risks: Sequence[LimitRisk], warned_sites: Collection[str], site_count: int) -> list[StatCard]:
    """Return the number of limits at risk, if any current forecast has a limit, and that of sites with a warning."""
    cards = []
    if current_risks := [risk for risk in risks if not risk.has_passed]:
        tones = [risk.tone for risk in current_risks if risk.tone != "plain"]
        hint = f"of {len(current_risks):,}, with a chance of {WARNING_PROBABILITY:.0%} or more"
        tone: Tone = "bad" if "bad" in tones else "warn" if tones else "good"
        cards.append(StatCard("Limits at risk", f"{len(tones):,}", hint, tone))
    hint = f"of {format_count(site_count, 'site')}"
    return [*cards, StatCard("Sites to check", f"{len(warned_sites):,}", hint, "warn" if warned_sites else "good")]
