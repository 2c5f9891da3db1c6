"""`site join`: serve the coordinator's requests from the readings of an owner's sites until the model arrives."""

import logging
from pathlib import Path

from threadpoolctl import threadpool_limits

from commonwatt.errors import FederationError
from commonwatt.protocol import decode_message
from commonwatt.protocol.messages import FinishRequest, Roster, TrainRequest
from commonwatt.readings import Sources, read_sites
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.privacy import SitePolicy
from commonwatt.site.client_session import ClientSession
from commonwatt.site.identity import get_state_directory, link_identity, lock_state_directory
from commonwatt.site.participant import Participant
from commonwatt.training.output_reservation import reserve_run_directory
from commonwatt.training.participant_sites import select_participant_sites
from commonwatt.training.run import Run, check_run_directory
from commonwatt.training.simulation import build_site_run
from commonwatt.transport.flower.connection import CoordinatorConnection
from commonwatt.transport.flower.supernode import PendingRequest

log = logging.getLogger("commonwatt.site")


def join_federation(
    session: ClientSession,
    readings: Sources,
    output_directory: Path,
    input_settings: InputSettings,
    policy: SitePolicy,
    state_directory: Path | None = None,
    member_names: tuple[str, ...] = (),
) -> tuple[Run, str]:
    """Participate in one run and save it in `output_directory`. Return it with a description of the spent budget.

    The inputs are validated before enrollment, so invalid input does not consume the invitation.
    """
    check_run_directory(output_directory)
    sites = select_participant_sites(session.name, read_sites(readings, input_settings, keep_meter_sources=True))
    uses_default_directory = state_directory is None
    state_directory = state_directory or get_state_directory(session.name)
    participant = Participant(session.name, sites, policy, session.key, state_directory)
    with (
        lock_state_directory(state_directory, session.federation_id),
        reserve_run_directory(output_directory, session.name),
    ):
        participant.ledger.warn_of_unnoised_runs(policy)
        roster = _enroll_site(session, policy)
        if uses_default_directory:
            link_identity(participant, state_directory, session.federation_id, roster)
        with threadpool_limits(1):  # As in `train`, so that floating-point rounding and the model are identical.
            final_request, final_reply = _serve_requests(session.connection, participant)
        run = build_site_run(participant, input_settings, member_names)
        run.save(output_directory)
        session.connection.send_final_reply(final_request, final_reply)
    return run, participant.ledger.describe_spent_budget(policy.max_delta)


def _enroll_site(session: ClientSession, policy: SitePolicy) -> Roster:
    response = session.enroll()
    if policy.require_secure_sum and 2 <= response.invited_owners < policy.min_cohort:
        raise FederationError(
            f"Only {response.invited_owners} owners are invited, and this site's --min-cohort is {policy.min_cohort}; "
            f"have more owners invited, or accept weaker privacy with --min-cohort {response.invited_owners}."
        )
    log.info("Joined as %s, with %d of %d sites so far", session.name, len(response.roster), response.invited)
    return response.roster


def _serve_requests(connection: CoordinatorConnection, participant: Participant) -> tuple[PendingRequest, bytes]:
    """Serve requests until the participant has its model.

    Return the final request and its unsent reply, so that the site confirms the model only after saving it.
    """
    is_training = True
    while True:
        pending_request = connection.receive_request()
        reply = participant.handle_request(pending_request.payload)
        if participant.result:
            return pending_request, reply
        if _has_fatal_error(participant, pending_request.payload):
            connection.send_final_reply(pending_request, reply)
            raise FederationError(f"This site has left the run: {str(participant.last_error).rstrip('.')}.")
        connection.send_reply(pending_request, reply)
        if not participant.last_error and isinstance(request := decode_message(pending_request.payload), TrainRequest):
            is_training = request.learn
        _log_reply(participant, is_training)


def _has_fatal_error(participant: Participant, request_payload: bytes) -> bool:
    """Return whether the participant's last error ends its run.

    An error of exactly the type `FederationError` affects one round, and so is fatal only for a `FinishRequest`. Other
    types concern the site's policy, readings or release, and would recur in every round.
    """
    error = participant.last_error
    return error is not None and (
        type(error) is not FederationError or isinstance(decode_message(request_payload), FinishRequest)
    )


def _log_reply(participant: Participant, is_training: bool) -> None:
    message = participant.sent_messages[-1]
    if message.kind == "decline":
        reason = participant.last_error or "it has too few readings"
        log.info("Round %d: this site declined, because %s", message.round, reason)
    elif message.kind in ("update", "masked"):
        stage = f"Round {message.round}" if is_training else "Final validation"
        log.info("%s: sent %s bytes (protection: %s)", stage, f"{message.size_bytes:,}", message.protection)
