"""The service as a long-running participant. Its background threads publish reports and answer the coordinator."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from commonwatt.errors import CommonwattError
from commonwatt.protocol import decode_message
from commonwatt.protocol.exchange_messages import FIRST_SUM_ROUND, ExchangeReport
from commonwatt.server.neighborhood import Neighborhood, NeighborhoodSnapshot
from commonwatt.server.training_participant import TrainingParticipant
from commonwatt.site.client_session import ClientSession
from commonwatt.site.exchange_participant import ExchangeParticipant

_REPORT_POLL_INTERVAL_S = 0.2
_RETRY_INTERVAL_S = 30.0
"""The pause after an error that reconnecting does not fix, such as a revocation or a full disk."""
_STOP_TIMEOUT_S = 10.0

log = logging.getLogger("commonwatt.site")


class FederationClient:
    """No error here stops the service: it is logged, shown by `describe_problem`, and retried."""

    def __init__(
        self,
        session: ClientSession,
        neighborhood: Neighborhood,
        training: TrainingParticipant,
        exchange: ExchangeParticipant | None,
    ) -> None:
        self._session, self._exchange = session, exchange
        self.neighborhood, self._training = neighborhood, training
        self._stop_event = threading.Event()
        self._reported_snapshot: NeighborhoodSnapshot | None = None
        self._report: ExchangeReport | None = None
        self._report_lock = threading.Lock()
        self._problem_by_task: dict[str, str | None] = {}

    @property
    def is_connected(self) -> bool:
        return not self._session.connection.last_failure and not self._problem_by_task.get("connection")

    @property
    def has_exchange(self) -> bool:
        return self._exchange is not None

    def get_contributed_until_s(self) -> int:
        return self._exchange.get_contributed_until_s() if self._exchange else 0

    def describe_problem(self) -> str | None:
        if problem := next(filter(None, list(self._problem_by_task.values())), None):
            return problem
        failure = self._session.connection.last_failure
        return failure and f"Waiting for the coordinator ({failure})."

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._run_request_loop, name="federation-requests", daemon=True),
            threading.Thread(target=self._run_report_loop, name="federation-reports", daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            self._session.connection.disconnect()
            for thread in threads:
                thread.join(_STOP_TIMEOUT_S)

    def _run_request_loop(self) -> None:
        connection = self._session.connection
        while not self._stop_event.is_set():
            with self._catch_errors("connection"):
                self._publish_report()
                self._session.enroll()
                self.set_problem("connection", None)
                while True:
                    pending_request = connection.receive_request()
                    connection.send_reply(pending_request, self._handle_request(pending_request.payload))

    def _run_report_loop(self) -> None:
        while self._exchange and not self._stop_event.wait(_REPORT_POLL_INTERVAL_S):
            with self._catch_errors("report"):
                self._publish_report()
                self.set_problem("report", None)

    def _handle_request(self, payload: bytes) -> bytes:
        request = decode_message(payload)
        if self._exchange and request.round >= FIRST_SUM_ROUND:
            reply = self._exchange.handle_request(payload)
            task, error = "exchange", str(self._exchange.last_error or "")
        else:
            reply = self._training.handle_request(request, payload)
            task, error = "training", str(self._training.last_error or "")
        self.set_problem(task, error and f"This participant declined a {task} request: {error.rstrip('.')}.")
        return reply

    def _publish_report(self) -> None:
        """Pass the current live sites to the exchange, and publish its report if that has changed."""
        if self._exchange is None:
            return
        with self._report_lock:
            if (snapshot := self.neighborhood.update_snapshot()) is self._reported_snapshot:
                return
            # A participant whose history is yet to be posted still announces its sites, so the backfill waits for it.
            sites = [series for series in snapshot.live_sites if series.end_index] or snapshot.live_sites
            self._exchange.set_live_sites(sites)
            if (report := self._exchange.build_report()) != self._report:
                self._session.connection.publish_report(self._exchange.encode_and_log(report))
            self._reported_snapshot, self._report = snapshot, report

    @contextmanager
    def _catch_errors(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._stop_event.is_set():
                if not isinstance(error, CommonwattError | OSError):
                    log.exception("The federation's %s task failed.", task)
                self.set_problem(task, str(error) or type(error).__name__)
                self._stop_event.wait(_RETRY_INTERVAL_S)

    def set_problem(self, task: str, problem: str | None) -> None:
        if problem and problem != self._problem_by_task.get(task):
            log.warning("%s", problem)
        self._problem_by_task[task] = problem
