"""Declared events: their readings are no history, and forecasts follow them as soon as they are known."""

from dataclasses import replace
from math import inf

import jax
import numpy as np
import pytest
from factories import FEEDER_INFO, ROOFTOP_INFO, START_S, generate_feeder_kw
from pretrained_forecasters import FEEDER_KW, ROOFTOP_KW, forecast_table, make_forecaster

from commonwatt.core.series import DeclaredEvent
from commonwatt.forecasting.groups import GroupForecaster
from commonwatt.forecasting.validation.status import Status

END = len(FEEDER_KW)
USUAL_KW = generate_feeder_kw(1, 0)


def make_event(start_index, end_index, factor=None, change_kw=None, available_index=None):
    available_s = available_index and START_S + 3600 * available_index
    return DeclaredEvent(START_S + 3600 * start_index, START_S + 3600 * end_index, factor, change_kw, available_s)


def apply_event(power_kw, start_index, end_index, factor=1, change_kw=0):
    changed_kw = power_kw.copy()
    changed_kw[start_index:end_index] = changed_kw[start_index:end_index] * factor + change_kw
    return changed_kw


def test_readings_of_an_event_are_no_history_after_it():
    info, events = replace(FEEDER_INFO, limit_kw=0.9 * USUAL_KW.max()), (make_event(END - 120, END),)
    tables = [
        forecast_table(apply_event(FEEDER_KW, END - 120, END, factor), info=info, events=events) for factor in (0.4, 0)
    ]
    np.testing.assert_allclose(tables[0]["forecast_kw"], USUAL_KW, atol=6)
    np.testing.assert_array_equal(tables[0]["q90_kw"], tables[1]["q90_kw"])
    assert tables[0]["p_over_limit_any"][0] > 0.9 and set(tables[0]["status"]) == {"ok"}


@pytest.mark.parametrize(
    ("hour_count", "factor", "change_kw"), [(2, 0, 0), (8, 0.4, 0), (72, 1, 90)], ids=["outage", "scaled", "added"]
)
def test_forecast_follows_an_event_of_unknown_size_until_its_end(hour_count, factor, change_kw):
    power_kw = apply_event(FEEDER_KW, END - hour_count, END, factor, change_kw)
    table = forecast_table(power_kw, events=(make_event(END - hour_count, END + 12),))
    np.testing.assert_allclose(table["forecast_kw"], apply_event(USUAL_KW, 0, 12, factor, change_kw), atol=7)
    assert table["status"].to_list() == ["event"] * 12 + ["ok"] * 12


def test_announced_events_change_forecast_exceedance_export_and_group(caplog):
    events = (make_event(END + 2, inf, change_kw=200), make_event(END + 6, END + 9.5, 0), make_event(END + 20, inf))
    info = replace(FEEDER_INFO, limit_kw=1.3 * USUAL_KW.max())
    table, usual = forecast_table(FEEDER_KW, info=info, events=events), forecast_table(FEEDER_KW, info=info)
    expected_kw = apply_event(usual["forecast_kw"].to_numpy(), 2, 24, change_kw=200)
    expected_kw[6:10] *= [0, 0, 0, 0.5]
    np.testing.assert_allclose(table["forecast_kw"], expected_kw, atol=1e-3)
    assert table["q90_kw"][6:9].max() == table["q10_kw"][20:].max() == table["p_over_limit"][6:9].max() == 0
    assert table["p_over_limit_any"][0] > 0.99 > 0.01 > usual["p_over_limit_any"][0]
    assert "includes a declared event" in caplog.text

    site = make_forecaster(FEEDER_KW, events=events)
    predict_kw, inputs = site.build_forecast_function(END)
    columns = ["forecast_kw", "q10_kw", "q50_kw", "q90_kw"]
    np.testing.assert_allclose(jax.jit(predict_kw)(inputs), table[columns].to_numpy(), atol=0.02)
    total_kw = GroupForecaster("group", [site.as_live(), make_forecaster(FEEDER_KW)]).predict(np.array([END]))
    np.testing.assert_allclose(total_kw[0, :, 0], expected_kw + usual["forecast_kw"].to_numpy(), atol=1e-2)


@pytest.mark.parametrize(("available_index", "first_known_origin"), [(None, END - 6), (END - 9, END - 9)])
def test_backtest_knows_an_event_from_available_at_or_its_start(available_index, first_known_origin):
    site = make_forecaster(FEEDER_KW, events=(make_event(END - 6, END + 6, 0, None, available_index),))
    origins = np.arange(END - 12, END)
    forecasts_kw = site.predict(origins)[np.arange(12), END - origins, 0]
    np.testing.assert_array_equal(forecasts_kw == 0, origins >= first_known_origin)
    np.testing.assert_array_equal(site.compute_status(origins).any(1), origins >= first_known_origin)


def test_event_declared_late_changes_no_earlier_forecast():
    power_kw, origins = apply_event(FEEDER_KW, END - 12, END - 4, 0.5), np.array([END - 4, END - 3])
    site = make_forecaster(power_kw, events=(make_event(END - 12, END - 4, available_index=END - 3),))
    declared_kw, undeclared_kw = site.predict(origins), make_forecaster(power_kw).predict(origins)
    np.testing.assert_allclose(declared_kw[0], undeclared_kw[0], atol=1e-3)
    assert undeclared_kw[1, 0, 0] < declared_kw[1, 0, 0] - 5
    assert declared_kw[1, 0, 0] == pytest.approx(USUAL_KW[-3], abs=6)


def test_pv_extension_exceeds_capacity_and_keeps_the_night():
    site = make_forecaster(ROOFTOP_KW, ROOFTOP_KW, ROOFTOP_INFO, events=(make_event(END, inf, 3, 1),))
    usual_kw = make_forecaster(ROOFTOP_KW, ROOFTOP_KW, ROOFTOP_INFO).predict(np.array([END]))[0, :, 0]
    forecast_kw = site.predict(np.array([END]))[0, :, 0]
    assert forecast_kw.max() == pytest.approx(3 * usual_kw.max() + 1) and forecast_kw.max() > ROOFTOP_INFO.capacity_kw
    assert forecast_kw[0] == 0


def test_event_that_covers_all_readings_leaves_them_as_history():
    site = make_forecaster(FEEDER_KW, events=(make_event(-5, inf, 0.5),))
    np.testing.assert_allclose(site.predict(np.array([END]))[0, :, 0], USUAL_KW, atol=6)
    assert site.collect_findings(END)[FEEDER_INFO.name].status == Status(0)
