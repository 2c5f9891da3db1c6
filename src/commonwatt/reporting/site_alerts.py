"""Dated warnings about sites, for the overview and the site's own view, in the report and on the dashboard."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from zoneinfo import ZoneInfo

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteInfo
from commonwatt.forecasting.events.level_change import LevelChange
from commonwatt.forecasting.pv_shortfall import PvShortfall
from commonwatt.forecasting.validation.findings import SiteFindings, describe_findings, describe_level_changes
from commonwatt.forecasting.validation.status import STALE_DAYS, Status
from commonwatt.reporting.page import (
    Block,
    Cell,
    CellValue,
    Note,
    Table,
    Tone,
    format_count,
    format_number,
    format_time,
    make_time_cell,
)
from commonwatt.reporting.readings_summary import ReadingsSummary, UnusablePeriod

_MAX_NOTES = 3
"""More alerts than this form a table."""
_MAX_ROWS = 100
_MAX_LINKS = 10
_DATED_FLAGS = Status.STALE | Status.FLAT | Status.TRAILING_ZEROS


@dataclass(frozen=True)
class SiteAlert:
    info: SiteInfo
    since_s: int
    since_text: str
    problem: str
    """A predicate that follows the site's name."""
    detail: str
    tone: Tone = "warn"
    is_shortfall: bool = False


@dataclass(frozen=True)
class SiteWarnings:
    """The most serious dated alert of each site that has one, and the findings of validation that those leave."""

    alert_by_site: dict[str, SiteAlert]
    findings_by_site: dict[str, SiteFindings]
    level_changes_by_site: dict[str, tuple[LevelChange, ...]]

    @property
    def site_names(self) -> set[str]:
        """The sites with any warning."""
        return self.alert_by_site.keys() | {
            name
            for name, findings in self.findings_by_site.items()
            if findings.refusal or findings.status & ~Status.EVENT or findings.recent_level_changes
        }

    def build_overview_blocks(self, risk_blocks: Sequence[Block]) -> list[Block]:
        """Return the alerts, `risk_blocks` and the findings, which is their order of urgency."""
        alerts = sorted(self.alert_by_site.values(), key=lambda alert: (alert.tone != "bad", -alert.since_s))
        blocks: list[Block] = [_build_alert_table(alerts)]
        if len(alerts) <= _MAX_NOTES:
            blocks = [replace(_build_alert_note(alert), linked_choices=[alert.info.name]) for alert in alerts]
        return [*blocks, *risk_blocks, *_build_finding_notes(self.findings_by_site)]

    def build_site_blocks(self, site_name: str) -> list[Block]:
        alert, findings = self.alert_by_site.get(site_name), self.findings_by_site.get(site_name)
        notes = _build_finding_notes({site_name: replace(findings, recent_level_changes=())} if findings else {})
        notes = [replace(note, linked_choices=()) for note in notes]
        if changes := self.level_changes_by_site.get(site_name):
            descriptions = "; ".join(change.describe() for change in changes)
            notes.append(Note("The level has changed:", f"{descriptions}. Forecasts use the current level."))
        return [*([_build_alert_note(alert)] if alert else []), *notes]


def collect_site_warnings(
    summaries: Sequence[ReadingsSummary],
    findings_by_site: Mapping[str, SiteFindings],
    shortfall_by_site: Mapping[str, PvShortfall],
) -> SiteWarnings:
    newest_end_s = find_newest_end_s(summaries)
    alert_by_site, remaining_findings = {}, {}
    for summary in summaries:
        name = summary.info.name
        findings = findings_by_site.get(name)
        if alert := _find_readings_alert(summary, findings, newest_end_s):
            findings = findings and replace(findings, status=findings.status & ~_DATED_FLAGS)
        elif (shortfall := shortfall_by_site.get(name)) and shortfall.is_flagged:
            alert = _build_shortfall_alert(summary.info, shortfall)
        if alert:
            alert_by_site[name] = alert
        if findings and (findings.status or findings.refusal or findings.recent_level_changes):
            remaining_findings[name] = findings
    level_changes_by_site = {name: findings.level_changes for name, findings in findings_by_site.items()}
    return SiteWarnings(alert_by_site, remaining_findings, level_changes_by_site)


def find_newest_end_s(summaries: Iterable[ReadingsSummary]) -> int:
    """Return the present as the readings imply it: their latest end, each plus its site's latency."""
    return max((summary.end_s + summary.info.latency_s for summary in summaries if summary.end_s), default=0)


def _find_readings_alert(
    summary: ReadingsSummary, findings: SiteFindings | None, newest_end_s: int
) -> SiteAlert | None:
    info, end_s = summary.info, summary.end_s
    if end_s is None:
        return None

    def build_alert(since_s: int, problem: str, detail: str, tone: Tone = "warn") -> SiteAlert:
        return SiteAlert(info, since_s, format_time(since_s, info.timezone), problem, detail, tone)

    if (silence_s := newest_end_s - end_s - info.latency_s) >= STALE_DAYS * DAY_S:
        detail = f"It has been silent for {_format_span(silence_s)} while others report; check its meter, or provide"
        return build_alert(end_s, "has sent no readings", f"{detail} newer readings.", "bad")
    if summary.idle_since_s:
        detail = f"Its readings show no output for {_format_span(end_s - summary.idle_since_s)}; check the inverter"
        return build_alert(summary.idle_since_s, "has produced nothing", f"{detail}, the meter, and for snow.", "bad")
    status, constant_since_s = findings.status if findings else Status(0), summary.constant_since_s or end_s
    if Status.TRAILING_ZEROS in status:
        detail = "Its latest readings are zeros, which are ignored as an incomplete delivery until they last a day."
        return build_alert(constant_since_s, "has read zero", detail)
    if findings and Status.FLAT in status:
        flat_since_s = end_s - round(findings.flat_days * DAY_S)
        detail = "Check whether the site is off or its meter is stuck. The band covers a return to normal too."
        if constant_since_s <= flat_since_s + DAY_S // 2:
            return build_alert(constant_since_s, f"has been stuck at {format_number(summary.latest_kw, 'kW')}", detail)
        return build_alert(flat_since_s, "has had flat readings", detail)
    return None


def _build_shortfall_alert(info: SiteInfo, shortfall: PvShortfall) -> SiteAlert:
    since_s = int(datetime.combine(shortfall.onset_date, time(), ZoneInfo(info.timezone)).timestamp())
    problem, detail = "keeps producing less than expected", f"It {shortfall.describe_level()}"
    return SiteAlert(info, since_s, str(shortfall.onset_date), problem, detail, is_shortfall=True)


def _build_finding_notes(findings_by_site: Mapping[str, SiteFindings]) -> list[Note]:
    """Return a note for each refusal and each kind of finding, with links to its first sites."""
    refusals = {name: findings.refusal for name, findings in findings_by_site.items() if findings.refusal}
    notes = [Note("A site has no forecast.", refusals[name], "warn", [name]) for name in list(refusals)[:_MAX_LINKS]]
    for flag in Status:
        subset = {
            name: replace(findings, status=flag, recent_level_changes=())
            for name, findings in findings_by_site.items()
            if flag in findings.status and not findings.refusal
        }
        for message in describe_findings(subset):
            note = Note("Check the readings.", message, "warn", list(subset)[:_MAX_LINKS])
            notes.append(
                replace(note, headline="An event is declared.", tone="plain") if flag is Status.EVENT else note
            )
    changes = {
        name: value.recent_level_changes for name, value in findings_by_site.items() if value.recent_level_changes
    }
    links = list(changes)[:_MAX_LINKS]
    return [*notes, *(Note("A level has changed.", text, "warn", links) for text in describe_level_changes(changes))]


def _format_span(duration_s: int) -> str:
    if duration_s < 2 * DAY_S:
        return format_count(round(duration_s / 3600), "hour")
    return format_count(round(duration_s / DAY_S), "day")


def _build_alert_note(alert: SiteAlert) -> Note:
    headline = f"{alert.info.name} {alert.problem}{',' * alert.is_shortfall} since {alert.since_text}."
    return Note(headline, alert.detail, alert.tone)


def _build_alert_table(alerts: Sequence[SiteAlert]) -> Table:
    rows: list[list[CellValue]] = [
        [
            Cell(alert.info.name, is_picker_link=True),
            Cell(alert.problem, alert.tone),
            Cell(alert.since_text, sort_value=alert.since_s),
            alert.detail,
        ]
        for alert in alerts[:_MAX_ROWS]
    ]
    caption = f"The {len(rows)} most serious and recent of {len(alerts):,}." if len(rows) < len(alerts) else ""
    return Table(["Site", "Problem", "Since", "Details"], rows, caption, stacks_on_phone=True)


def build_period_table(summaries: Sequence[ReadingsSummary]) -> Table:
    """Return the latest periods of missing or masked readings. With several `summaries`, each row links to its site."""
    cases: list[tuple[SiteInfo, UnusablePeriod]] = [
        (summary.info, period) for summary in summaries for period in summary.periods
    ]
    cases.sort(key=lambda case: -case[1].end_s)
    first_column = int(len(summaries) == 1)
    rows: list[list[CellValue]] = [
        [
            Cell(info.name, is_picker_link=True),
            period.reason,
            make_time_cell(period.start_s, info.timezone),
            make_time_cell(period.end_s, info.timezone),
            period.interval_count,
        ]
        for info, period in cases[:_MAX_ROWS]
    ]
    caption = "Missing and masked readings. Those less than a day apart share a row."
    if len(rows) < (period_count := sum(summary.period_count for summary in summaries)):
        caption += f" These are the latest {len(rows)} of {period_count:,} periods."
    return Table(
        ["Site", "Readings were", "From", "Until", "Intervals"][first_column:],
        [row[first_column:] for row in rows],
        caption,
    )
