"""The weights of external members, fitted to past forecasts, and their application to a new forecast.

A member forecasts only one past origin a day. The weights are therefore a ridge regression towards each member's prior
weight, at a few leads called knots, which share their evidence.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax

from commonwatt.core.arrays import Floats, Ints
from commonwatt.forecasting.calibration import standardize_errors, to_median_and_widths, to_quantiles_kw

KNOT_HOURS = (1, 6, 24, 96)
_MIN_SAMPLE_COUNT = 3
_PRIOR_COMPONENTS = ((300.0, 0.98), (10.0, 0.02))
"""A weight's prior is a mixture of two normal distributions, each with a precision and a probability. So noise hardly
moves a weight, but a member that is clearly better or worse than expected gets nearly its least-squares weight."""
_ADJACENT_KNOT_SHARE = 0.3
_PRIOR_FADE_ERROR_RATIOS = (1.1, 1.3)
"""Between these ratios of a member's RMSE to that of the networks, its prior weight falls to zero."""
_MIN_INTERVAL_FACTOR = 0.05


@dataclass(frozen=True)
class MemberWeights:
    weights: Floats
    """[knot, member]; the site's networks have the remainder to 1."""
    width_scales: Floats
    """[knot, member]: the factor that gives a member's intervals the mean width of the networks' calibrated ones."""
    error_ratios: Floats
    """[knot, member]: a member's RMSE over that of the networks; NaN if it has no past forecast."""
    interval_factors: Floats
    """[knot]: the blend's RMSE over that of the networks."""


def compute_knot_shares(lead_s: Ints) -> Floats:
    """Return the interpolation weights [..., knot] of each lead."""
    log_hours, log_knots = np.log(lead_s / 3600), np.log(KNOT_HOURS)
    return np.stack([np.interp(log_hours, log_knots, row) for row in np.eye(len(KNOT_HOURS))], axis=-1)


def fit_member_weights(
    networks_kw: Floats, members_kw: Floats, actual_kw: Floats, step_s: int, prior_weights: Floats
) -> MemberWeights:
    """Fit to `networks_kw` [origin, lead, 4], `members_kw` [member, origin, lead, 4] and `actual_kw` [origin, lead].

    The last axis is (mean, q10, q50, q90), and leads start at one step. NaN stands for a missing value.
    """
    knot_count = len(KNOT_HOURS)
    network_widths_kw = networks_kw[..., 3] - networks_kw[..., 1]
    is_scored = ~np.isnan(actual_kw) & _has_spread(networks_kw)
    has_forecast = is_scored & ~np.isnan(members_kw[..., 0])
    residuals_kw = np.where(is_scored, actual_kw - networks_kw[..., 0], 0).astype(float)
    offsets_kw = np.where(has_forecast, members_kw[..., 0] - networks_kw[..., 0], 0).astype(float)
    shares = compute_knot_shares(np.arange(1, actual_kw.shape[1] + 1) * step_s) * is_scored[..., None]

    def sum_by_knot(values: np.ndarray) -> Floats:
        return np.einsum("...ol,olk->k...", values, shares)

    def divide(numerators: Floats, denominators: Floats, default: float) -> Floats:
        return np.divide(numerators, denominators, np.full(numerators.shape, float(default)), where=denominators > 0)

    network_squares = sum_by_knot(residuals_kw**2)
    squared_ratios = divide(
        sum_by_knot((residuals_kw - offsets_kw) ** 2 * has_forecast),
        sum_by_knot(residuals_kw**2 * has_forecast),
        np.nan,
    )
    # The errors within one forecast are correlated, so a past origin counts as one observation at each knot.
    noise_squares = network_squares * np.fmin.reduce(squared_ratios, axis=1, initial=1).clip(_MIN_INTERVAL_FACTOR**2)
    observation_counts = shares.max(1, initial=0).sum(0)
    knot_distances = abs(np.arange(knot_count)[:, None] - np.arange(knot_count))
    pooled_counts = _ADJACENT_KNOT_SHARE**knot_distances * observation_counts
    pooling = divide(pooled_counts, noise_squares, 0)
    normal_matrices = np.tensordot(pooling, sum_by_knot(offsets_kw[:, None] * offsets_kw), 1)
    moments = pooling @ sum_by_knot(offsets_kw * residuals_kw)
    is_weighted = has_forecast.any(-1).sum(-1) >= _MIN_SAMPLE_COUNT
    pooled_ratios = divide(pooled_counts @ np.nan_to_num(squared_ratios), pooled_counts @ ~np.isnan(squared_ratios), 1)
    knot_priors = prior_weights * is_weighted * np.interp(np.sqrt(pooled_ratios), _PRIOR_FADE_ERROR_RATIOS, (1, 0))
    weights = is_weighted * np.array(list(map(_estimate_weights, normal_matrices, moments, knot_priors)))
    weights /= np.maximum(weights.sum(1, keepdims=True), 1)

    blend_residuals_kw = residuals_kw - np.einsum("olk,km,mol->ol", shares, weights, offsets_kw)
    member_widths_kw = np.nan_to_num(members_kw[..., 3] - members_kw[..., 1]) * has_forecast
    return MemberWeights(
        weights,
        divide(sum_by_knot(np.nan_to_num(network_widths_kw) * has_forecast), sum_by_knot(member_widths_kw), 0),
        np.sqrt(squared_ratios),
        np.sqrt(divide(sum_by_knot(blend_residuals_kw**2), network_squares, 1)).clip(_MIN_INTERVAL_FACTOR, 1),
    )


def blend_members(networks_kw: Floats, members_kw: Floats, lead_s: Ints, fitted: MemberWeights) -> Floats:
    """Blend `networks_kw` [..., (mean, q10, q50, q90, *levels)] with `members_kw` [member, ..., 4].

    Return [..., (mean, *levels)]. The median and the distances from it to q10 and q90 are weighted means, and the
    other quantiles keep their position relative to those.
    """
    shares = compute_knot_shares(lead_s)
    is_blended = ~np.isnan(members_kw[..., 0]) & _has_spread(networks_kw)
    weights = np.moveaxis(shares @ fitted.weights, -1, 0) * is_blended
    width_scales = np.moveaxis(shares @ fitted.width_scales, -1, 0)
    members_kw = np.nan_to_num(members_kw)

    def blend(network_values: Floats, member_values: Floats, member_weights: Floats) -> Floats:
        return network_values + (member_weights * (member_values - network_values)).sum(0)

    median_kw, *widths_kw = to_median_and_widths(*np.moveaxis(networks_kw[..., 1:4], -1, 0))
    member_median_kw, *member_widths_kw = to_median_and_widths(*np.moveaxis(members_kw[..., 1:], -1, 0))
    standardized = standardize_errors(networks_kw[..., 4:], *(values[..., None] for values in (median_kw, *widths_kw)))
    interval_factors = np.where(is_blended.any(0), shares @ fitted.interval_factors, 1)
    blend_widths_kw = (
        interval_factors * blend(width_kw, width_scales * member_width_kw, weights * (width_scales > 0))
        for width_kw, member_width_kw in zip(widths_kw, member_widths_kw, strict=True)
    )
    quantiles_kw = to_quantiles_kw(standardized, blend(median_kw, member_median_kw, weights), *blend_widths_kw)
    return np.concatenate([blend(networks_kw[..., 0], members_kw[..., 0], weights)[..., None], quantiles_kw], axis=-1)


def _has_spread(networks_kw: Floats) -> np.ndarray:
    """False at a PV site's night, where the networks' forecast is certain."""
    return networks_kw[..., 3] - networks_kw[..., 1] > 1e-6


def _estimate_weights(normal_matrix: Floats, moments: Floats, prior_weights: Floats) -> Floats:
    """Return the mean of the nonnegative ridge solutions, weighted by the posterior probability of their priors."""
    solutions, log_posteriors = [], []
    for precision, probability in _PRIOR_COMPONENTS:
        factor = np.linalg.cholesky(normal_matrix + np.diag(precision + 1e-9 * normal_matrix.diagonal()))
        solutions.append(nnls(factor.T, np.linalg.solve(factor, moments + precision * prior_weights))[0])
        scores = np.linalg.solve(factor, moments - normal_matrix @ prior_weights)
        log_likelihood = scores @ scores / 2 - np.log(factor.diagonal() / np.sqrt(precision)).sum()
        log_posteriors.append(np.log(probability) + log_likelihood)
    return softmax(log_posteriors) @ np.array(solutions)
