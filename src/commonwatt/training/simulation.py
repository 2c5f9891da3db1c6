"""Training on one machine. All three modes use the same round loop, and differ in how they group the sites."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from commonwatt.coordinator.rounds import RoundProgress, format_validation_suffix, run_rounds, send_final_weights
from commonwatt.coordinator.state import CoordinatorState, create_initial_state
from commonwatt.coordinator.strategies.custom import register_aggregation_option
from commonwatt.coordinator.strategies.registry import get_strategy
from commonwatt.coordinator.summary import RunSummary, build_site_summary, summarize_state
from commonwatt.core.arrays import Weights
from commonwatt.core.output_guard import protect_inputs
from commonwatt.core.parallel import open_thread_pool
from commonwatt.core.series import SiteSeries
from commonwatt.errors import CommonwattError, FederationError, ReadingsError, SettingsError
from commonwatt.members.loading import MemberOption, create_member_loader
from commonwatt.model.registry import initialize_weights
from commonwatt.readings import Sources, read_sites
from commonwatt.settings import Settings, resolve_settings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.privacy import MIN_COHORT, SitePolicy
from commonwatt.site.feature_budget import FeatureBudget
from commonwatt.site.households import check_meters
from commonwatt.site.message_log import SentMessage
from commonwatt.site.participant import Participant
from commonwatt.site.site_model import SiteModel
from commonwatt.training.checkpoints import Checkpoint, CheckpointStore
from commonwatt.training.participant_sites import group_sites_by_participant
from commonwatt.training.run import Run, RunLike, check_run_directory
from commonwatt.training.run_weights import CommonMembers
from commonwatt.training.warm_start import add_start_run_history, get_site_start_weights, resolve_inherited_settings
from commonwatt.transport.in_process import InProcessTransport

log = logging.getLogger("commonwatt")

ProgressCallback = Callable[[str, int, int], None]
"""Receives a stage's description, its number of completed steps, and its maximum number of steps."""


@protect_inputs()
def train(
    readings: Sources,
    out: Path | str | None = None,
    preset: str | None = None,
    config: Path | str | None = None,
    on_progress: ProgressCallback | None = None,
    start_from: RunLike | None = None,
    member: MemberOption = None,
    **settings: Any,
) -> Run:
    """Train every site in `readings`: files, directories, globs, or polars or pandas frames.

    `settings` are the command's options, such as `horizon="24h"` or `epsilon=8`. They override the TOML file `config`,
    which overrides the `preset`. With `out` the run is written there, and an interrupted call resumes when repeated.
    Training continues from the weights of the run `start_from`, whose settings then replace the defaults.
    `member` adds external members to each site's ensemble. The run stores only their names.
    """
    settings = register_aggregation_option(settings)
    # Not `load_run`, because `out` may replace this run.
    start_run = start_from if start_from is None or isinstance(start_from, Run) else Run.load(start_from)
    if start_run:
        requested_settings = resolve_inherited_settings(start_run, preset, config, settings)
    else:
        requested_settings = resolve_settings(preset, config, **settings)
    get_strategy(requested_settings)  # Raises for a user's strategy that is inherited but not loaded.
    if out is not None:
        check_run_directory(Path(out))
    member_names = create_member_loader(member).resolve_names(start_run.member_names if start_run else ())
    sites = read_training_sites(readings, requested_settings)
    run_settings = finalize_settings(sites, requested_settings)
    weights = (start_run and start_run.shared) or initialize_weights(run_settings)
    site_weights = get_site_start_weights(start_run) if start_run else {}
    checkpoints = None
    if out is not None:
        checkpoints = CheckpointStore(Path(out), sites, run_settings, weights, *site_weights.values())
    simulation = Simulation(run_settings, weights, checkpoints, on_progress, site_weights)
    try:
        run = simulation.run(create_participants(sites, run_settings))
    except CommonwattError:
        if checkpoints:  # The same command would only fail again, so there is nothing to resume.
            checkpoints.remove()
        raise
    if start_run:
        run = add_start_run_history(run, start_run)
    run = replace(run, member_names=member_names)
    if out is not None and checkpoints:
        run.save(out)
        checkpoints.remove()
    return run


def finalize_settings(sites: Sequence[SiteSeries], settings: Settings) -> Settings:
    """Resolve the settings that depend on `sites`, and reject those that `sites` cannot support."""
    if settings.mode != "federated":
        settings = settings.to_single_party(settings.mode).model_copy(update={"proximal_mu": 0.0})
    for site in sites:
        settings.count_horizon_steps(site.step_s, site.info.name)
        if settings.privacy_unit == "household":
            check_meters(site)
    min_cohort_size = settings.count_required_owners()
    selected_count = settings.count_selected_sites(len(group_sites_by_participant(sites, settings.mode)))
    if settings.secure_sum and selected_count < min_cohort_size:
        raise SettingsError(
            f"A secure sum needs {min_cohort_size} sites in a round and {selected_count} are selected, "
            "counting one site per owner; add sites, lower --min-cohort or --colluders, or omit --secure-sum."
        )
    if settings.secure_sum is None:  # Distributed noise under the secure sum needs less noise for the same epsilon.
        use_secure_sum = settings.epsilon is not None and selected_count >= min_cohort_size
        settings = settings.model_copy(update={"secure_sum": use_secure_sum})
    return settings


def create_participants(sites: Sequence[SiteSeries], settings: Settings) -> dict[str, Participant]:
    sites_by_name, policy = group_sites_by_participant(sites, settings.mode), _create_simulation_policy(settings)
    # Participants that train in most rounds keep all their features, which they would otherwise recompute each time.
    is_sampled = 2 * settings.count_selected_sites(len(sites_by_name)) < len(sites_by_name)
    feature_budget = FeatureBudget() if is_sampled and settings.mode == "federated" else None
    return {
        name: Participant(name, participant_sites, policy, feature_budget=feature_budget)
        for name, participant_sites in sites_by_name.items()
    }


def build_site_run(participant: Participant, input_settings: InputSettings, member_names: tuple[str, ...] = ()) -> Run:
    """Build the run that a deployed `participant` saves once it has its result."""
    assert participant.result
    models, shared_weights, training_settings, round_count, best_round = participant.result
    settings = Settings.from_values(**input_settings.model_dump() | training_settings.model_dump())
    summary = build_site_summary(training_settings, round_count, best_round)
    return Run(
        settings, models, shared_weights, summary, dict.fromkeys(models, participant.sent_messages), member_names
    )


@dataclass(frozen=True)
class Simulation:
    """A training run from the initial `weights`. `settings` must come from `finalize_settings`."""

    settings: Settings
    weights: Weights
    checkpoints: CheckpointStore | None = None
    on_progress: ProgressCallback | None = None
    site_weights: Mapping[str, Weights] = field(default_factory=dict)
    """In local mode, the initial weights of the sites that do not start from `weights`."""

    def run(self, sites: Mapping[str, Participant]) -> Run:
        with open_thread_pool() as pool:
            if self.settings.mode == "local":
                shared_weights, summary = None, self._train_local_models(sites, pool)
            else:
                state = self._train_shared_model(sites, pool)
                shared_weights, summary = state.shared, summarize_state(state)
        if failed_site := next((site for site in sites.values() if site.result is None), None):
            raise FederationError(f"Site {failed_site.name!r} has no model, because {failed_site.last_error}.")
        models: dict[str, SiteModel] = {}
        sent_messages: dict[str, list[SentMessage]] = {}
        for participant in sites.values():
            assert participant.result
            models |= participant.result.models
            if self.settings.mode == "federated":
                sent_messages |= dict.fromkeys(participant.result.models, participant.sent_messages)
        common_members = CommonMembers(shared_weights)
        models = {name: common_members.deduplicate(model) for name, model in sorted(models.items())}
        return Run(self.settings, models, shared_weights, summary, sent_messages)

    def _report_progress(self, stage: str, completed_count: int, total_count: int) -> None:
        if self.on_progress:
            self.on_progress(stage, completed_count, total_count)

    def _train_shared_model(self, sites: Mapping[str, Participant], pool: ThreadPoolExecutor) -> CoordinatorState:
        def on_round(progress: RoundProgress) -> None:
            stage = f"Round {progress.round}{format_validation_suffix(progress.validation_error)}"
            self._report_progress(stage, progress.round, progress.rounds)

        def on_done(completed_count: int) -> None:
            self._report_progress("Fitting each site's model", completed_count, len(sites))

        transport = InProcessTransport(sites, pool)
        self._report_progress("Starting", 0, self.settings.rounds)
        if self.settings.mode == "central":
            all_series = [site.series[0] for site in sites.values()]
            pooled_sites = {"all": Participant("all", all_series, _create_simulation_policy(self.settings))}
            pooled_transport = InProcessTransport(pooled_sites, pool)
            state = self._run_checkpointed_rounds("rounds", pooled_sites, pooled_transport, on_round)
        else:
            state = self._run_checkpointed_rounds("rounds", sites, transport, on_round)
        send_final_weights(state, transport, on_done=on_done)
        return state

    def _train_local_models(self, sites: Mapping[str, Participant], pool: ThreadPoolExecutor) -> RunSummary:
        def train_site(name: str) -> int:
            """Run a federation of the one site `name`, and return its number of rounds."""
            single_site = {name: sites[name]}
            with ThreadPoolExecutor(1) as site_pool:
                transport = InProcessTransport(single_site, site_pool)
                state = self._run_checkpointed_rounds(name, single_site, transport, None)
                send_final_weights(state, transport)
            return state.round

        round_counts = []
        for round_count in pool.map(train_site, sites):
            round_counts.append(round_count)
            self._report_progress("Training each site alone", len(round_counts), len(sites))
        return RunSummary(mode="local", rounds=max(round_counts))

    def _run_checkpointed_rounds(
        self,
        loop_name: str,
        sites: Mapping[str, Participant],
        transport: InProcessTransport,
        on_round: Callable[[RoundProgress], None] | None,
    ) -> CoordinatorState:
        """Run the round loop, resuming from the checkpoint `loop_name` if there is one.

        Unlike in a deployment, an interrupted round is repeated, because none of its messages left this machine.
        """

        def save_checkpoint(state: CoordinatorState) -> None:
            if self.checkpoints and state.round:
                client_states = {name: site.client_state for name, site in sites.items()}
                self.checkpoints.save(loop_name, Checkpoint(state=state, memories=client_states))

        checkpoint = self.checkpoints.load(loop_name) if self.checkpoints else None
        if checkpoint:
            site_clause = f" of site {loop_name!r}" if self.settings.mode == "local" else ""
            log.warning(f"Resuming the interrupted training{site_clause} after round {checkpoint.state.round}.")
            for name, site in sites.items():
                site.client_state = checkpoint.memories[name]
        weights = self.site_weights.get(loop_name, self.weights)
        state = checkpoint.state if checkpoint else create_initial_state(self.settings, weights)
        return run_rounds(state, transport, on_state=save_checkpoint, on_round=on_round)


def read_training_sites(readings: Sources, settings: Settings) -> list[SiteSeries]:
    """Read the sites in `readings`, sorted by name. At least one must have readings."""
    sites = read_sites(readings, settings, keep_meter_sources=settings.privacy_unit == "household")
    if not any(site.raw_end_index for site in sites):
        raise ReadingsError("There are no readings to train on; run commonwatt inspect on the files to see why.")
    return sorted(sites, key=lambda site: site.info.name)


def _create_simulation_policy(settings: Settings) -> SitePolicy:
    """Return a policy that accepts `settings`, because one operator controls all sites in a simulation."""
    return SitePolicy.from_values(require_secure_sum=False, min_cohort=settings.min_cohort or MIN_COHORT)
