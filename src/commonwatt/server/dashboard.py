"""The dashboard: a live HTML page of the latest forecasts, whose size does not grow with the number of sites."""

from collections.abc import Mapping, Sequence

from commonwatt.core.text import escape_control_characters
from commonwatt.evaluation.significance import CONFIDENCE_LEVEL
from commonwatt.reporting.limit_risks import LimitRisk, build_risk_blocks
from commonwatt.reporting.page import (
    Block,
    Cell,
    Note,
    Picker,
    Section,
    StatCardRow,
    Table,
    Text,
    format_count,
    format_time,
    render_page,
)
from commonwatt.reporting.plain_summary import build_attention_cards, describe_typical_error
from commonwatt.reporting.pv_output import build_pv_output_blocks, plot_pv_output
from commonwatt.reporting.site_alerts import build_period_table, collect_site_warnings
from commonwatt.reporting.verdict import build_gain_cell
from commonwatt.server.dashboard_sites import COLUMNS, DashboardSite
from commonwatt.server.drift import DRIFT_WINDOW_DAYS
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.gain_monitor import GainMonitor

MAX_LISTED_SITES = 100
_MAX_LINKED_SITES = 10
_REFRESH_INTERVAL_S = 60
_UPDATING_REFRESH_INTERVAL_S = 15
_SITES_PER_REFRESH_S = 100
"""Rendering reads every site's forecast, so the page of a large fleet is refreshed less often."""
_CAPTION = (
    f"Over the latest {DRIFT_WINDOW_DAYS} days: typically off is the mean absolute error as a share of the mean "
    "reading, the error ratio is the RMSE over that of validation, and in band is the share of readings inside the "
    "80% band."
)
_GAIN_COLUMNS = ("Site", "Gain over the site alone", "From the exchange", "From shared weights")
_GAIN_CAPTION = (
    f"The share of the RMSE that is saved on the readings after training, with its {CONFIDENCE_LEVEL:.0%} confidence "
    "interval. Updated once per day of readings."
)


def render_dashboard(
    refresher: ForecastRefresher, chosen_name: str = "", search_text: str = "", *, has_scripts: bool = True
) -> str:
    """List the riskiest sites whose name or group contains `search_text`. The picker also has `chosen_name`."""
    now_s, stale_count = int(refresher.service.clock()), len(refresher.find_stale_sites())
    sites = [DashboardSite.from_status(status) for status in refresher.get_statuses()]
    has_current_forecast = any(site.end_s and not site.has_passed(now_s) for site in sites)
    # In a replay of old readings, the risks are those at the newest origin.
    risk_time_s = now_s if has_current_forecast else max((site.origin_s or 0 for site in sites), default=0)
    risks_by_site = {site.name: site.assess_limits(risk_time_s) for site in sites}
    risks = [risk for site_risks in risks_by_site.values() for risk in site_risks]
    shortfall_by_site = refresher.shortfall_monitor.shortfall_by_site
    warnings = collect_site_warnings(
        [site.status.readings for site in sites if site.status.readings],
        {name: findings for site in sites for name, findings in site.status.findings.items()},
        shortfall_by_site,
    )
    warned_names = warnings.site_names | {
        site.name for site in sites if site.is_drifting or site.has_passed(now_s) or not (site.end_s or stale_count)
    }
    matching_sites = _rank_sites(_find_sites(sites, search_text), risks_by_site, warned_names)
    listed_sites = matching_sites[:MAX_LISTED_SITES]
    chosen_sites = [site for site in sites if chosen_name and escape_control_characters(site.name) == chosen_name]

    def build_site_blocks(site: DashboardSite) -> list[Block]:
        shortfall, readings = shortfall_by_site.get(site.name), site.status.readings
        return [
            *warnings.build_site_blocks(site.name),
            *site.build_forecast_blocks(risks_by_site[site.name], now_s),
            *([plot_pv_output(shortfall)] if shortfall else []),
            *([build_period_table([readings])] if readings else []),
        ]

    cards = build_attention_cards(risks if has_current_forecast else [], warned_names, len(sites))
    pv_names = [site.name for site in sites if site.status.info.kind == "pv"]
    risk_blocks = build_risk_blocks(
        risks, MAX_LISTED_SITES, "" if has_current_forecast else "These forecasts lie in the past."
    )
    alert_blocks = [
        *warnings.build_overview_blocks(risk_blocks),
        *build_pv_output_blocks(pv_names, shortfall_by_site, warnings.alert_by_site),
    ]
    rows = [site.build_row(risks_by_site[site.name], warnings, now_s) for site in listed_sites]
    table = Table(COLUMNS, rows, _CAPTION, stacks_on_phone=True)
    choices = {site.name: build_site_blocks(site) for site in [*listed_sites, *chosen_sites]}
    sections = [
        Section("Summary", [*_build_summary_notes(refresher, sites, now_s, stale_count), StatCardRow(cards)]),
        Section("To watch", alert_blocks),
        Section("Sites", [*_describe_selection(len(matching_sites), search_text), table]),
        Section("Forecast", [Picker("Site", dict(sorted(choices.items())))] if choices else []),
        Section("Gain from joining", _build_gain_blocks(refresher.gain_monitor, list(choices))),
    ]
    subtitle = f"{format_count(len(sites), 'site')}, as of {format_time(now_s, 'UTC')}"
    if signals_until := refresher.service.get_exchange_status().signals_until:
        subtitle += f"; neighbors' signals up to {format_time(signals_until.timestamp(), 'UTC')}"
    min_refresh_s = _UPDATING_REFRESH_INTERVAL_S if stale_count else _REFRESH_INTERVAL_S
    refresh_s = max(min_refresh_s, len(sites) // _SITES_PER_REFRESH_S)
    return render_page("Latest forecasts", subtitle, sections, refresh_s=refresh_s, has_scripts=has_scripts)


def _find_sites(sites: Sequence[DashboardSite], search_text: str) -> list[DashboardSite]:
    text = search_text.casefold()
    return [site for site in sites if text in site.name.casefold() or text in (site.status.info.group or "").casefold()]


def _rank_sites(
    sites: Sequence[DashboardSite], risks_by_site: Mapping[str, Sequence[LimitRisk]], warned_names: set[str]
) -> list[DashboardSite]:
    """Sort the sites with a limit at risk first, then those with a warning, each by descending probability."""

    def get_sort_key(site: DashboardSite) -> tuple[bool, bool, float]:
        risks = [risk for risk in risks_by_site[site.name] if not risk.has_passed]
        is_safe = all(risk.tone == "plain" for risk in risks)
        return is_safe, is_safe and site.name not in warned_names, -max((risk.probability for risk in risks), default=0)

    return sorted(sites, key=get_sort_key)


def _describe_selection(match_count: int, search_text: str) -> list[Block]:
    sentences = [f"Sites whose name or group contains “{search_text}”: {match_count:,}."] if search_text else []
    if match_count > MAX_LISTED_SITES:
        sentences.append(f"These are the {MAX_LISTED_SITES} riskiest of {match_count:,}; find any other by its name.")
    return [Text(" ".join(sentences))] if sentences else []


def _build_summary_notes(
    refresher: ForecastRefresher, sites: Sequence[DashboardSite], now_s: int, stale_count: int
) -> list[Block]:
    def build_site_note(headline: str, advice: str, names: Sequence[str]) -> list[Block]:
        headline = f"{headline} at {len(names):,} of {format_count(len(sites), 'site')}."
        advice += ", starting with" * (len(names) > _MAX_LINKED_SITES)
        return [Note(headline, f"{advice}:", "warn", names[:_MAX_LINKED_SITES])] if names else []

    reload_error, exchange = refresher.service.run_loader.reload_error, refresher.service.get_exchange_status()
    notes: list[Block] = [Note("An earlier run is in use.", reload_error, "bad")] if reload_error else []
    relative_errors = [
        (site.status.info.kind, drift.relative_error)
        for site in sites
        if (drift := site.status.drift) and drift.relative_error is not None
    ]
    if headline := describe_typical_error(relative_errors):
        scored_count = sum(site.status.drift.scored for site in sites if site.status.drift)
        text = f"That is from {scored_count:,} forecast values issued in the latest {DRIFT_WINDOW_DAYS} days."
        notes.append(Note(headline, text))
    else:
        notes.append(Note("The forecasts are not scored yet.", "That starts when readings arrive for an issued one."))
    if stale_count:
        notes.append(Note("Updating.", f"Sites with new forecasts under way: {stale_count:,} of {len(sites):,}."))
    else:
        unavailable_names = [site.name for site in sites if site.end_s is None]
        notes += build_site_note("Forecasts are missing", "Choose a site to see why", unavailable_names)
    passed_names = [site.name for site in sites if site.has_passed(now_s)]
    notes += build_site_note("Forecasts are out of date", "They lie in the past. Post newer readings", passed_names)
    drifting_names = [site.name for site in sites if site.is_drifting]
    notes += build_site_note(
        "Forecasts have got worse since training", "Check the meters, or train again", drifting_names
    )
    if exchange.participant and exchange.problem:
        notes.append(Note("Check the federation.", exchange.problem, "warn"))
    return notes


def _build_gain_blocks(monitor: GainMonitor, site_names: Sequence[str]) -> list[Block]:
    rows = [
        [Cell(name, is_picker_link=True), *map(build_gain_cell, (split.total, split.exchange, split.shared_weights))]
        for name in site_names
        if (split := monitor.get_split(name)) and (split.total or split.exchange)
    ]
    return [Table(_GAIN_COLUMNS, rows, _GAIN_CAPTION)] if rows else []
