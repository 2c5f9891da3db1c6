"""The service's part in a coordinator's training runs: it trains on its database, and replaces the run it serves."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from commonwatt.core.series import SiteSeries
from commonwatt.errors import CommonwattError
from commonwatt.protocol import Message, encode_message
from commonwatt.protocol.messages import DeclineReply, FinishRequest, OpenRoundRequest, TrainRequest
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.stream_conversion import build_series_from_streams
from commonwatt.site.participant import Participant
from commonwatt.training.output_reservation import reserve_run_directory
from commonwatt.training.simulation import build_site_run

log = logging.getLogger("commonwatt.site")

ParticipantFactory = Callable[[Sequence[SiteSeries]], Participant]


class TrainingParticipant:
    def __init__(
        self, run_directory: Path, run_loader: RunLoader, store: ReadingsStore, create_participant: ParticipantFactory
    ) -> None:
        self._run_directory, self._run_loader, self._store = run_directory, run_loader, store
        self._create_participant = create_participant
        self._participant: Participant | None = None
        self._run_id: str | None = None
        self.last_error: CommonwattError | OSError | None = None

    def handle_request(self, request: Message, payload: bytes) -> bytes:
        """Return the encoded reply. The final model is confirmed only once it is saved."""
        try:
            has_plan = isinstance(request, OpenRoundRequest | TrainRequest | FinishRequest)
            if has_plan and request.plan.run_id != self._run_id:  # type: ignore[union-attr]
                self._participant = self._create_participant(self._read_sites())
                self._run_id = request.plan.run_id  # type: ignore[union-attr]
                log.info("Taking part in a training run")
            participant = self._participant or self._create_participant([])
            reply = participant.handle_request(payload)
            self.last_error = participant.last_error
            if participant.result:
                self._participant = self._run_id = None
                self._save_run(participant)
        except (CommonwattError, OSError) as error:
            self.last_error = error
            return encode_message(DeclineReply(round=request.round, reason="it cannot read its sites or save its run"))
        return reply

    def _read_sites(self) -> list[SiteSeries]:
        """Return every site of the run. Each keeps the conventions of its files, which the database does not have."""
        loaded_run = self._run_loader.get_latest()
        return [
            replace(
                build_series_from_streams(name, self._store, loaded_run.builder, model.step_s, keep_meter_source=True),
                conventions=model.conventions or {},
            )
            for name, model in loaded_run.run.sites.items()
        ]

    def _save_run(self, participant: Participant) -> None:
        loaded_run = self._run_loader.get_latest()
        run = build_site_run(participant, loaded_run.builder.settings, loaded_run.run.member_names)
        with reserve_run_directory(self._run_directory, participant.name):
            run.save(self._run_directory)
        log.info("Saved the new run in %s", self._run_directory)
