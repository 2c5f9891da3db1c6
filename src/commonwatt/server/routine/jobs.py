"""Runs the routine's jobs in background threads, on the service's clock."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from commonwatt.core.local_time import DAY_S
from commonwatt.core.parallel import run_background_loops
from commonwatt.errors import CommonwattError
from commonwatt.server.routine.issuer import ForecastIssuer
from commonwatt.server.routine.retention import apply_retention
from commonwatt.server.routine.retrainer import Retrainer
from commonwatt.server.service import ForecastService
from commonwatt.settings.routine import RoutineSettings

log = logging.getLogger("commonwatt")

MAX_STARTUP_CATCH_UP_S = 60
_POLL_INTERVAL_S = 1.0
_RETRY_INTERVAL_S = 30.0

_Job = Callable[[Callable[[], bool]], None]
"""Does what is due. Its argument returns True once the service is stopping."""


class Routine:
    def __init__(self, service: ForecastService, settings: RoutineSettings) -> None:
        self._service, self._settings = service, settings
        self._issuer = ForecastIssuer(service, settings)
        self._retention_day: int | None = None
        self._jobs: dict[str, _Job] = {"forecast-issuer": self.maintain_archive}
        if settings.retrain_every:
            self._jobs["retrainer"] = Retrainer(service, settings.retrain_every).retrain_if_due

    def run_in_background(self) -> AbstractContextManager[None]:
        return run_background_loops({name: partial(_run_job_loop, job) for name, job in self._jobs.items()})

    def maintain_archive(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Issue the forecasts that are due, and apply the retention once a day."""
        try:
            self._issuer.issue_due_forecasts(should_stop)
        finally:  # Retention may free the disk space that the issue lacked.
            if (day := int(self._service.clock()) // DAY_S) != self._retention_day and not should_stop():
                apply_retention(self._service.store, self._settings)
                self._retention_day = day


def catch_up_before_writes(service: ForecastService, settings: RoutineSettings) -> None:
    """Issue the forecasts that were missed, while the database still holds only what was known at their time."""
    deadline_s = time.monotonic() + MAX_STARTUP_CATCH_UP_S
    ForecastIssuer(service, settings).issue_due_forecasts(lambda: time.monotonic() > deadline_s)


def _run_job_loop(job: _Job, stop_event: threading.Event) -> None:
    while not stop_event.is_set():
        delay_s = _RETRY_INTERVAL_S
        try:
            job(stop_event.is_set)
            delay_s = _POLL_INTERVAL_S
        except CommonwattError as error:
            log.warning(error)
        except Exception:  # The thread must outlive any failure, or the archive would silently stop.
            log.exception("A scheduled job failed.")
        stop_event.wait(delay_s)
