"""Starts retrainings on schedule, each in a worker process, and records their outcomes."""

import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from commonwatt.core.local_time import DAY_S
from commonwatt.server.routine import retraining
from commonwatt.server.routine.retraining import RetrainingJob, get_trained_until_s
from commonwatt.server.routine.retraining_log import Retraining, append_retraining, read_retrainings, recover_adoption
from commonwatt.server.run_loader import LoadedRun
from commonwatt.server.service import ForecastService

log = logging.getLogger("commonwatt")

_POLL_INTERVAL_S = 0.2


class Retrainer:
    """One thread calls `retrain_if_due`. A retraining that is interrupted has no outcome, so it is due again."""

    def __init__(self, service: ForecastService, period: timedelta) -> None:
        self._service, self._period_s = service, period.total_seconds()
        recover_adoption(service.store, get_trained_until_s(service.run_loader.get_latest().run))
        self._latest = next(iter(read_retrainings(service.store)), None)
        self._loaded_run: LoadedRun | None = None
        self._trained_until_s = 0

    def retrain_if_due(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        now_s, run_loader = self._service.clock(), self._service.run_loader
        if now_s < self._get_due_time_s():
            return
        job = RetrainingJob(
            run_directory=run_loader.run_directory,
            database=self._service.store.path,
            input_options=run_loader.input_options,
            started_at=datetime.fromtimestamp(int(now_s), UTC),
        )
        log.info(f"Retraining {run_loader.run_directory} from {job.database}.")
        if result := run_in_worker_process(job, should_stop):
            self._latest = result
            level = logging.WARNING if result.outcome == "failed" else logging.INFO
            log.log(level, f"Retraining {result.outcome}. {result.detail}")
            append_retraining(self._service.store, result)

    def _get_due_time_s(self) -> float:
        """Return one period after the run's training period and the last retraining; a failure is retried daily."""
        if (loaded_run := self._service.run_loader.get_latest()) is not self._loaded_run:
            self._loaded_run = loaded_run
            self._trained_until_s = get_trained_until_s(loaded_run.run)
        due_s = self._trained_until_s + self._period_s
        if self._latest is None:
            return due_s
        delay_s = self._period_s if self._latest.outcome in ("adopted", "rejected") else min(self._period_s, DAY_S)
        return max(due_s, self._latest.started_at.timestamp() + delay_s)


def run_in_worker_process(job: RetrainingJob, should_stop: Callable[[], bool]) -> Retraining | None:
    """Return the outcome of `job`, or None if `should_stop` ended it.

    A separate process keeps training's CPU time, memory and crashes away from the requests.
    """
    command = [sys.executable, "-P", "-m", retraining.__name__]
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=output, start_new_session=True) as process,
    ):
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(job.model_dump_json().encode() + b"\n")
        while process.poll() is None:
            if should_stop():
                process.kill()
                return None
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_INTERVAL_S)
        if process.returncode:
            detail = f"The training process ended with status {process.returncode}; see the service's log."
            return Retraining(started_at=job.started_at, outcome="failed", detail=detail)
        output.seek(0)
        return Retraining.model_validate_json(output.readlines()[-1])
