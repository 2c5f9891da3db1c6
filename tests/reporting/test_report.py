import html
import re
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from trained_federation import (
    FAST_TRAINING_SETTINGS,
    FEEDER,
    ROOF,
    SOLAR_FEEDER,
    TRAINED_UNTIL,
    get_backtest_table,
    get_trained_federation,
    run_command,
)

from commonwatt import CommonwattError
from commonwatt.cli import compare as compare_command
from commonwatt.cli import report as report_command
from commonwatt.evaluation.backtest_result import backtest_site
from commonwatt.evaluation.comparison import compare
from commonwatt.evaluation.verdict import build_backtest_verdict
from commonwatt.forecasting import build_forecasters
from commonwatt.reporting.report import overview_section, report, sampling
from commonwatt.reporting.report.prefetching import prefetch_and_backtest
from commonwatt.settings.forecast import LatencySettings

EXPECTED_PLOT_TITLES = [
    "Next forecast",
    "Past forecasts against the readings",
    "Error by lead",
    "Error by hour of the day",
    "Calibration",
    "Were the chances of exceeding right?",
    "Daily peak: size",
    "Daily peak: timing",
    "What the forecasts rely on",
    "town: next forecast",
    "The average day of the loads",
    "Convergence",
    "Traffic",
]


def read_page_body(path):
    return html.unescape(path.read_text().partition("<body>")[2].partition("<script>")[0])


@pytest.fixture(scope="module")
def federation():
    return get_trained_federation()


@pytest.fixture(scope="module")
def report_path(federation, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("report") / "report.html"
    output = run_command(
        report_command.report,
        federation.directory / "run",
        federation.directory / "readings.parquet",
        "--out",
        output_path,
    )
    assert output.startswith("Joining")
    return output_path


@pytest.fixture(scope="module")
def backtest_result(federation):
    return backtest_site(*build_forecasters(federation.run, federation.readings.filter(site=FEEDER)), 0)


def test_report_has_every_plot_and_the_backtest_error(report_path, backtest_result):
    text = read_page_body(report_path)
    assert set(EXPECTED_PLOT_TITLES) <= set(re.findall("<h3>(.*)</h3>", text))
    errors_kw = np.abs(backtest_result.mean_kw - backtest_result.actual_kw)
    relative_error = np.nanmean(errors_kw) / np.nanmean(backtest_result.actual_kw)
    assert f"<dt>Typically off</dt><dd>{relative_error:.0%}</dd>" in text


def test_scores_match_backtest_table(federation, backtest_result):
    readings = federation.readings.with_columns(pl.col("timestamp").dt.convert_time_zone("Europe/Brussels"))
    readings = readings.cast({"timestamp": get_backtest_table().schema["timestamp"]})
    scored = get_backtest_table().filter(site=FEEDER).join(readings, on=["site", "timestamp"])
    assert backtest_result.rmse_kw == pytest.approx(
        ((scored["forecast_kw"] - scored["power_kw"]) ** 2).mean() ** 0.5, rel=1e-3
    )
    coverage = scored.select(pl.col("power_kw").is_between("q10_kw", "q90_kw").mean()).item()
    assert backtest_result.coverage == pytest.approx(coverage, abs=2e-3)


@pytest.mark.parametrize(
    ("error_ratio", "kept_round", "headline"),
    [
        (1.5, 3, "Joining helped."),
        (0.5, 3, "Joining made the forecasts worse."),
        (1.0, 3, "Joining made no clear difference."),
        (1.5, 0, "Joining added nothing."),
    ],
)
def test_verdict_headline(backtest_result, error_ratio, kept_round, headline):
    error_kw = backtest_result.mean_kw - np.nan_to_num(backtest_result.actual_kw)
    local_kw = backtest_result.mean_kw + (error_ratio - 1) * error_kw
    result = replace(backtest_result, baselines_kw={"local": local_kw})
    assert build_backtest_verdict([result], kept_round).headline == headline


def test_report_without_readings_shows_training_record(federation, tmp_path):
    assert "of 3 sites" in report(federation.directory / "run", out=tmp_path / "report.html")
    text = read_page_body(tmp_path / "report.html")
    assert "no formal guarantee" in text and "Convergence" in text and "shows readings" not in text


def test_report_falls_back_to_validation_period(federation, tmp_path):
    output = report(
        federation.run,
        federation.earlier.filter(site=ROOF),
        out=tmp_path / "report.html",
        compare=False,
    )
    text = read_page_body(tmp_path / "report.html")
    assert "persistence" in output and "tested on the validation period" in text
    assert text.count(FEEDER) == text.count(SOLAR_FEEDER) == 1  # In the warning that they are missing.
    assert "which the run was trained on" in text


def test_report_on_many_sites_states_its_samples(federation, backtest_result, tmp_path, monkeypatch):
    for module in (sampling, overview_section):
        monkeypatch.setattr(module, "MAX_UNSAMPLED_SITES", 2)
        monkeypatch.setattr(module, "RETRAINED_SITE_COUNT", 1)
    for name, value in {"ABLATED_SITE_COUNT": 1, "_TOTAL_ORIGIN_LEAD_PAIRS": 0, "_MIN_ORIGIN_LEAD_PAIRS": 800}.items():
        monkeypatch.setattr(sampling, name, value)
    report(federation.run, federation.readings, out=tmp_path / "report.html")
    text = read_page_body(tmp_path / "report.html")
    assert "tested on about 100 forecasts" in text and "tested at 1 of the 3 sites" in text
    assert "random sample of 1 sites" in text and "one past forecast in 7" in text
    assert text.count("<h3>What the forecasts rely on") == 1 and text.count("To see it for this one") == 2
    sampled_result = backtest_site(backtest_result.forecaster, 0, max_pair_count=800)
    assert len(sampled_result.origins) == 100 and sampled_result.day_count >= backtest_result.day_count - 1
    assert sampled_result.rmse_kw == pytest.approx(backtest_result.rmse_kw, rel=0.1)


def test_prefetching_changes_no_forecast(federation, backtest_result):
    (site,) = build_forecasters(federation.run, federation.readings.filter(site=FEEDER))
    result = prefetch_and_backtest(site, LatencySettings.from_values(), sampling.ReportSampling(1))
    np.testing.assert_allclose(result.mean_kw, backtest_result.mean_kw, rtol=1e-4)


def test_report_handles_degenerate_sites(federation, tmp_path):
    timestamps = pl.datetime_range(TRAINED_UNTIL, TRAINED_UNTIL + timedelta(days=3), "1h", eager=True)
    frames = [
        pl.DataFrame({"timestamp": timestamps, "site": "constant", "power_kw": 5.0}),
        pl.DataFrame({"timestamp": timestamps, "site": "zero", "power_kw": 0.0}),
        pl.DataFrame({"timestamp": timestamps[:2], "site": "brief", "power_kw": 1.0}),
        pl.DataFrame({"timestamp": timestamps, "site": "blank", "power_kw": np.nan}),
    ]
    report(federation.run, pl.concat(frames), out=tmp_path / "report.html", timezone="UTC")
    text = read_page_body(tmp_path / "report.html")
    assert all(f">{name}<" in text for name in ("constant", "zero", "brief")) and ">nan" not in text


def test_compare_scores_every_baseline_on_holdout(federation, tmp_path):
    pytest.importorskip("lightgbm")
    federation.readings.filter(pl.col("site") != FEEDER).write_parquet(tmp_path / "two.parquet")
    options = ["--holdout", "7d", "--horizon", "2h", "--rounds", 1, "--local-steps", 2, "--no-personalise"]
    options += ["--sites", federation.directory / "sites.csv", "--out", tmp_path / "gains.parquet"]
    output = run_command(compare_command.compare, tmp_path / "two.parquet", *options)
    table = pl.read_parquet(tmp_path / "gains.parquet")
    assert "Joining" in output and "LightGBM" in output
    assert table["rival"].to_list() == ["local", "central", "lightgbm", "persistence"] * 2
    assert table["days"].is_between(7, 8).all()
    assert np.allclose(table["gain"], 1 - table["rmse_kw"] / table["rival_rmse_kw"], atol=1e-5)
    assert (table["gain_low"] <= table["gain"]).all() and (table["gain"] <= table["gain_high"]).all()
    rmse_by_baseline = dict(table.filter(site=SOLAR_FEEDER).select("rival", "rival_rmse_kw").rows())
    assert rmse_by_baseline["lightgbm"] < rmse_by_baseline["persistence"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": "1h"}, "a day or more"),
        ({"holdout": "99d"}, "shorter --holdout"),
        ({"mode": "local"}, "every mode"),
    ],
)
def test_compare_rejects_invalid_options(federation, options, message):
    with pytest.raises(CommonwattError, match=message):
        compare(
            federation.readings,
            sites=federation.directory / "sites.csv",
            **FAST_TRAINING_SETTINGS,
            **options,
        )


def test_report_rejects_non_html_output(federation):
    with pytest.raises(CommonwattError, match=r"ends in \.html"):
        report(federation.run, out=federation.directory / "sites.csv")
