"""Training of a run that may replace the served one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from commonwatt.core.parallel import map_parallel
from commonwatt.core.series import SiteSeries
from commonwatt.model.registry import initialize_weights
from commonwatt.settings.federation import CUSTOM_AGGREGATION_PATTERN
from commonwatt.site.personalization import personalize_model
from commonwatt.site.site_model import SiteModel
from commonwatt.site.trainer import LocalTrainer
from commonwatt.training.run import Run
from commonwatt.training.simulation import train


def find_reason_to_keep_shared_weights(run: Run, sites: Sequence[SiteSeries]) -> str | None:
    """Return why training on `sites` must not change the shared weights of `run`, or None if it may."""
    if run.summary.mode == "local":
        return None
    if run.settings.has_noise or run.summary.privacy:
        return "they were trained with noise, and more training would spend more privacy budget"
    if not run.summary.history:  # Only the coordinator of a deployment has its rounds.
        return "they come from a federation of other machines"
    owner_count = len({site.info.owner_name for site in sites})
    has_all_sites = run.sites.keys() - _find_untrained_sites(run) <= {site.info.name for site in sites}
    if not has_all_sites or owner_count < max(report.sites for report in run.summary.history):
        return "the database lacks the readings of some sites that trained them"
    if re.fullmatch(CUSTOM_AGGREGATION_PATTERN, run.settings.aggregation):
        return "they come from a user's aggregation strategy"
    return None


def _find_untrained_sites(run: Run) -> set[str]:
    return {name for name, model in run.sites.items() if model.trained_from_s == model.trained_until_s}


def train_candidate(run: Run, sites: Sequence[SiteSeries], keeps_shared_weights: bool) -> Run:
    """Return a successor of `run`, with the same settings and with a model for each of `sites`."""
    if not keeps_shared_weights:
        return train(sites, start_from=run)

    def fit_private_models(series: SiteSeries) -> SiteModel:
        # A site's copy of the shared weights includes its private adapter, or is that of its cluster.
        model = run.sites.get(series.info.name)
        weights = (model and model.members.get("shared")) or run.shared or initialize_weights(run.settings)
        return personalize_model(LocalTrainer([series], run.settings), weights)

    return replace(run, sites={model.info.name: model for model in map_parallel(fit_private_models, sites)})
