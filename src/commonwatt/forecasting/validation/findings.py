"""The warnings about a set of sites, shared by the commands, the report and the dashboard."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.core.text import format_name_list
from commonwatt.errors import RefusedDeliveryError
from commonwatt.forecasting.events.level_change import LevelChange
from commonwatt.forecasting.validation.status import STALE_DAYS, STATUS_MESSAGES, Status

_MAX_LISTED_SITES = 20


@dataclass(frozen=True)
class SiteFindings:
    """The outcome of validating one site at one origin."""

    status: Status
    flat_days: float
    refusal: str | None
    """Why the site has no forecast."""
    has_wrong_scale: bool
    level_changes: tuple[LevelChange, ...] = ()
    """Every detected change, oldest first."""
    recent_level_changes: tuple[LevelChange, ...] = ()
    """Those that began or ended in the last four weeks."""
    missing_covariates: tuple[str, ...] = ()


def reject_wrong_scale(findings_by_site: Mapping[str, SiteFindings]) -> None:
    for findings in findings_by_site.values():
        if findings.has_wrong_scale:
            raise RefusedDeliveryError(findings.refusal)


def describe_findings(findings_by_site: Mapping[str, SiteFindings]) -> list[str]:
    """Return each refusal, one message for each `Status` flag that any other site has, and the level changes."""
    messages = [findings.refusal for findings in findings_by_site.values() if findings.refusal]
    flagged_sites = {name: site for name, site in findings_by_site.items() if site.status and not site.refusal}
    for flag, template in STATUS_MESSAGES.items():
        labels = [
            repr(name)
            + (f" for {_format_days(findings.flat_days)}" if flag is Status.FLAT else "")
            + (f" ({format_name_list(findings.missing_covariates)})" if flag is Status.NO_COVARIATE else "")
            for name, findings in flagged_sites.items()
            if flag in findings.status
        ]
        if labels:
            messages.append(template.format(names=format_name_list(labels, _MAX_LISTED_SITES, str)))
    recent_changes = {name: findings.recent_level_changes for name, findings in findings_by_site.items()}
    return messages + describe_level_changes(recent_changes)


def describe_level_changes(changes_by_site: Mapping[str, Sequence[LevelChange]]) -> list[str]:
    """Return one message with the date and size of each change, if there is any."""
    labels = [f"{name!r} ({change.describe()})" for name, changes in changes_by_site.items() for change in changes]
    message = (
        f"The level has changed at {format_name_list(labels, _MAX_LISTED_SITES, str)}. Forecasts restate the earlier "
        "readings at the current level; if a change is temporary, declare it with its end in the --events file."
    )
    return [message] if labels else []


def find_absent_sites(names: Iterable[str], sites: Sequence[SiteSeries]) -> list[str]:
    """Return those of `names` that have no readings in `sites`, or are silent."""
    end_s_by_site = _get_end_times_s(sites)
    reporting_names = end_s_by_site.keys() - _measure_silence_days(end_s_by_site).keys()
    return [name for name in names if name not in reporting_names]


def describe_absent_sites(trained_names: Iterable[str], sites: Sequence[SiteSeries]) -> list[str]:
    """Return a message for the run's sites that have no readings in `sites`, and one for the silent sites."""
    end_s_by_site, messages = _get_end_times_s(sites), []
    if missing_names := [name for name in trained_names if name not in end_s_by_site]:
        messages.append(
            f"There are no readings of {format_name_list(missing_names, _MAX_LISTED_SITES)}, which the run was "
            "trained on; add them, and check that the site names match."
        )
    return messages + describe_silent_sites(end_s_by_site)


def describe_silent_sites(end_s_by_site: Mapping[str, int]) -> list[str]:
    """Return a message if some sites' readings end days before the newest. Each end includes the site's latency."""
    labels = [f"{name!r} for {_format_days(days)}" for name, days in _measure_silence_days(end_s_by_site).items()]
    message = (
        f"Some sites have been silent while others report: {format_name_list(labels, _MAX_LISTED_SITES, str)}. "
        "Check their meters, or provide newer readings."
    )
    return [message] if labels else []


def _get_end_times_s(sites: Sequence[SiteSeries]) -> dict[str, int]:
    return {series.info.name: series.raw_end_s + series.info.latency_s for series in sites if series.raw_end_index}


def _measure_silence_days(end_s_by_site: Mapping[str, int]) -> dict[str, float]:
    newest_end_s = max(end_s_by_site.values(), default=0)
    days_by_site = {name: (newest_end_s - end_s) / DAY_S for name, end_s in end_s_by_site.items()}
    return {name: days for name, days in days_by_site.items() if days >= STALE_DAYS}


def _format_days(days: float) -> str:
    return "hours" if days < 1 else f"{round(days):,} day{'s' * (round(days) > 1)}"
