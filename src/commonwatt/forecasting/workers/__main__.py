"""A worker process. It writes one byte for each job that it has done, and exits at the end of its input."""

import sys

import numpy as np

from commonwatt.core.garbage_collection import relax_garbage_collection
from commonwatt.core.parallel import limit_blas_threads
from commonwatt.forecasting.batching import prefetch_forecasts
from commonwatt.forecasting.exceedance import compute_exceedance_probabilities
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster
from commonwatt.forecasting.neighbors.regional_mean import RegionalMean
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.forecasting.workers.job import RefitJob, read_job
from commonwatt.settings import Settings
from commonwatt.settings.forecast import ForecastSettings


def run_job(job: RefitJob, means: dict[str, RegionalMean]) -> None:
    """Forecast the sites of `job`, which caches their fits."""
    run_settings, sites = Settings.model_validate_json(job.settings_json), []
    for task in job.tasks:
        site = SiteForecaster(task.model, task.series, run_settings)
        site = NeighborForecaster(site, [means[mean_id] for mean_id in task.mean_ids]) if task.mean_ids else site
        site.horizon, site.is_live = task.horizon, task.is_live
        sites.append(site)
    settings, origins = ForecastSettings.from_values(latency=job.latency), [task.origin for task in job.tasks]
    prefetch_forecasts(sites, origins, settings, may_refit=True)
    for site, origin in zip(sites, origins, strict=True):
        arguments = np.array([origin]), settings.count_latency_steps(site.series.step_s)
        if site.can_forecast(*arguments)[0]:
            compute_exceedance_probabilities(site, *arguments)
        site.clear_caches()


def main() -> None:
    means: dict[str, RegionalMean] = {}
    with limit_blas_threads(), relax_garbage_collection():
        while job := read_job(sys.stdin.buffer):
            means = {mean_id: means.get(mean_id) or RegionalMean(*parts) for mean_id, parts in job.means.items()}
            run_job(job, means)
            sys.stdout.buffer.write(b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
