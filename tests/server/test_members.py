"""External members in the service."""

from dataclasses import replace

import numpy as np
import pytest

import commonwatt
from commonwatt.errors import MemberError
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.settings.forecast import ForecastSettings


class Schedule:
    """Knows `readings` in advance."""

    def __init__(self, readings):
        self._times_s, self._power_kw = readings["timestamp"].dt.epoch("s"), readings["power_kw"]

    def predict(self, requests):
        return [np.interp(item.times_s[-item.step_count :], self._times_s, self._power_kw) for item in requests]


def test_service_forecasts_with_a_member_that_is_named_again(server, federation):
    readings = federation.readings.filter(site="feeder")
    server.post_table(readings)
    replace(federation.run, member_names=("custom:Schedule",)).save(server.run_directory)
    with pytest.raises(MemberError, match="name it again"):
        RunLoader(server.run_directory)
    service = ForecastService(RunLoader(server.run_directory, Schedule(readings)), server.refresher.service.store)

    forecast_kw = service.forecast("feeder", ForecastSettings.from_values())["forecast_kw"]

    expected_kw, networks_kw = (
        commonwatt.forecast(server.run_directory, readings, member=member)["forecast_kw"]
        for member in (Schedule(readings), "none")
    )
    np.testing.assert_allclose(forecast_kw, expected_kw, rtol=1e-4)
    assert not np.allclose(forecast_kw, networks_kw, rtol=1e-3)
