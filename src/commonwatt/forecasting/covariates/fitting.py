"""The search for the terms through which a site's covariates act, repeated for each UTC day on the earlier days."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from commonwatt.core.arrays import Bools, Floats
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import Covariate, SiteSeries
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.forecasting.covariates.selection import select_regressors
from commonwatt.forecasting.covariates.terms import (
    BUMP_SPACING_HOURS,
    CovariateDistribution,
    Term,
    TermEvaluator,
    compute_distribution,
)
from commonwatt.forecasting.covariates.whitening import WhiteningFilter

_ENTRY_THRESHOLD = 24.0
"""The squared t statistic at which a covariate is first used."""
_SEARCH_THRESHOLD = 28.0
"""The squared t statistic from which a covariate's shape is searched."""
_REFINEMENT_THRESHOLD = 12.0
"""The squared t statistic of a further term of a covariate that is in use."""
_MIN_FIT_STEP_S = 900
_WINDOWS_HOURS = ((0, 2), (0, 6), (0, 24), (1, 3), (2, 5), (4, 9), (8, 16))
_FUTURE_WINDOWS_HOURS = ((-1, 1), (-3, 3), (-3, 0), (-12, 12))
_MAX_LAGS_PER_WINDOW = 12
_KNOTS_PER_RANGE = 64

_Candidates = dict[Term, Bools]
"""The days on which each term may be selected."""


@dataclass(frozen=True)
class CovariateFit:
    """The regression of each UTC day, from the day before the series' first. A row uses only earlier readings."""

    terms: tuple[Term, ...]
    coefficients: Floats
    """[day, term]"""
    distributions: dict[str, CovariateDistribution]


def build_grid(series: SiteSeries, end_index: int) -> CalendarGrid:
    """Return a grid whose first UTC day is that of a `CovariateFit`, and that ends a day or more after `end_index`."""
    return CalendarGrid(series, end_index, DAY_S // series.step_s)


def fit_covariates(series: SiteSeries) -> CovariateFit:
    """Screen each covariate with a few terms; on the days that it passes, search its shape and then its delays."""
    series = _subsample(series)
    search = _TermSearch(series)
    every_day = np.ones(search.day_count, bool)
    screening_terms = {name: list(_iter_screening_terms(series, name)) for name in sorted(series.covariates)}
    for terms in screening_terms.values():
        search.extend(dict.fromkeys(terms, every_day), _ENTRY_THRESHOLD)
    for name, terms in screening_terms.items():
        if not (is_used := search.sum_statistics(name) > _SEARCH_THRESHOLD).any():
            continue
        candidates = dict.fromkeys([*terms, *_iter_time_of_day_terms(series, name)], every_day)
        candidates |= _list_nonlinear_terms(series, name, search.quantiles[name])
        search.extend({term: days & is_used for term, days in candidates.items()}, _REFINEMENT_THRESHOLD)
        candidates = {}
        for term, days in search.find_leading_terms(name).items():
            for lags_s in _iter_lags_s(series, name, 4) if term != Term(name, term.lags_s) else ():
                delayed_term = term._replace(lags_s=lags_s)
                candidates[delayed_term] = days | candidates.get(delayed_term, False)
        search.extend(candidates, _REFINEMENT_THRESHOLD)
    distributions = {term.covariate: search.distributions[term.covariate] for term in search.terms}
    # Shrinkage makes a covariate that passed by chance nearly harmless.
    factors = {
        name: 1 - (_ENTRY_THRESHOLD / search.sum_statistics(name).clip(_ENTRY_THRESHOLD)) ** 4 for name in distributions
    }
    coefficients = (
        search.coefficients * np.reshape([factors[term.covariate] for term in search.terms], (-1, search.day_count)).T
    )
    return CovariateFit(tuple(search.terms), coefficients.astype(np.float32), distributions)


class _TermSearch:
    """Holds the terms that any day has selected. Each extension selects again among these and the new candidates."""

    def __init__(self, series: SiteSeries) -> None:
        grid = build_grid(series, len(series.power_kw))
        self.day_count = grid.length // grid.steps_per_day
        self.quantiles: dict[str, Floats] = {}
        self.distributions: dict[str, CovariateDistribution] = {}
        for name, covariate in series.covariates.items():
            self.quantiles[name], self.distributions[name] = compute_distribution(covariate, grid)
        self._evaluator = TermEvaluator(series, grid, self.distributions)
        self._filter = WhiteningFilter(grid, grid.pad(series.power_kw))
        self.terms: list[Term] = []
        self._regressors: Floats = np.empty((self.day_count, grid.steps_per_day, 0), np.float32)
        self.coefficients: Floats = np.empty((self.day_count, 0))
        self._statistics: Floats = self.coefficients
        self._thresholds: Floats = self.coefficients

    def extend(self, candidates: Mapping[Term, Bools], threshold: float) -> None:
        new_terms = [term for term, days in candidates.items() if days.any() and term not in self.terms]
        terms, regressors = self.terms + new_terms, self._regressors
        if new_terms:
            regressors = np.dstack([regressors, self._filter.apply(self._evaluator.evaluate_history(new_terms))])
        thresholds = np.pad(self._thresholds, ((0, 0), (0, len(new_terms))), constant_values=np.inf)
        for column, term in enumerate(terms):
            if term in candidates:
                thresholds[candidates[term], column] = threshold
        # Terms that are equal on the earlier days must not be ranked by rounding errors or by their position.
        priorities = np.array([1 + 1e-2 * zlib.crc32(repr(term).encode()) / 2**32 for term in terms])
        coefficients, statistics = select_regressors(regressors, self._filter.readings, thresholds, priorities)
        # A day without candidates keeps its fit, which would otherwise depend on whether later days have any.
        is_unchanged = ~np.any([np.zeros(self.day_count, bool), *candidates.values()], axis=0)
        coefficients[is_unchanged, : len(self.terms)] = self.coefficients[is_unchanged]
        statistics[is_unchanged, : len(self.terms)] = self._statistics[is_unchanged]
        columns = np.flatnonzero(statistics.any(0))
        self.terms, self._regressors = [terms[column] for column in columns], regressors[..., columns]
        self.coefficients, self._statistics = coefficients[:, columns], statistics[:, columns]
        self._thresholds = np.where(statistics > 0, thresholds, np.inf)[:, columns]

    def _get_statistics(self, name: str) -> Floats:
        return self._statistics * [term.covariate == name for term in self.terms]

    def sum_statistics(self, name: str) -> Floats:
        """Return each day's total evidence for covariate `name`."""
        return self._get_statistics(name).sum(1)

    def find_leading_terms(self, name: str) -> _Candidates:
        """Return the days on which each term is the most significant one of covariate `name`."""
        statistics = self._get_statistics(name)
        is_leading = (statistics > 0) & (statistics == statistics.max(1, keepdims=True, initial=0))
        return {term: days for term, days in zip(self.terms, is_leading.T, strict=True) if days.any()}


def _iter_lags_s(series: SiteSeries, name: str, max_single_lag_hours: int) -> Iterator[tuple[int, ...]]:
    """Yield each single lag up to `max_single_lag_hours`, and the lags of moving averages."""
    step_s, is_future = series.step_s, series.covariates[name].is_future
    yield from ((lag_s,) for lag_s in range(-step_s * is_future, max_single_lag_hours * 3600 + 1, step_s))
    for first_hours, last_hours in _WINDOWS_HOURS + _FUTURE_WINDOWS_HOURS * is_future:
        lags = range(first_hours * 3600 // step_s, last_hours * 3600 // step_s + 1)
        if len(lags) > 1:
            yield tuple(lag * step_s for lag in lags[:: max(len(lags) // _MAX_LAGS_PER_WINDOW, 1)])


def _iter_screening_terms(series: SiteSeries, name: str) -> Iterator[Term]:
    # A past covariate is useful only through its delay, so all of a day's lags are candidates.
    max_lag_hours = 4 if series.covariates[name].is_future else 24
    yield from (Term(name, lags_s) for lags_s in _iter_lags_s(series, name, max_lag_hours))
    yield Term(name, (DAY_S,))
    yield Term(name, transform="distance")
    if series.info.kind == "load":
        yield Term(name, gain="profile")
        yield Term(name, is_working_days_only=True)
        for hour in range(0, 24, BUMP_SPACING_HOURS):
            yield Term(name, gain="around_hour", hour=hour, is_working_days_only=True)


def _iter_time_of_day_terms(series: SiteSeries, name: str) -> Iterator[Term]:
    for is_working_days_only in (False, True) if series.info.kind == "load" else (False,):
        term = Term(name, is_working_days_only=is_working_days_only)
        yield from (term._replace(gain="around_hour", hour=hour) for hour in range(0, 24, BUMP_SPACING_HOURS))
        yield from (term._replace(gain="from_hour", hour=hour) for hour in range(1, 24))
    if series.info.kind == "load":
        yield Term(name, gain="profile", is_working_days_only=True)


def _list_nonlinear_terms(series: SiteSeries, name: str, quantiles: Floats) -> _Candidates:
    """Return steps and hinges at each day's `quantiles`, rounded to powers of two so that days share their knots."""
    ranges = (quantiles[:, -5] - quantiles[:, 4]).astype(float)
    days = np.flatnonzero(ranges > 0)
    spacings = 2 ** np.round(np.log2(ranges[days, None] / _KNOTS_PER_RANGE))
    candidates = {}
    for term, spacing in ((Term(name, transform="step"), spacings), (Term(name, transform="hinge"), 8 * spacings)):
        # The neighbors keep a knot among the candidates while the quantiles drift. Adding them turns -0.0 into 0.0.
        knots = np.hstack([(np.round(quantiles[days] / spacing) + shift) * spacing for shift in (-1, 0, 1)])
        for knot in np.unique(knots).tolist():
            is_candidate = np.zeros(len(quantiles), bool)
            is_candidate[days] = (knots == knot).any(1)
            candidates[term._replace(knot=knot)] = is_candidate
            if series.info.kind == "load":
                candidates[term._replace(knot=knot, gain="profile")] = is_candidate
    return candidates


def _subsample(series: SiteSeries) -> SiteSeries:
    """Return every n-th interval of a `series` with a fine step, whose other readings add little to the fit."""
    steps_per_day = DAY_S // series.step_s
    stride = next(n for n in range(-(-_MIN_FIT_STEP_S // series.step_s), steps_per_day + 1) if steps_per_day % n == 0)
    if stride == 1:
        return series
    # The padding keeps the first UTC day.
    padding = series.start_s // series.step_s % stride

    def take(values: np.ndarray, fill_value: float) -> np.ndarray:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(padding, 0)], constant_values=fill_value)[..., ::stride]

    covariates = {
        name: Covariate(
            take(values.values, np.nan),
            None if values.available_s is None else take(values.available_s, 0),
            values.is_future,
        )
        for name, values in series.covariates.items()
    }
    start_s, step_s = series.start_s - padding * series.step_s, stride * series.step_s
    return replace(
        series, start_s=start_s, step_s=step_s, power_kw=take(series.power_kw, np.nan), covariates=covariates
    )
