"""The site's protocol handler. Its encoded replies are the only data that leaves the site."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Floats, Weights
from commonwatt.core.series import SiteSeries
from commonwatt.errors import CommonwattError, FederationError
from commonwatt.privacy.secure_sum import SecureSumClient
from commonwatt.privacy.signing import SigningKey, get_public_key_bytes
from commonwatt.privacy.summand import encode_noiseless_summand, encode_noisy_summand
from commonwatt.privacy.training_sum import (
    build_round_spec,
    compute_site_weight,
    count_noise_shares,
    hash_train_request,
)
from commonwatt.protocol import MessageError, decode_message, encode_message
from commonwatt.protocol.messages import (
    CohortRequest,
    ConfirmSurvivorsRequest,
    DeclineReply,
    DoneReply,
    FinishRequest,
    MaskRequest,
    Message,
    OpenRoundRequest,
    Reply,
    RunPlan,
    TrainRequest,
    UnmaskRequest,
)
from commonwatt.settings import TrainingSettings
from commonwatt.settings.privacy import SitePolicy
from commonwatt.site import message_log
from commonwatt.site.client_state import ClientState
from commonwatt.site.feature_budget import FeatureBudget
from commonwatt.site.ledger import PrivacyLedger
from commonwatt.site.policy import check_roster, check_settings
from commonwatt.site.site_model import SiteModel
from commonwatt.site.update_builder import UpdateBuilder

_CLIENT_STATE_FILE_NAME = "memory.bin"


class SiteTrainingResult(NamedTuple):
    models: dict[str, SiteModel]
    shared: Weights
    settings: TrainingSettings
    rounds: int
    best_round: int


@lru_cache(maxsize=1)
def _intern_vector(data: bytes) -> Floats:
    """Return one read-only array for equal `data`, so that the participants of a process share the final weights."""
    return np.frombuffer(data, np.float32)


class Participant:
    """Answers a coordinator's requests as the member `name` of the roster, with one update for all sites in `series`.

    With a `state_directory`, the ledger, the message log and the client state persist across restarts. Such a
    participant is deployed, and also trains the baseline for its gain from joining.
    """

    def __init__(
        self,
        name: str,
        series: Sequence[SiteSeries],
        policy: SitePolicy,
        signing_key: SigningKey | None = None,
        state_directory: Path | None = None,
        feature_budget: FeatureBudget | None = None,
    ) -> None:
        if state_directory:
            state_directory.mkdir(0o700, parents=True, exist_ok=True)
        self.name, self.series, self.policy = name, series, policy
        self._state_directory, self._feature_budget = state_directory, feature_budget
        self._signing_key = signing_key or SigningKey.generate()
        self.ledger = PrivacyLedger(state_directory)
        self.client_state = (
            ClientState.load(state_directory / _CLIENT_STATE_FILE_NAME) if state_directory else ClientState()
        )
        self.sent_messages: list[message_log.SentMessage] = []
        self.last_error: CommonwattError | None = None
        """The error that declined the latest request, if any. A `PolicyViolationError` applies to the whole run."""
        self.result: SiteTrainingResult | None = None
        """Set once the run has finished."""
        self._settings: TrainingSettings | None = None
        self._plan: RunPlan | None = None
        self._update_builder: UpdateBuilder | None = None
        self._secure_sum_client: SecureSumClient | None = None
        self._lock = Lock()

    @property
    def public_key(self) -> bytes:
        return get_public_key_bytes(self._signing_key)

    def handle_request(self, encoded_request: bytes) -> bytes:
        """Return the encoded reply, after logging it. A `CommonwattError` becomes a `DeclineReply`."""
        with self._lock:
            request, self.last_error = None, None
            try:
                request = decode_message(encoded_request)
                reply = self._dispatch_request(request)
            except CommonwattError as error:
                self.last_error = error
                reply = DeclineReply.from_error(request.round if request else 0, error)
            encoded_reply = encode_message(reply)
            self._log_reply(reply, len(encoded_reply))
            return encoded_reply

    def create_update_builder(self, settings: TrainingSettings) -> UpdateBuilder:
        return UpdateBuilder(self.series, settings, self.client_state)

    def _log_reply(self, reply: Reply, size_bytes: int) -> None:
        protection = message_log.describe_protection(reply, self._settings)
        entry = message_log.SentMessage(reply.round, reply.kind, size_bytes, protection)
        self.sent_messages.append(entry)
        if self._state_directory:
            message_log.append_entry(self._state_directory, entry, self._plan.run_id if self._plan else None)

    def _dispatch_request(self, request: Message) -> Reply:
        match request:
            case OpenRoundRequest() | TrainRequest():
                return self._handle_round_request(request)
            case CohortRequest():
                check_roster(self.policy, request)
                return self._get_secure_sum_client().share_secrets(request)
            case MaskRequest():
                return self._get_secure_sum_client().mask_shared_support(request)
            case ConfirmSurvivorsRequest():
                return self._get_secure_sum_client().sign_survivors(request)
            case UnmaskRequest():
                return self._get_secure_sum_client().reveal_shares(request)
            case FinishRequest():
                return self._handle_finish_request(request)
        raise MessageError(f"A site accepts only requests, and a message of kind {request.kind!r} is a reply.")

    def _handle_round_request(self, request: OpenRoundRequest | TrainRequest) -> Reply:
        settings = self._accept_plan(request.plan)
        check_settings(self.policy, settings)
        # Without noise, one extra round validates the final weights.
        last_round = settings.rounds if settings.has_noise else settings.rounds + 1
        if request.round > last_round:
            raise FederationError(f"round {request.round} is past the end of the run (--rounds {settings.rounds})")
        if settings.has_noise and isinstance(request, TrainRequest) and not request.learn:
            raise FederationError("it answers no validation-only request in a run with noise")
        self.ledger.check_release(request.plan.run_id, request.round, settings, self.policy)
        builder = self._get_update_builder(settings)
        if builder.idle:
            return DeclineReply(round=request.round, reason="it has too few readings to train on", idle=True)
        if isinstance(request, OpenRoundRequest):
            spec = build_round_spec(request.plan, request.round, settings)
            self._secure_sum_client = SecureSumClient(self.name, self._signing_key, spec, self.policy.min_owner_count)
            return self._secure_sum_client.public_keys

        cohort = None
        if settings.secure_sum:
            request_digest = hash_train_request(request)
            cohort = self._get_secure_sum_client().accept_shares(request.round, request.sealed or {}, request_digest)
        self.ledger.debit(request.plan.run_id, request.round, settings, self.policy)
        update = builder.build_update(request, count_noise_shares(cohort, settings) if cohort else 1)
        interval_count = sum(series.end_index for series in self.series)
        if self._feature_budget and not self._feature_budget.try_reserve(self.name, interval_count):
            builder.trainer.release_features()
        if builder.client_state is not self.client_state:
            self.client_state = builder.client_state
            if self._state_directory:
                self.client_state.save(self._state_directory / _CLIENT_STATE_FILE_NAME)
        if cohort is None:
            return update
        client, site_count = self._get_secure_sum_client(), len(cohort.keys)
        if builder.mechanism:
            return client.mask(encode_noisy_summand(update, builder.mechanism, site_count))
        weight = compute_site_weight(cohort, self.name)
        return client.share_support(*encode_noiseless_summand(update, weight, settings.clip_norm, site_count))

    def _handle_finish_request(self, request: FinishRequest) -> DoneReply:
        settings = self._accept_plan(request.plan)
        if self.result is None:
            builder = self._get_update_builder(settings)
            request = request.model_copy(update={"weights": _intern_vector(request.weights.tobytes())})
            site_models = builder.build_site_models(request, trains_baseline=self._state_directory is not None)
            models = {model.info.name: model for model in site_models}
            shared_weights = builder.layout.unflatten(request.weights)
            # The site's stated guarantee must not depend on the coordinator's round count alone.
            debited_rounds = self.ledger.get_latest_round(request.plan.run_id) if settings.has_noise else 0
            round_count = max(request.round, debited_rounds)
            self.result = SiteTrainingResult(models, shared_weights, settings, round_count, request.best_round)
            self._update_builder = None  # Frees the feature tables.
        return DoneReply(round=request.round)

    def _accept_plan(self, plan: RunPlan) -> TrainingSettings:
        """Return the settings of `plan`, and reset the per-run state if the plan has changed."""
        if plan != self._plan or self._settings is None:
            self._settings = TrainingSettings.from_values(**plan.settings)
            self._plan = plan
            self._update_builder = self._secure_sum_client = self.result = None
            if self.client_state.run_id != plan.run_id:
                self.client_state = ClientState(run_id=plan.run_id)
        return self._settings

    def _get_update_builder(self, settings: TrainingSettings) -> UpdateBuilder:
        if self._update_builder is None:
            self._update_builder = self.create_update_builder(settings)
        return self._update_builder

    def _get_secure_sum_client(self) -> SecureSumClient:
        if self._secure_sum_client is None:
            raise FederationError("it has no secure-sum keys for this round")
        return self._secure_sum_client
