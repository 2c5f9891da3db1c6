"""Issues each site's forecasts on schedule, catches up on missed ones, and archives them."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError, RunError
from commonwatt.forecasting.origins import select_daily_origins
from commonwatt.readings.database.store import StoreError
from commonwatt.server.routine.archive import ArchivedForecast, ForecastArchive, Schedule, Timing
from commonwatt.server.routine.forecast_encoding import encode_forecast, to_unix_s
from commonwatt.server.routine.state import read_state, write_state
from commonwatt.server.run_loader import LoadedRun, UnknownSiteError
from commonwatt.server.service import ForecastService
from commonwatt.settings.forecast import ForecastSettings
from commonwatt.settings.routine import RoutineSettings

log = logging.getLogger("commonwatt")

MAX_ON_TIME_DELAY_S = 15 * 60
MAX_CATCH_UP_S: dict[Schedule, int] = {"day-ahead": 31 * DAY_S, "regular": DAY_S}
_FORECASTS_PER_TRANSACTION = 200
_MINUTE_S = 60
_INPUTS_STATE_KEY = "inputs"


class _Issue(NamedTuple):
    schedule: Schedule
    due_s: int
    timezone: str | None
    """The sites' time zone; None for all sites."""


class ForecastIssuer:
    """One thread calls `issue_due_forecasts`. It is idempotent, so a restart completes an interrupted issue."""

    def __init__(self, service: ForecastService, settings: RoutineSettings) -> None:
        self._service, self._store, self._settings = service, service.store, settings
        self._archive = ForecastArchive(service.store)
        self._loaded_run: LoadedRun | None = None
        self._sites_by_timezone: dict[str, list[str]] = {}
        self._inputs_changed_s = 0.0
        self._completed_issues: set[_Issue] = set()
        self._state_keys: dict[Schedule, str] = {
            "day-ahead": f"day-ahead at {settings.issue_at}",
            "regular": f"regular every {settings.issue_every}",
        }
        self._cursor_s: dict[Schedule, int] = {}
        """By schedule, the time up to which all issues are complete."""
        for schedule, key in self._state_keys.items():
            stored_key, cursor_s = read_state(self._store, schedule, (None, None))
            self._cursor_s[schedule] = cursor_s if stored_key == key else int(service.clock()) - 1
            if stored_key != key:  # A new or changed schedule starts now.
                self._save_cursor(schedule)
        self._track_inputs()

    def issue_due_forecasts(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Archive every forecast that is due: those that can still be on time first, then day-ahead ones."""
        self._track_inputs()
        while True:
            now_s = int(self._service.clock())
            issues = [issue for issue in self._list_issues(now_s) if issue not in self._completed_issues]
            if not issues:
                break
            issue = max(
                issues,
                key=lambda issue: (
                    now_s - issue.due_s <= MAX_ON_TIME_DELAY_S,
                    issue.schedule == "day-ahead",
                    issue.due_s,
                ),
            )
            if not self._run_issue(issue, should_stop):
                return
            self._completed_issues.add(issue)
        self._cursor_s = {schedule: max(cursor_s, now_s) for schedule, cursor_s in self._cursor_s.items()}
        for schedule in {issue.schedule for issue in self._completed_issues}:
            self._save_cursor(schedule)
        self._completed_issues.clear()

    def _save_cursor(self, schedule: Schedule) -> None:
        write_state(self._store, schedule, (self._state_keys[schedule], self._cursor_s[schedule]))

    def _track_inputs(self) -> LoadedRun:
        """Record when the run, its input files or the added sites were first seen in their current state."""
        run_loader = self._service.run_loader
        if (loaded_run := run_loader.get_latest()) is self._loaded_run:
            return loaded_run
        inputs = (loaded_run.file_signatures, sorted(loaded_run.added_sites.items()), run_loader.input_options)
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
        stored_digest, self._inputs_changed_s = read_state(self._store, _INPUTS_STATE_KEY, (None, 0))
        if stored_digest != digest:
            self._inputs_changed_s = self._service.clock()
            write_state(self._store, _INPUTS_STATE_KEY, (digest, self._inputs_changed_s))
        self._loaded_run, self._sites_by_timezone = loaded_run, defaultdict(list)
        for name in loaded_run.run.sites:
            self._sites_by_timezone[loaded_run.builder.get_overrides(name).timezone or "UTC"].append(name)
        return loaded_run

    def _list_issues(self, now_s: int) -> list[_Issue]:
        """Return the issues after the cursors and up to `now_s`."""
        issues, issue_at, issue_every = [], self._settings.issue_at, self._settings.issue_every
        after_s = {name: max(cursor_s, now_s - MAX_CATCH_UP_S[name]) for name, cursor_s in self._cursor_s.items()}
        if isinstance(issue_at, time):
            issues += [
                _Issue("day-ahead", due_s, timezone)
                for timezone in self._sites_by_timezone
                for due_s in list_daily_times_s(timezone, issue_at, after_s["day-ahead"], now_s)
            ]
        if isinstance(issue_every, timedelta):
            period_s = int(issue_every.total_seconds())
            due_times_s = range((after_s["regular"] // period_s + 1) * period_s, now_s + 1, period_s)
            issues += [_Issue("regular", due_s, None) for due_s in due_times_s]
        return issues

    def _run_issue(self, issue: _Issue, should_stop: Callable[[], bool]) -> bool:
        """Archive the missing forecasts of `issue`, and return False if `should_stop` interrupted it."""
        models, origin = self._track_inputs().run.sites, datetime.fromtimestamp(issue.due_s, UTC)
        site_names = list(models) if issue.timezone is None else self._sites_by_timezone[issue.timezone]
        settings = ForecastSettings.from_values(origin=origin, day_ahead=issue.schedule == "day-ahead")
        exchange_mode = self._service.get_exchange_status().mode
        batch, failed_names, is_interrupted = [], [], False
        has_forecast = partial(
            self._archive.has_forecast, schedule=issue.schedule, start_s=issue.due_s, end_s=issue.due_s + 1
        )
        self._service.update_signals()
        for name in self._service.prefetch_sites([name for name in site_names if not has_forecast(name)], settings):
            if is_interrupted := should_stop():
                break
            try:
                table = self._service.forecast(name, settings)
                origin_s, content = to_unix_s(table["origin"])[0], encode_forecast(table)
            except StoreError:
                raise
            except Exception as error:  # A failure at one site must not stop the other sites' forecasts.
                if not isinstance(error, ReadingsError | RunError | UnknownSiteError):
                    log.exception(f"Forecasting site {name!r} failed.")
                failed_names.append(name)
                continue
            issued_s = int(self._service.clock())
            timing = self._classify_timing(name, issue.due_s, issued_s, exchange_mode)
            batch.append(ArchivedForecast(name, issue.schedule, origin_s, issued_s, timing, content))
            if len(batch) == _FORECASTS_PER_TRANSACTION:
                self._archive.add(batch)
                batch = []
        self._archive.add(batch)
        if issue.schedule == "day-ahead" and failed_names:
            log.warning(
                f"No day-ahead forecast at {origin:%Y-%m-%d %H:%M} UTC for {format_name_list(failed_names)}; "
                "GET /sites says why."
            )
        return not is_interrupted

    def _classify_timing(self, site_name: str, due_s: int, issued_s: int, exchange_mode: str) -> Timing:
        """Call this after the forecast, so that it sees every change that the forecast saw."""
        if issued_s - due_s <= MAX_ON_TIME_DELAY_S:
            return "on_time"
        # What a coordinator or Open-Meteo would have delivered by `due_s` is unknown.
        if exchange_mode == "federation" or self._track_inputs().builder.settings.weather == "open-meteo":
            return "late"
        written_s = self._store.get_write_time_s(site_name if exchange_mode == "off" else None)
        return "late" if max(written_s, self._inputs_changed_s) > due_s else "caught_up"


def list_daily_times_s(timezone: str, local_time: time, after_s: int, until_s: int) -> list[int]:
    """Return one time per day in (`after_s`, `until_s`]: the minutes that `backtest --issue-at` would select."""
    start_index, end_index = after_s // _MINUTE_S + 1, until_s // _MINUTE_S + 1
    if start_index >= end_index:
        return []
    empty_kw = np.empty(0, np.float32)
    minute_grid = SiteSeries(SiteInfo("", timezone=timezone), 0, _MINUTE_S, empty_kw, empty_kw, empty_kw > 0)
    return (select_daily_origins(minute_grid, start_index, end_index, local_time) * _MINUTE_S).tolist()
