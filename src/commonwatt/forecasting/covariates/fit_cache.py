"""Covariate fits in the cache of daily fits, so that a site is refitted once a day and not for each reading."""

import json
from dataclasses import fields, replace

import numpy as np

from commonwatt.core.cache import Arrays
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.covariates.fitting import CovariateFit, fit_covariates
from commonwatt.forecasting.covariates.terms import CovariateDistribution, Term
from commonwatt.model.daily_fits import DailyFits, get_day, get_midnight_index


def get_covariate_fit(series: SiteSeries) -> CovariateFit:
    """Return the fit to the data of `series` before its last UTC midnight, which is all that its forecasts use."""
    day = int(get_day(series, np.array(series.end_index)))
    midnight = max(get_midnight_index(series, day), 0)
    end = midnight + DAY_S // series.step_s // 2  # Some terms have later values of a future covariate.
    covariates = {name: covariate.select(slice(end)) for name, covariate in series.covariates.items()}

    def identify_data(_: int) -> tuple:
        parts: list[object] = [series.info, series.start_s, series.step_s, series.power_kw[:midnight]]
        indices, as_of_s = np.arange(midnight, end), series.get_times_s(np.array(midnight))
        for name, covariate in covariates.items():
            parts += name, covariate.is_future, covariate.get_latest_available(indices, as_of_s)
            parts += (table[:, :midnight] for table in (covariate.values, covariate.available_s) if table is not None)
        return tuple(parts)

    def fit_day() -> Arrays:
        return _pack_fit(fit_covariates(replace(series, power_kw=series.power_kw[:midnight], covariates=covariates)))

    return _unpack_fit(DailyFits(identify_data).get("covariates", day, fit_day, may_postpone=False))


def _pack_fit(fit: CovariateFit) -> Arrays:
    terms_json = json.dumps(fit.terms, default=int)
    return {"terms": np.frombuffer(terms_json.encode(), np.uint8), "coefficients": fit.coefficients} | {
        f"{field_name} {name}": values
        for name, distribution in fit.distributions.items()
        for field_name, values in vars(distribution).items()
    }


def _unpack_fit(arrays: Arrays) -> CovariateFit:
    terms = [Term(name, tuple(lags_s), *rest) for name, lags_s, *rest in json.loads(arrays["terms"].tobytes())]
    distributions = {
        term.covariate: CovariateDistribution(
            *(arrays[f"{field.name} {term.covariate}"] for field in fields(CovariateDistribution))
        )
        for term in terms
    }
    return CovariateFit(tuple(terms), arrays["coefficients"], distributions)
