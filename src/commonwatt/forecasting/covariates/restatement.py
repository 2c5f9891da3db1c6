"""The covariate stage as a `Restatement`: everything after it sees the readings without the covariates' effect."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.lazy import lazy_property
from commonwatt.core.series import SiteSeries
from commonwatt.features.dropouts import replace_readings
from commonwatt.forecasting.covariates.effects import CovariateEffects
from commonwatt.forecasting.covariates.fit_cache import get_covariate_fit
from commonwatt.forecasting.covariates.fitting import CovariateFit
from commonwatt.forecasting.output_limits import clip_to_output_limits, compute_output_limits
from commonwatt.forecasting.validation.delivery import ForecastRequest, ValidatedDelivery
from commonwatt.forecasting.validation.findings import SiteFindings


def build_covariate_restatement(series: SiteSeries, delivery: ValidatedDelivery) -> "CovariateRestatement | None":
    """Return None if no covariate has an effect that is still in `series`."""
    if not series.covariates or series.excludes_covariate_effect or not delivery.usable.end_index:
        return None
    fit = get_covariate_fit(delivery.usable)
    return CovariateRestatement(series, delivery, fit) if fit.terms else None


class CovariateRestatement:
    """It has one version, since each reading is restated with the coefficients of its own day."""

    includes_level_changes = False

    def __init__(self, series: SiteSeries, delivery: ValidatedDelivery, fit: CovariateFit) -> None:
        self._series, self._delivery, self._fit = series, delivery, fit

    @lazy_property
    def _effects(self) -> CovariateEffects:
        return CovariateEffects(self._delivery.usable, self._fit)

    def select_versions(self, request: ForecastRequest) -> Ints:
        return np.zeros(len(request.anchors), int)

    def build_series(self, version: int) -> SiteSeries:
        series, usable_kw = self._series, self._delivery.usable.power_kw
        # Masked, zero and flat readings stay as they are, so that validation recognizes them again.
        is_flat = self._delivery.get_flat_days(np.arange(len(usable_kw))) > 0
        power_kw = np.where((np.abs(usable_kw) > 0) & ~is_flat, usable_kw - self._effects.history_kw, series.power_kw)
        if series.info.kind == "pv":
            power_kw = np.maximum(power_kw, np.minimum(series.power_kw, 0))
        return replace(replace_readings(series, power_kw), excludes_covariate_effect=True)

    def adjust_forecasts(
        self, version: int, forecasts_kw: Floats, request: ForecastRequest, levels: Sequence[float]
    ) -> Floats:
        rows = np.flatnonzero((request.anchors >= 0) & (self._delivery.get_flat_days(request.latest_indices) == 0))
        if not len(rows):
            return forecasts_kw
        anchors, targets = request.anchors[rows], request.targets[rows]
        effects_kw, variances = self._effects.predict(anchors, targets - anchors[:, None], request.issue_indices[rows])
        mean_kw, offsets_kw = forecasts_kw[rows, :, :1], forecasts_kw[rows] - forecasts_kw[rows, :, :1]
        # The uncertainty of the effect is independent of the model's error, so the spreads add in quadrature.
        spreads_kw = np.append(0, ndtri(levels)) * np.sqrt(variances)[..., None]
        squares = offsets_kw * np.abs(offsets_kw) + spreads_kw * np.abs(spreads_kw)
        forecasts_kw = forecasts_kw.copy()
        forecasts_kw[rows] = clip_to_output_limits(
            mean_kw + effects_kw[..., None] + np.sign(squares) * np.sqrt(np.abs(squares)),
            compute_output_limits(self._delivery.usable, anchors, targets[:, 0], targets.shape[1]),
        )
        return forecasts_kw

    def restore_effect(self, series: SiteSeries) -> SiteSeries:
        """Return `series`, which derives from that of `build_series`, with the effect added to its readings."""
        effect_kw = np.nan_to_num(self._series.power_kw - self.build_series(0).power_kw)
        return replace(series, power_kw=series.power_kw + effect_kw)

    def predict_effect_kw(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> Floats:
        return self._effects.predict(anchors, leads, issue_indices)[0]

    def adjust_status(self, version: int, flags: Ints, request: ForecastRequest) -> Ints:
        return flags

    def adjust_findings(self, version: int, findings: SiteFindings, request: ForecastRequest) -> SiteFindings:
        return findings
