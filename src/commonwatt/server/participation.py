"""Assembles the service's membership in a federation: its session, ledgers, signal replica and background threads."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from commonwatt.core.series import SiteSeries
from commonwatt.exchange.signal_store import SignalStore
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.federation_client import FederationClient
from commonwatt.server.neighborhood import Neighborhood
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.training_participant import TrainingParticipant
from commonwatt.settings.deployment import MembershipOptions
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.site.client_session import open_client_session
from commonwatt.site.exchange_participant import ExchangeParticipant
from commonwatt.site.identity import get_state_directory, link_identity, lock_state_directory
from commonwatt.site.ledger import PrivacyLedger
from commonwatt.site.participant import Participant
from commonwatt.site.policy import PolicyViolationError


@contextmanager
def open_federation_client(
    run_directory: Path,
    run_loader: RunLoader,
    store: ReadingsStore,
    settings: ExchangeSettings,
    options: MembershipOptions,
) -> Iterator[FederationClient]:
    """Open the local state. Nothing is sent until the client runs, and it then reconnects indefinitely."""
    with ExitStack() as stack:
        connection_settings = options.connection.model_copy(update={"wait": math.inf})
        session = stack.enter_context(open_client_session(options.invitation_path, connection_settings))
        state_directory = options.state_directory or get_state_directory(session.name)
        stack.enter_context(lock_state_directory(state_directory, session.federation_id))
        PrivacyLedger(state_directory).warn_of_unnoised_runs(options.policy)

        def create_participant(sites: Sequence[SiteSeries]) -> Participant:
            participant = Participant(session.name, sites, options.policy, session.key, state_directory)
            if options.state_directory is None:
                link_identity(participant, state_directory, session.federation_id, session.enroll().roster)
            return participant

        replica, exchange, refusal = None, None, None
        if settings.exchange:
            replica = stack.enter_context(closing(SignalStore(store.path.with_suffix(".signals.sqlite"))))
            try:
                exchange = ExchangeParticipant(
                    session.name,
                    session.key,
                    options.policy,
                    settings.exchange_min_cohort,
                    state_directory,
                    session.federation_id,
                    replica,
                )
                stack.callback(exchange.close)
            except PolicyViolationError as error:
                replica, refusal = None, f"This participant declines the exchange: {error}."
        client = FederationClient(
            session,
            Neighborhood(run_loader, store, settings, session.name, replica),
            TrainingParticipant(run_directory, run_loader, store, create_participant),
            exchange,
        )
        client.set_problem("policy", refusal)
        yield client
