"""The effect of a site's covariates on its readings so far, and on a forecast's targets.

The model forecasts the readings less `history_kw`. That was computed with each day's own coefficients, so that its
values never change. A forecast then adds

    extrapolation(history_kw) + coefficients * (terms at the target - extrapolation(terms)),

where the extrapolation is a linear stand-in for the model. With constant coefficients the two extrapolations cancel.
After a change they make up for the part of the effect that is still in the model's input.
"""

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import MAX_COVARIATE_LEAD_DAYS, SiteSeries
from commonwatt.forecasting.covariates.daily_profile import DailyProfile, compute_model_persistence, sum_earlier_days
from commonwatt.forecasting.covariates.fitting import CovariateFit, build_grid
from commonwatt.forecasting.covariates.terms import TermEvaluator
from commonwatt.model.refitting import compute_lead_knots, locate_between_knots

_CENTER_HALF_LIFE_DAYS = 90
_CORRELATION_HALF_LIFE_DAYS = 60
_VARIANCE_HALF_LIFE_DAYS = 30
_MAX_VALUES_PER_CHUNK = 2**21


class CovariateEffects:
    """Applies `fit` to `series`. The methods take indices of the series, and `leads` [anchor, lead]."""

    def __init__(self, series: SiteSeries, fit: CovariateFit) -> None:
        self._series, self._fit = series, fit
        self._grid = grid = build_grid(series, series.end_index + MAX_COVARIATE_LEAD_DAYS * DAY_S // series.step_s)
        day_count = grid.length // grid.steps_per_day
        self._evaluator = TermEvaluator(series, grid, fit.distributions)
        values = self._evaluator.evaluate_history(fit.terms)
        # Centering leaves the usual daily shape in the model's input, whichever terms are selected.
        centers = DailyProfile(grid, values, _CENTER_HALF_LIFE_DAYS).lookup_history()
        values = np.where(np.isnan(values), DailyProfile(grid, values).lookup_history(), values)
        coefficients = fit.coefficients[np.minimum(np.arange(day_count), len(fit.coefficients) - 1)]
        deviations = np.nan_to_num(values - centers).reshape(day_count, grid.steps_per_day, -1)
        effect_kw = (deviations * coefficients[:, None]).sum(2, dtype=float).astype(np.float32).ravel()
        self.history_kw: Floats = np.zeros(len(series.power_kw), np.float32)
        """The effect on each reading, as estimated at that time."""
        self.history_kw[: series.end_index] = effect_kw[grid.offset :][: series.end_index]

        values = np.column_stack([values, effect_kw])
        self._profile = DailyProfile(grid, values)
        self._anomalies = np.nan_to_num(values - self._profile.lookup_history())
        self._knots = compute_lead_knots(series.step_s)
        self._autocorrelations = self._compute_autocorrelations(self._anomalies[:, :-1])
        self._squares, self._revision_shares = self._fit_variances(coefficients)

    def _compute_autocorrelations(self, anomalies: Floats) -> Floats:
        """Return the autocorrelations [day, lead knot, term] over the earlier days."""
        shape = (-1, self._grid.steps_per_day, anomalies.shape[1])
        products = [
            (anomalies * np.pad(anomalies, ((lag, 0), (0, 0)))[: len(anomalies)]).reshape(shape).sum(1)
            for lag in (0, *self._knots)
        ]
        sums = sum_earlier_days(np.stack(products, 1), _CORRELATION_HALF_LIFE_DAYS)
        return (sums[:, 1:] / (sums[:, :1] + 1e-30)).clip(0, 1).astype(np.float32)

    def _fit_variances(self, daily_coefficients: Floats) -> tuple[DailyProfile, Floats]:
        """Return the profile of the terms' squared anomalies, and `_compute_revision_shares`."""
        anomalies = self._anomalies[:, :-1]
        coefficients = np.repeat(daily_coefficients, self._grid.steps_per_day, axis=0)
        # Correlated terms partly cancel, so the last two series give the ratio of the sum's variance to theirs.
        totals = [(anomalies * coefficients).sum(1) ** 2, ((anomalies * coefficients) ** 2).sum(1)]
        squares = np.column_stack([anomalies**2, *totals])
        return DailyProfile(self._grid, squares, _VARIANCE_HALF_LIFE_DAYS), self._compute_revision_shares()

    def _compute_revision_shares(self) -> Floats:
        """Return the mean squared change [day, lead knot, term] of a known term by later issues, over its variance."""
        grid, terms, indices = self._grid, self._fit.terms, np.arange(self._grid.length)
        shares = np.zeros((grid.length // grid.steps_per_day, len(self._knots), len(terms)), np.float32)
        columns = [
            column for column, term in enumerate(terms) if len(self._series.covariates[term.covariate].values) > 1
        ]
        revised_terms = [terms[column] for column in columns]
        if not revised_terms:
            return shares
        final_values = self._evaluator.evaluate_history(revised_terms)
        for knot, lead in enumerate(self._knots):
            as_of_s = grid.time_s - (lead - 1) * grid.step_s
            changes = self._evaluator.evaluate(revised_terms, indices, indices - 1, as_of_s) - final_values
            squares = np.stack([np.nan_to_num(changes), self._anomalies[:, columns] * ~np.isnan(changes)], 1) ** 2
            daily_squares = squares.reshape(len(shares), grid.steps_per_day, 2, -1).sum(1)
            sums = sum_earlier_days(daily_squares, _VARIANCE_HALF_LIFE_DAYS)
            shares[:, knot, columns] = np.minimum(sums[:, 0] / (sums[:, 1] + 1e-30), 2)
        return shares

    def predict(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> tuple[Floats, Floats]:
        """Return the kW [anchor, lead] to add to a forecast, as known at `issue_indices`, and its variance."""
        results = np.zeros((2, *leads.shape), np.float32)
        max_lead = MAX_COVARIATE_LEAD_DAYS * self._grid.steps_per_day
        chunk_size = max(_MAX_VALUES_PER_CHUNK // (leads.shape[1] * (len(self._fit.terms) + 1)), 1)
        for start in range(0, len(anchors), chunk_size):
            rows = slice(start, start + chunk_size)
            results[:, rows] = self._predict_chunk(
                anchors[rows, None] + self._grid.offset, np.minimum(leads[rows], max_lead), issue_indices[rows, None]
            )
        return results[0] * (leads <= max_lead), results[1]

    def _predict_chunk(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> tuple[Floats, Floats]:
        """`anchors` [anchor, 1] are indices of the grid."""
        grid, targets, as_of_s = self._grid, anchors + leads, self._series.get_times_s(issue_indices)
        days = (anchors + 1) // grid.steps_per_day
        profiles, squares = (
            self._profile.lookup(targets, anchors),
            np.nan_to_num(self._squares.lookup(targets, anchors)),
        )
        persistence = compute_model_persistence(leads * grid.step_s)
        effects_kw = np.nan_to_num(profiles[..., -1]) + persistence * self._anomalies[anchors, -1].astype(float)
        variances = np.zeros(targets.shape)
        if not len(columns := np.flatnonzero(self._fit.coefficients[days].any((0, 1)))):
            return effects_kw, variances
        values = self._evaluator.evaluate([self._fit.terms[column] for column in columns], targets, anchors, as_of_s)
        for column, term_values in zip(columns.tolist(), np.moveaxis(values, -1, 0), strict=True):
            anomalies = term_values - profiles[..., column]
            shares: Floats = np.zeros(targets.shape)
            if self._revision_shares[..., column].any():
                lead_steps = np.maximum(targets - grid.offset - issue_indices + 1, 1)
                shares = self._interpolate(self._revision_shares[..., column], days, lead_steps)
            if (is_unknown := np.isnan(anomalies)).any():
                latest_anomalies, correlations = self._extrapolate(column, anchors, targets, issue_indices)
                anomalies = np.where(is_unknown, latest_anomalies * correlations, anomalies)
                shares = np.where(is_unknown, 1 - correlations**2, shares)
            coefficients = self._fit.coefficients[days, column]
            effects_kw += coefficients * (anomalies - persistence * self._anomalies[anchors, column])
            variances += coefficients**2 * squares[..., column] * shares
        ratios = np.divide(squares[..., -2], squares[..., -1], out=np.ones_like(variances), where=squares[..., -1] > 0)
        return effects_kw, variances * ratios

    def _extrapolate(self, column: int, anchors: Ints, targets: Ints, issue_indices: Ints) -> tuple[Floats, Floats]:
        """Return a term's latest anomaly that past values determine, and its correlation with those at `targets`."""
        grid, term, as_of_s = self._grid, self._fit.terms[column], self._series.get_times_s(issue_indices)
        latest = issue_indices + grid.offset - 1 + max(term.lags_s[0], 0) // grid.step_s
        latest = np.minimum(latest, anchors + MAX_COVARIATE_LEAD_DAYS * grid.steps_per_day)
        values = self._evaluator.evaluate([term], latest, np.minimum(anchors, latest - 1), as_of_s)[..., 0]
        anomalies = values - self._profile.lookup(latest, anchors)[..., column]
        distances = np.maximum(np.abs(targets - latest), 1)
        correlations = self._interpolate(
            self._autocorrelations[..., column], (anchors + 1) // grid.steps_per_day, distances
        )
        correlations **= np.maximum(distances / self._knots[-1], 1)
        return np.nan_to_num(anomalies), correlations * ~np.isnan(anomalies)

    def _interpolate(self, table: Floats, days: Ints, leads: Ints) -> Floats:
        """Interpolate `table` [day, lead knot]."""
        lower, upper, fraction = locate_between_knots(self._knots, leads)
        return table[days, lower] + fraction * (table[days, upper] - table[days, lower])
