import numpy as np
from factories import generate_feeder_kw
from pretrained_forecasters import make_forecaster
from trained_federation import get_trained_federation

from commonwatt import forecast
from commonwatt.core.progress import report_progress_to
from commonwatt.forecasting import site_forecaster


def test_forecast_reports_each_site():
    federation, reports = get_trained_federation(), []
    with report_progress_to(lambda *report: reports.append(report)):
        forecast(federation.run, federation.earlier)
    assert sorted(reports) == [("Forecasting", completed_count, 3) for completed_count in range(4)]


def test_long_backtest_of_one_site_reports_its_blocks_of_origins(monkeypatch):
    site, reports = make_forecaster(generate_feeder_kw(8)), []
    monkeypatch.setattr(site_forecaster.iter_origin_chunks, "__defaults__", (10 * site.horizon,))
    with report_progress_to(lambda *report: reports.append(report)):
        site.predict(np.arange(100, 125))
    assert reports == [("Forecasting blocks of origins", completed_count, 3) for completed_count in range(3)]
