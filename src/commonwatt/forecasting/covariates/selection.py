"""Forward selection and least squares for every UTC day at once, each day from the days before it."""

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.forecasting.covariates.daily_profile import sum_earlier_days

_HALF_LIFE_DAYS = 180
_CLUSTER_DAYS = (1, 7)
_EXTRA_DEGREES_OF_FREEDOM = 14
_MAX_TERM_COUNT = 32
_MIN_SAMPLE_COUNT = 72
_MIN_INDEPENDENT_FRACTION = 2e-3
"""A regressor is skipped once the selected ones explain all but this fraction of its variance."""


def select_regressors(
    regressors: Floats, readings: Floats, thresholds: Floats, priorities: Floats
) -> tuple[Floats, Floats]:
    """Return the coefficients, and the squared t statistics on entry, as [day, regressor]; 0 if not selected.

    `regressors` [day, step, regressor] and `readings` [day, step] are whitened. A regressor can enter on a day if its
    squared t statistic exceeds `thresholds` [day, regressor]. `priorities` [regressor] are near 1, and break ties.
    """
    days, transposed = np.arange(len(readings)), regressors.swapaxes(1, 2)
    daily_products = (transposed @ readings[..., None])[..., 0].astype(float)
    daily_squares = np.einsum("dsr,dsr->dr", regressors, regressors).astype(float)
    products, squares = _sum_days(daily_products), _sum_days(daily_squares)
    residual_squares, counts = _sum_days((readings**2).sum(1)), _sum_days((readings != 0).sum(1))
    min_squares, min_residual_squares = _MIN_INDEPENDENT_FRACTION * squares + 1e-30, 1e-3 * residual_squares + 1e-30
    inflation = _compute_variance_inflation(daily_products, daily_squares, residual_squares, counts)
    freedom = _EXTRA_DEGREES_OF_FREEDOM + squares**2 / (sum_earlier_days(daily_squares**2, _HALF_LIFE_DAYS / 2) + 1e-30)
    thresholds = np.where(counts[:, None] >= _MIN_SAMPLE_COUNT, thresholds, np.inf)

    statistics, coefficients = np.zeros((2, *products.shape))
    gram_columns: dict[int, Floats] = {}
    steps: list[tuple[np.ndarray, Floats, Floats]] = []
    """Each step's regressor [day], its row [day, regressor] of the Cholesky factor, and its projection [day]."""
    for _ in range(_MAX_TERM_COUNT):
        gains = np.where(squares > min_squares, products**2 / np.maximum(squares, min_squares), 0)
        variances = (
            np.maximum(residual_squares[:, None] - gains, min_residual_squares[:, None]) / counts.clip(1)[:, None]
        )
        # This maps a t statistic with few days behind it to a normal one with about the same tail probability.
        scores = freedom * np.log1p(gains / (variances * inflation * freedom))
        chosen = np.where(scores > thresholds, gains * priorities, 0).argmax(1)
        is_active = scores[days, chosen] > thresholds[days, chosen]
        if not is_active.any():
            break
        if new_columns := sorted(set(chosen[is_active].tolist()) - gram_columns.keys()):
            new_products = regressors[..., new_columns].swapaxes(1, 2) @ regressors
            gram_columns |= zip(new_columns, _sum_days(new_products).swapaxes(0, 1), strict=True)
        row = np.zeros(products.shape)
        for column in np.unique(chosen[is_active]):
            is_chosen = is_active & (chosen == column)
            row[is_chosen] = gram_columns[column][is_chosen]
        for _, earlier_row, _ in steps:
            row -= earlier_row * earlier_row[days, chosen, None]
        inverse_norms = is_active / np.sqrt(np.maximum(squares[days, chosen], 1e-30))
        row *= inverse_norms[:, None]
        projections = products[days, chosen] * inverse_norms
        statistics[days[is_active], chosen[is_active]] = scores[days, chosen][is_active]
        products, squares = products - row * projections[:, None], squares - row**2
        residual_squares = residual_squares - projections**2
        steps.append((chosen, row, projections))
    for chosen, row, projections in reversed(steps):  # Back substitution.
        remainders, pivots = projections - (row * coefficients).sum(1), row[days, chosen]
        coefficients[days, chosen] += np.divide(remainders, pivots, out=np.zeros(len(days)), where=pivots > 0)
    return coefficients, statistics


def _sum_days(daily: Floats) -> Floats:
    return sum_earlier_days(daily, _HALF_LIFE_DAYS)


def _compute_variance_inflation(products: Floats, squares: Floats, residual_squares: Floats, counts: Floats) -> Floats:
    """Return by how much correlation within days or weeks raises the variance of each marginal slope; at least 1.

    It is the ratio of the cluster-robust variance to the ordinary one. `products` and `squares` are [day, regressor].
    """
    total_products, total_squares = _sum_days(products), _sum_days(squares) + 1e-30
    slopes = total_products / total_squares
    clustered = np.zeros(slopes.shape)
    for day_count in _CLUSTER_DAYS:
        sums = np.cumsum([products, squares], axis=1)
        sums[:, day_count:] -= sums[:, :-day_count].copy()
        moments = _sum_days(sums[0] ** 2), _sum_days(sums[0] * sums[1]), _sum_days(sums[1] ** 2)
        clustered = np.maximum(clustered, (moments[0] - 2 * slopes * moments[1] + slopes**2 * moments[2]) / day_count)
    variances = (residual_squares[:, None] - slopes * total_products) / counts.clip(1)[:, None]
    return np.maximum(clustered / np.maximum(variances * total_squares, 1e-30), 1)
