"""A site's linear model: ridge regression on the reference forecasts, refitted daily on the last twenty weeks."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from commonwatt.core.array_operations import replace_nan_with_zero, take_steps
from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.cache import Arrays
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.features.table import order_features
from commonwatt.model.daily_sums import MAX_LEAD_DAYS, put_days, take_days
from commonwatt.model.references.feature_names import GROUP_END_INDICES, REFERENCE_NAMES, RIDGE_ERROR_NAMES
from commonwatt.model.references.history import HistoryFeatures
from commonwatt.model.references.reference_forecasts import ReferenceForecasts
from commonwatt.model.refitting import compute_decayed_sum, compute_lead_knots, locate_between_knots

FIT_WINDOW_DAYS = 140
HALF_LIFE_DAYS = 70
RIDGE_PENALTY = 0.14
LEVERAGE_SCALE = 8.0
_ERROR_WINDOW_DAYS = 28
_WEEK_DAYS = 7
_MAX_SAMPLES_PER_CALL = 20_000
"""A short history's knots share the computation of their references, whose overhead would otherwise dominate."""


class _Design(NamedTuple):
    matrix: Floats
    """The weighted samples [day, step, column]: the nonzero references, followed by the target."""
    columns: Ints
    """Each column's index among the references. That of the target is their number."""
    sample_counts: Ints
    """[day]"""


class FittedRidge:
    """Applies a table [row, site, knot, day] whose rows are `REFERENCE_NAMES` followed by `RIDGE_ERROR_NAMES`.

    The table starts at the grid's day `first_day`. Its last day also applies to later anchors.
    """

    def __init__(self, grid: CalendarGrid, table: Floats, first_day: int = 0) -> None:
        self._grid, self.table, self._table_start_day = grid, table, first_day
        self._knots = compute_lead_knots(grid.step_s)
        self._interpolated: tuple[Hashable, Floats] = None, table
        """The rows for the latest day and leads of a single anchor."""

    def fit_knots(self, knots: Iterable[int]) -> None:
        """Fill in the table at `knots`. A table that is given is complete."""

    def predict(self, references: Floats, anchors: Ints, leads: Ints) -> tuple[Floats, Floats]:
        """Apply the fit on the days that are complete at each anchor to `references` [reference, site, lead, anchor].

        Return each reference group's contribution to the residual as [group, site, lead, anchor], and the recent
        errors `RIDGE_ERROR_NAMES` as [error, site, lead, anchor].
        """
        lower_knots, upper_knots, upper_weight = locate_between_knots(self._knots, leads)
        day_count, flat_table = self.table.shape[-1], self.table.reshape(*self.table.shape[:2], -1)
        days = np.minimum((anchors + 1) // self._grid.steps_per_day - self._table_start_day, day_count - 1)
        self.fit_knots(np.flatnonzero(np.bincount(np.concatenate([lower_knots, upper_knots]).ravel())).tolist())

        def apply_rows(rows: Floats) -> Floats:
            contributions = [
                np.einsum("r...,r...->...", rows[start:end], references[start:end])
                for start, end in pairwise((0, *GROUP_END_INDICES))
            ]
            return np.concatenate([contributions, rows[len(references) :]])

        if len(anchors) == 1:  # For many sites, a product interpolates much quicker than two lookups.
            known_key, rows = self._interpolated
            if (key := (days.item(), leads.tobytes())) != known_key:
                identity = np.eye(self.table.shape[2], dtype=np.float32)
                weights = (1 - upper_weight) * identity[lower_knots[:, 0]] + upper_weight * identity[upper_knots[:, 0]]
                rows = replace_nan_with_zero(self.table[..., days[0]]).reshape(-1, len(identity)) @ weights.T
                self._interpolated = key, rows
            outputs = apply_rows(rows.reshape(*self.table.shape[:2], -1, 1))
        else:
            outputs = apply_rows(take_steps(flat_table, lower_knots * day_count + days))
            if upper_weight.any():
                upper_outputs = apply_rows(take_steps(flat_table, upper_knots * day_count + days))
                outputs = (1 - upper_weight) * outputs + upper_weight * upper_outputs
        return outputs[: len(GROUP_END_INDICES)], outputs[len(GROUP_END_INDICES) :]


class RollingRidge(FittedRidge):
    """The fits of one site, for the grid indices `anchors`, by default all. Each knot is fitted on first use."""

    def __init__(self, history: HistoryFeatures, anchors: range | None = None) -> None:
        grid, row_count = history.grid, len(REFERENCE_NAMES) + len(RIDGE_ERROR_NAMES)
        anchors = range(grid.length - 1) if anchors is None else anchors
        day_count = min(max(anchors.start + 1, anchors.stop), grid.length - 1) // grid.steps_per_day + 1
        shape = row_count, 1, len(compute_lead_knots(grid.step_s)), day_count
        super().__init__(grid, np.zeros(shape, np.float32))
        self._coefficients, self._errors = np.split(self.table[:, 0], [len(REFERENCE_NAMES)])
        self._errors[:] = np.nan
        self._history = history
        self._first_day = max(anchors.start // grid.steps_per_day - _ERROR_WINDOW_DAYS, 0)
        self._fitted_knots: set[int] = set()
        self._first_weekly_knot = len(self._knots)

    def limit_daily_fits(self, max_lead: int) -> None:
        """Refit only weekly, in a long history, the knots that no lead up to `max_lead` uses.

        In training they serve only the few samples with stale readings, yet they would take most of the time.
        """
        if not self._first_day and self.table.shape[-1] > FIT_WINDOW_DAYS:
            self._first_weekly_knot = int(self._knots.searchsorted(max_lead)) + 1

    def fit_knots(self, knots: Iterable[int]) -> None:
        for knot, design in self._iter_designs(sorted(set(knots) - self._fitted_knots), self._select_sample_days()):
            self._fit_knot(knot, self._first_day, design)

    def _select_sample_days(self) -> Ints:
        return np.arange(max(self._first_day - FIT_WINDOW_DAYS, 0), self.table.shape[-1])

    def fit_day(self, day: int, earlier_by_knot: Mapping[int, Arrays | None]) -> dict[int, Arrays]:
        """Fit the knots on the grid's `day`, and return their states. Given that of the previous day, one day is added.

        A state's `table` [day, row] ends with `day`.
        """
        resumed = {knot: earlier for knot, earlier in earlier_by_knot.items() if earlier is not None and day}
        designs = self._iter_designs(sorted(earlier_by_knot.keys() - resumed.keys()), self._select_sample_days())
        sums_by_knot = {knot: self._fit_knot(knot, day, design) for knot, design in designs}
        changed_days = np.array([day - 1, day - 1 - FIT_WINDOW_DAYS][: 1 + (day > FIT_WINDOW_DAYS)])
        for knot, design in self._iter_designs(list(resumed), changed_days):
            put_days(self.table[:, 0, knot].T, day, resumed[knot]["table"])
            sums_by_knot[knot] = self._add_day(knot, day, design, resumed[knot]["gram"], resumed[knot]["error_sums"])
        return {
            knot: {
                "table": take_days(self.table[:, 0, knot].T, day + 1, MAX_LEAD_DAYS),
                "gram": gram.astype(np.float32),
                "error_sums": error_sums.astype(np.float32),
            }
            for knot, (gram, error_sums) in sums_by_knot.items()
        }

    def _fit_knot(self, knot: int, state_day: int, samples: _Design) -> tuple[Floats, Floats]:
        """Fit all days. Return the Gram matrix of `state_day`, and the error sums of the days before it."""
        first_day, (design, columns, sample_counts) = self._first_day, samples
        warm_up_days = min(first_day, FIT_WINDOW_DAYS)
        period_days = _WEEK_DAYS if knot >= self._first_weekly_knot else 1
        products = _multiply_by_period(design, period_days)
        grams = compute_decayed_sum(
            products, FIT_WINDOW_DAYS // period_days, HALF_LIFE_DAYS / period_days, warm_up_days
        )
        coefficients = self._solve(knot, grams).repeat(period_days, axis=0)[: len(design) - warm_up_days]
        self._coefficients[columns[:-1], knot, first_day:] = coefficients.T
        error_sums = _sum_errors(design[warm_up_days:], coefficients, sample_counts[warm_up_days:])
        self._errors[:, knot, first_day:] = _compute_recent_errors(error_sums)
        self._fitted_knots.add(knot)
        state_row = state_day - first_day
        return _expand_gram(grams[state_row], columns), take_days(error_sums, state_row, _ERROR_WINDOW_DAYS)

    def _add_day(
        self, knot: int, day: int, samples: _Design, gram: Floats, error_sums: Floats
    ) -> tuple[Floats, Floats]:
        """Return the result of `_fit_knot` for `day`, from that for the previous day.

        `samples` are those of the previous day, and of any day that leaves the window.
        """
        (design, columns, sample_counts), decay = samples, 0.5 ** (1 / HALF_LIFE_DAYS)
        factors = np.array([1, -(decay**FIT_WINDOW_DAYS)])[: len(design)]
        gram = decay * gram + _expand_gram(np.tensordot(factors, design.swapaxes(1, 2) @ design, 1), columns)
        (self._coefficients[:, knot, day],) = self._solve(knot, gram[None])
        new_sums = _sum_errors(design[:1], self._coefficients[columns[:-1], knot, day - 1][None], sample_counts[:1])
        error_sums = np.concatenate([error_sums, new_sums])[-_ERROR_WINDOW_DAYS:]
        self._errors[:, knot, day] = _compute_recent_errors(np.pad(error_sums, ((0, 1), (0, 0))))[:, -1]
        return gram, error_sums

    def _solve(self, knot: int, grams: Floats) -> Floats:
        """Return the coefficients [day, reference] for `grams` [day, column, column]."""
        grid = self._history.grid
        penalty = RIDGE_PENALTY * min(self._knots[knot] * grid.step_s / 3600, 12) ** 0.9 * grid.steps_per_day
        normal_matrices = grams[:, :-1, :-1].astype(np.float32)
        diagonals = np.einsum("dii->di", normal_matrices)
        diagonals[:] = diagonals * 1.001 + penalty
        coefficients = grams[:, -1, :-1].astype(np.float32)
        # NumPy's batched solver has only an LU decomposition in float64, which takes over twice as long.
        for matrix, row in zip(normal_matrices, coefficients, strict=True) if coefficients.size else ():
            _, solution, error_code = lapack.sposv(matrix.T, row, lower=True, overwrite_a=True)
            row[:] = 0 if error_code else solution
        return coefficients

    def _iter_designs(self, knots: Sequence[int], days: Ints) -> Iterator[tuple[int, _Design]]:
        """Yield each of `knots` with its samples whose targets are on `days`."""
        knots_per_call = max(_MAX_SAMPLES_PER_CALL // (len(days) * self._grid.steps_per_day), 1)
        for start in range(0, len(knots), knots_per_call):
            group = knots[start : start + knots_per_call]
            yield from zip(group, self._build_designs(group, days), strict=True)

    def _build_designs(self, knots: Sequence[int], days: Ints) -> Iterator[_Design]:
        history, steps_per_day, leads = self._history, self._grid.steps_per_day, self._knots[knots]
        targets = (days[:, None] * steps_per_day + np.arange(steps_per_day)).ravel()
        anchors = np.maximum(targets - leads[:, None], 0)
        (power_kw,), (is_pv_night,) = history.sites.power_kw, history.is_pv_night
        is_usable = ~np.isnan(power_kw[targets] + power_kw[anchors]) & ~is_pv_night[targets]  # [knot, target]
        rows, columns = is_usable.nonzero()
        forecasts = ReferenceForecasts(history, anchors[is_usable], leads[None, rows])
        residuals = ((power_kw[targets[columns]] - forecasts.base_kw) / forecasts.scale_kw).ravel()
        for row, samples in enumerate(starmap(slice, pairwise(rows.searchsorted(np.arange(len(knots) + 1))))):
            is_sample = is_usable[row].reshape(-1, steps_per_day)
            yield _build_design(forecasts.references[:, 0, 0, samples], residuals[samples], is_sample)


def _build_design(references: Floats, target: Floats, is_sample: Bools) -> _Design:
    """Arrange `references` [reference, sample] and `target` [sample] where `is_sample` [day, step]."""
    reference_indices = np.flatnonzero(references.any(axis=1))
    # Samples of high leverage get less weight, so that one anomalous day cannot dominate the fit.
    leverage = np.einsum("rs,rs->s", references, references) / len(REFERENCE_NAMES) + target**2 / 4
    sample_weights = 1 / np.sqrt(1 + leverage / LEVERAGE_SCALE)
    # The last sample is zero, and stands in for the unusable ones.
    samples = np.zeros((len(reference_indices) + 1, len(target) + 1), np.float32)
    np.multiply(references[reference_indices], sample_weights, out=samples[:-1, :-1])
    samples[-1, :-1] = target * sample_weights
    columns = take_steps(samples, np.where(is_sample.ravel(), np.cumsum(is_sample) - 1, -1))
    matrix = columns.T.reshape(*is_sample.shape, len(columns))
    return _Design(matrix, np.append(reference_indices, len(REFERENCE_NAMES)), is_sample.sum(1))


def _multiply_by_period(design: Floats, period_days: int) -> Floats:
    """Return the Gram matrix of each period of `design` [day, step, column]. That of an incomplete one is zero."""
    column_count, whole_count = design.shape[-1], len(design) // period_days
    periods = design[: whole_count * period_days].reshape(whole_count, -1, column_count)
    products = np.empty((-(-len(design) // period_days), column_count, column_count), np.float32)
    np.matmul(periods.swapaxes(1, 2), periods, out=products[:whole_count])
    products[whole_count:] = 0
    return products


def _expand_gram(gram: Floats, columns: Ints) -> Floats:
    expanded = np.zeros((len(REFERENCE_NAMES) + 1,) * 2)
    expanded[np.ix_(columns, columns)] = gram
    return expanded


def _sum_errors(design: Floats, coefficients: Floats, sample_counts: Ints) -> Floats:
    """Return [day, (squared errors, squared targets, sample count)] for `coefficients` [day, reference]."""
    target, prediction = design[..., -1], (design[..., :-1] @ coefficients[..., None])[..., 0]
    return np.stack([((target - prediction) ** 2).sum(1), (target**2).sum(1), sample_counts], axis=1)


def _compute_recent_errors(daily_sums: Floats) -> Floats:
    """Return `RIDGE_ERROR_NAMES` as [error, day], from the earlier days of the result of `_sum_errors`."""
    # Adding 1 to every sum is a prior of one sample with unit error.
    ridge_sum, base_sum, count = (compute_decayed_sum(daily_sums, _ERROR_WINDOW_DAYS, half_life_days=7) + 1).T
    short_term_sum, _, short_term_count = (compute_decayed_sum(daily_sums, 7, half_life_days=1) + 1).T
    mean_squares = {
        "ridge_rmse": ridge_sum / count,
        "base_rmse": base_sum / count,
        "short_term_ridge_rmse": short_term_sum / short_term_count,
    }
    return np.sqrt(order_features(RIDGE_ERROR_NAMES, mean_squares))
