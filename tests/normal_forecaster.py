"""A forecaster of standard normal readings, for which the true probabilities are known."""

import numpy as np
from scipy import signal, stats

from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.daily_fits import create_site_fits

HOUR_COUNT = 24 * 100
HORIZON = 6


class StandardNormalForecaster(SiteForecaster):
    """Always forecasts the distribution that the hourly readings were drawn from."""

    def __init__(self, power_kw, name="site", **info):
        power_kw = power_kw.astype(np.float32)
        self.series = SiteSeries(SiteInfo(name, **info), 0, 3600, power_kw, power_kw, np.isfinite(power_kw))
        self.horizon = HORIZON
        self.member_runners = ()
        self.predicted_origin_count = 0

    def is_prepared_for(self, origin):
        return False

    def create_daily_fits(self):
        return create_site_fits(self.series)

    def find_anchors(self, origins, latency_steps=0):
        return origins - latency_steps - 1

    def can_forecast(self, origins, latency_steps=0):
        return origins > latency_steps

    def predict(self, origins, latency_steps=0, levels=(0.1, 0.5, 0.9)):
        self.predicted_origin_count += len(origins)
        return np.tile([0, *stats.norm.ppf(levels)], (len(origins), self.horizon, 1))


def sample_ar1_noise(correlation, seed=0):
    noise = np.random.default_rng(seed).standard_normal(HOUR_COUNT)
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)
