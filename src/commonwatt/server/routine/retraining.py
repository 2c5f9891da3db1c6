"""One retraining: train a candidate on the database without its latest days, and adopt it if it is no worse on them.

`python -m` runs this module as the service's worker process. It reads a `RetrainingJob` as a line of JSON, prints a
`Retraining` as JSON, and exits as soon as its standard input closes, so that it never outlives the service.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import AwareDatetime, BaseModel

from commonwatt.core.local_time import DAY_S, to_utc_datetime
from commonwatt.core.metrics import compute_rmse
from commonwatt.core.parallel import map_parallel
from commonwatt.core.series import SiteSeries
from commonwatt.errors import CommonwattError, ReadingsError
from commonwatt.evaluation.backtest_result import sample_origins
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.readings import truncate_series
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.routine.candidate import find_reason_to_keep_shared_weights, train_candidate
from commonwatt.server.routine.retraining_log import Retraining, record_pending_adoption
from commonwatt.server.run_loader import LoadedRun, RunLoader
from commonwatt.server.stream_conversion import build_series_from_streams
from commonwatt.training.output_reservation import lock_run_directory
from commonwatt.training.run import Run

MIN_HOLDOUT_S, MAX_HOLDOUT_S = DAY_S, 7 * DAY_S
MIN_TRAINING_DAYS = 2
"""A site with fewer days of readings keeps its model."""
MAX_COMPARED_SITES = 500
_MAX_ORIGIN_LEAD_PAIRS = 4096
_HOUR_S = 3600
_MIN_RMSE_KW = 1e-6
_WORKER_NICENESS = 5


class RetrainingJob(BaseModel):
    run_directory: Path
    database: Path
    input_options: dict[str, Any]
    started_at: AwareDatetime


def retrain(job: RetrainingJob) -> Retraining:
    """Run `job`. The run is replaced atomically, and the earlier one is retained for `rollback`."""
    try:
        return _retrain(job)
    except (CommonwattError, OSError) as error:
        return Retraining(started_at=job.started_at, outcome="failed", detail=str(error))


def _retrain(job: RetrainingJob) -> Retraining:
    report = partial(Retraining, started_at=job.started_at)
    run_loader = RunLoader(job.run_directory, member="none", **job.input_options)
    with closing(ReadingsStore(job.database, is_read_only=True)) as store:
        run_loader.attach_store(store)
        loaded_run = run_loader.get_latest()
        sites = _read_sites(loaded_run, store)
    run = loaded_run.stored_run
    trained_until_s = get_trained_until_s(run)
    end_s = min(max((site.raw_end_s for site in sites), default=0), int(job.started_at.timestamp()))
    # Half of the new readings go to the comparison, so that the candidate always has readings that `run` lacks.
    half_span_s = (end_s - trained_until_s) // (2 * _HOUR_S) * _HOUR_S
    cutoff_s = end_s - min(max(half_span_s, MIN_HOLDOUT_S), MAX_HOLDOUT_S)
    training_sites = [
        series
        for series in (truncate_series(site, cutoff_s) for site in sites)
        if series.is_trainable.sum() * series.step_s >= MIN_TRAINING_DAYS * DAY_S
    ]
    if cutoff_s <= trained_until_s or not training_sites:
        return report(outcome="skipped", detail="The database has too few readings after the run's training period.")

    keep_reason = find_reason_to_keep_shared_weights(run, training_sites)
    candidate = train_candidate(run, training_sites, keeps_shared_weights=keep_reason is not None)
    # A site without readings in the holdout period cannot be judged, so it keeps its model.
    judged_sites = [
        site
        for site in sites
        if site.info.name in candidate.sites and site.start_s + site.end_index * site.step_s > cutoff_s + site.step_s
    ]
    models = run.sites | {site.info.name: candidate.sites[site.info.name] for site in judged_sites}
    candidate = replace(candidate, sites=dict(sorted(models.items())))
    rmse_ratios = compare_runs(loaded_run.run, candidate, judged_sites, cutoff_s)
    if not rmse_ratios:
        return report(outcome="skipped", detail="No site has usable readings on the latest days to compare runs on.")

    rmse_ratio = float(np.exp(np.mean(np.log(rmse_ratios))))
    detail = (
        f"The new run's RMSE is {rmse_ratio:.3f} times the current one's on the latest "
        f"{(end_s - cutoff_s) / DAY_S:.1f} days of {len(rmse_ratios):,} site{'s' * (len(rmse_ratios) > 1)}."
    )
    report = partial(
        report,
        detail=f"{detail} The shared weights are kept, because {keep_reason}." if keep_reason else detail,
        shared_weights=None if run.shared is None else "kept" if keep_reason else "retrained",
        rmse_ratio=rmse_ratio if np.isfinite(rmse_ratio) else None,
        compared_sites=len(rmse_ratios),
        compared_from=to_utc_datetime(cutoff_s),
        compared_until=to_utc_datetime(end_s),
    )
    if not rmse_ratio <= 1:
        return report(outcome="rejected")
    with lock_run_directory(job.run_directory, "the next retraining will try again"):
        if run_loader.get_latest().file_signatures[0] != loaded_run.file_signatures[0] or run_loader.reload_error:
            return report(outcome="skipped", detail="The run was replaced during the retraining, and that run stays.")
        adoption = report(outcome="adopted")
        with closing(ReadingsStore(job.database)) as store:
            record_pending_adoption(store, adoption, get_trained_until_s(candidate))
        candidate.save(job.run_directory)
    return adoption


def get_trained_until_s(run: Run) -> int:
    return max(model.trained_until_s for model in run.sites.values())


def _read_sites(loaded_run: LoadedRun, store: ReadingsStore) -> list[SiteSeries]:
    """Return the sites with readings. Each keeps the conventions of its files."""
    sites = []
    for name, model in loaded_run.run.sites.items():
        try:
            series = build_series_from_streams(name, store, loaded_run.builder, model.step_s)
        except ReadingsError:  # The site's own forecast reports the error.
            continue
        if series.end_index:
            sites.append(replace(series, conventions=model.conventions or {}))
    return sites


def compare_runs(current: Run, candidate: Run, sites: Sequence[SiteSeries], start_s: int) -> list[float]:
    """Return, for a sample of `sites`, the RMSE of `candidate` over that of `current`, from origins after `start_s`."""

    def compute_rmse_ratio(series: SiteSeries) -> float | None:
        forecasters = [
            SiteForecaster(run.sites[series.info.name], series, run.settings) for run in (current, candidate)
        ]
        horizon = forecasters[0].horizon
        candidates = np.arange(-((series.start_s - start_s) // series.step_s), series.end_index)
        origins = sample_origins(candidates[forecasters[0].can_forecast(candidates)], horizon, _MAX_ORIGIN_LEAD_PAIRS)
        actual_kw = get_actual_kw(series, origins, horizon)  # [origin, lead]
        is_observed = ~np.isnan(actual_kw)
        if not is_observed.any():
            return None
        current_kw, candidate_kw = (forecaster.predict(origins)[is_observed][:, 0] for forecaster in forecasters)
        if not np.isfinite(candidate_kw).all():
            return np.inf
        current_rmse_kw, candidate_rmse_kw = (
            max(compute_rmse(forecast_kw, actual_kw[is_observed]), _MIN_RMSE_KW)
            for forecast_kw in (current_kw, candidate_kw)
        )
        return candidate_rmse_kw / current_rmse_kw

    indices = np.random.default_rng(0).permutation(len(sites))[:MAX_COMPARED_SITES]
    ratios = map_parallel(compute_rmse_ratio, [sites[index] for index in indices])
    return [ratio for ratio in ratios if ratio is not None]


def _run_worker() -> None:
    job = RetrainingJob.model_validate_json(sys.stdin.buffer.readline())

    def exit_with_service() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_service, daemon=True).start()
    if os.name == "posix":
        os.nice(_WORKER_NICENESS)
    sys.stdout.buffer.write(b"\n" + retrain(job).model_dump_json().encode())


if __name__ == "__main__":
    _run_worker()
