"""The report and the dashboard in Chromium, on the same sites. Tests with the fixture `page` run on both."""

import html
import re
import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
import uvicorn
from browser import draw_plot, has_horizontal_overflow, launch_browser, open_page, read_table, swipe
from fastapi.testclient import TestClient
from trained_federation import FEEDER, ROOF, SOLAR_FEEDER, get_trained_federation

from commonwatt import report
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.api import create_app
from commonwatt.server.dashboard import MAX_LISTED_SITES
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.routine.jobs import Routine
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.settings.routine import RoutineSettings

BRUSSELS = ZoneInfo("Europe/Brussels")
END_TIME = datetime(2025, 10, 30, 11, tzinfo=BRUSSELS)
FAULT_TIME, FAULT_TEXT = datetime(2025, 10, 21, 11, tzinfo=BRUSSELS), "2025-10-21 11:00 CEST"
# From `FAULT_TIME` on, `ROOF` reads zero, and of two copies of it one is blank and one gives half.
BLANK_ROOF, WEAK_ROOF = "blank roof", "weak & #1"
SITE_NAMES = sorted([FEEDER, SOLAR_FEEDER, ROOF, BLANK_ROOF, WEAK_ROOF])


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    federation, directory = get_trained_federation(), tmp_path_factory.mktemp("pages")
    is_past = pl.col("timestamp") < END_TIME.astimezone(ZoneInfo("UTC"))
    readings = federation.readings.filter(is_past)
    is_faulty = pl.col("timestamp") >= FAULT_TIME.astimezone(ZoneInfo("UTC"))
    power_kw, roof_model = pl.col("power_kw"), federation.run.sites[ROOF]
    roofs = [
        readings.filter(site=ROOF).with_columns(
            site=pl.lit(name), power_kw=pl.when(is_faulty).then(faulty_kw).otherwise(power_kw)
        )
        for name, faulty_kw in {ROOF: power_kw * 0, BLANK_ROOF: None}.items()
    ]
    # The weak roof gets the bright first days again, since a shortfall is not judged on dull ones.
    bright_days = (
        readings.filter(site=ROOF).with_columns(pl.col("timestamp") + timedelta(days=25)).filter(is_faulty, is_past)
    )
    roofs.append(readings.filter(~is_faulty, site=ROOF).with_columns(site=pl.lit(WEAK_ROOF)))
    roofs.append(bright_days.with_columns(site=pl.lit(WEAK_ROOF), power_kw=power_kw / 2))
    # The last forecast of the blank roof exceeds its limit, but nine days too early to matter.
    copied_infos = [replace(roof_model.info, name=BLANK_ROOF, limit_kw=0.01), replace(roof_model.info, name=WEAK_ROOF)]
    copied_models = {info.name: replace(roof_model, info=info) for info in copied_infos}
    replace(federation.run, sites=federation.run.sites | copied_models).save(directory / "run")
    return SimpleNamespace(directory=directory, readings=pl.concat([readings.remove(site=ROOF), *roofs]))


@pytest.fixture(scope="module")
def service(town):
    """An in-process service with every forecast computed. It can `stop` and `start` on its port."""
    state = SimpleNamespace(now_s=END_TIME.timestamp() - 5 * 3600)
    with closing(ReadingsStore(town.directory / "db", lambda: state.now_s)) as store, ExitStack() as stack:
        state.refresher = ForecastRefresher(ForecastService(RunLoader(town.directory / "run"), store))
        app = create_app(state.refresher, None)
        state.client = TestClient(app, "http://127.0.0.1")
        for route, column in (("/readings", "power_kw"), ("/weather", "ghi_wm2")):
            body = town.readings.select("timestamp", "site", column).drop_nulls().write_csv()
            state.client.post(route, content=body, headers={"Content-Type": "text/csv"}).raise_for_status()
        routine = Routine(state.refresher.service, RoutineSettings.from_values(issue_at="off", issue_every="6h"))
        state.now_s = END_TIME.timestamp()
        routine.maintain_archive()  # Archives one forecast, so that there is one to score.
        state.refresher.refresh_stale_sites()
        state.refresher.shortfall_monitor.refresh_next_sets()
        port = stack.enter_context(serve_app(app, 0))
        state.url, state.stop = f"http://127.0.0.1:{port}/", stack.close
        state.start = lambda: stack.enter_context(serve_app(app, port))
        yield state


@contextmanager
def serve_app(app, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def report_page(town, browser):
    path = town.directory / "report.html"
    report(town.directory / "run", town.readings, out=path, compare=False)
    with open_page(browser, path.as_uri()) as page:
        yield page


@pytest.fixture(scope="module")
def dashboard_page(service, browser):
    with open_page(browser, service.url) as page:
        yield page


@pytest.fixture(params=["report_page", "dashboard_page"])
def page(request):
    return request.getfixturevalue(request.param)


def find_table(page, column_title):
    return page.locator("table", has=page.locator("th", has_text=column_title)).first


def choose_site(page, name):
    page.select_option("select", name)
    return page.locator("#picker > .blocks")


def test_first_screen_is_in_plain_words(page):
    text = page.locator("#summary").inner_text()
    assert re.search(r"The forecasts are typically \d+% off for load and \d+% off for PV\.", text)
    assert re.search(r"Sites to check\s+3\s+of 5 sites", text)
    assert not re.search("RMSE|persistence|confidence|interval|quantile", text, re.IGNORECASE)


def test_address_keeps_the_site(page):
    assert page.locator("option").all_text_contents() == SITE_NAMES and page.locator("img").count() == 0
    choose_site(page, WEAK_ROOF)
    page.locator("nav a", has_text="To watch").click()
    page.reload()
    assert page.locator("select").input_value() == WEAK_ROOF
    page.locator("#to-watch table a", has_text=FEEDER).click()
    assert page.locator("select").input_value() == FEEDER
    page.go_back()
    page.wait_for_function("name => document.querySelector('select').value == name", arg=WEAK_ROOF)


def test_times_sort_in_time_order(page):
    table = find_table(page, "Latest reading")
    for blank_index in (0, -1):
        table.get_by_role("button", name="Latest reading").click()
        times = [row["Latest reading"] for row in read_table(table)]
        assert times == sorted(times, reverse=bool(blank_index)) and len(set(times)) > 1
        assert read_table(table)[blank_index]["Site"] == BLANK_ROOF
    table, orders = find_table(page, "Riskiest interval"), []
    for _ in range(2):
        table.get_by_role("button", name="Riskiest interval").click()
        orders.append([row["Riskiest interval"] for row in read_table(table)])
    assert orders[0] == sorted(set(orders[0])) == orders[1][::-1]


def test_faulty_roofs_have_dated_warnings_and_links(page):
    expected_headlines = {
        ROOF: f"{ROOF} has produced nothing since {FAULT_TEXT}.",
        BLANK_ROOF: f"{BLANK_ROOF} has sent no readings since {FAULT_TEXT}.",
        WEAK_ROOF: f"{WEAK_ROOF} keeps producing less than expected, since 2025-10-2",
    }
    for name, headline in expected_headlines.items():
        page.locator("#to-watch .note", has_text=headline).get_by_role("link").click()
        assert page.locator("select").input_value() == name
        assert page.locator("#picker > .blocks .note").first.inner_text().startswith(headline)
    assert page.locator("#to-watch .note.good").count() == 0
    energy = {
        row["Site"]: row["Last week's energy, of the expected"] for row in read_table(find_table(page, "Low since"))
    }
    assert energy[ROOF] == "has produced nothing" and energy[BLANK_ROOF] == "has sent no readings"
    assert 35 <= int(energy[WEAK_ROOF].rstrip("%")) <= 65

    # Cleaning masks a PV site's zeros from their fourth day: 144 hours and the one that the clock change adds.
    period = read_table(choose_site(page, ROOF).locator("table").last)[0]
    assert list(period.values()) == ["masked: stuck", "2025-10-24 11:00 CEST", "2025-10-30 11:00 CET", "145"]


def test_risk_names_the_limit_its_direction_time_and_margin(page, service):
    row_by_site = {row["Site"]: row for row in read_table(page.locator("#to-watch > .blocks > .table table"))}
    assert row_by_site.keys() == {FEEDER, SOLAR_FEEDER}
    assert read_table(page.locator("#to-watch details table").first)[0]["Site"] == BLANK_ROOF
    limits = get_trained_federation().sites.select("site", pl.coalesce("limit_kw", "backfeed_limit_kw")).rows()
    for name, direction, sign, column in ((FEEDER, "Import", 1, "q90_kw"), (SOLAR_FEEDER, "Back-feed", -1, "q10_kw")):
        row, limit_kw = row_by_site[name], abs(dict(limits)[name])
        assert row["Limit"].startswith(f"{direction} above ") and row["Riskiest interval"].endswith(" CET")
        forecast_by_time = {
            f"{datetime.fromisoformat(forecast['timestamp']):%Y-%m-%d %H:%M} CET": forecast
            for forecast in service.client.get(f"/sites/{name}/forecast").json()
        }
        forecast, chance = forecast_by_time[row["Riskiest interval"]], "p_over_limit" if sign > 0 else "p_over_backfeed"
        assert forecast[chance] == pytest.approx(max(other[chance] for other in forecast_by_time.values()), abs=0.02)
        assert float(row["Forecast then, kW"]) == pytest.approx(sign * forecast["forecast_kw"], abs=0.02 * limit_kw)
        assert float(row["Margin, kW"]) == pytest.approx(limit_kw - sign * forecast[column], abs=0.02 * limit_kw)


def test_shared_address_opens_on_a_phone_where_gestures_zoom(page, browser):
    url = f"{page.url.partition('#')[0]}#{urlencode({'site': SOLAR_FEEDER})}"
    with open_page(browser, url, is_phone=True) as phone:
        assert phone.locator("select").input_value() == SOLAR_FEEDER
        plot = phone.locator("#picker .plot").first
        draw_plot(plot)
        assert not has_horizontal_overflow(phone)

        def get_span_h():
            start, end = map(np.datetime64, plot.evaluate("plot => plot.layout.xaxis.range"))
            return (end - start) / np.timedelta64(1, "h")

        box, full_span_h = plot.locator(".nsewdrag").bounding_box(), get_span_h()

        def make_path(start_fraction, end_fraction):
            fractions = np.linspace(start_fraction, end_fraction, 4).tolist()
            return [(box["x"] + fraction * box["width"], box["y"] + box["height"] / 2) for fraction in fractions]

        for paths, span_fraction in ([make_path(0.25, 0.75)], 0.5), ([make_path(0.4, 0.1), make_path(0.6, 0.9)], 0.25):
            swipe(phone, *paths)
            assert get_span_h() == pytest.approx(span_fraction * full_span_h, rel=0.05)
            phone.get_by_role("button", name="Reset zoom").dispatch_event("click")
            assert get_span_h() == pytest.approx(full_span_h)


def test_report_counts_trailing_faults_and_explains_no_compare(report_page):
    rows = {row["Site"]: row for row in read_table(find_table(report_page, "Missing or masked"))}
    hour_count = 35 * 24 + 12
    assert float(rows[ROOF]["Missing or masked"].rstrip("%")) == pytest.approx(100 * 145 / hour_count, abs=0.2)
    assert float(rows[BLANK_ROOF]["Missing or masked"].rstrip("%")) == pytest.approx(100 * 217 / hour_count, abs=0.2)
    assert "Whether joining helped was not tested." in report_page.locator("#accuracy").inner_text()


def test_report_plots_use_local_time_and_keep_names_as_text(report_page):
    plot = choose_site(report_page, FEEDER).locator(".plot").first
    draw_plot(plot)
    assert plot.evaluate("plot => plot.data.find(trace => trace.name == 'Forecast').x[0]") == "2025-10-30T11:00:00"
    draw_plot(plot := report_page.get_by_label("The average day of the PV systems"))
    legends = plot.evaluate("plot => plot.data.map(trace => trace.name)")
    assert ROOF not in legends and ROOF in map(html.unescape, legends)


def test_dashboard_of_many_sites_is_bounded_and_finds_any(dashboard_page, service, monkeypatch):
    status = next(status for status in service.refresher.get_statuses() if status.info.name == FEEDER)
    statuses = [
        replace(
            status,
            info=replace(status.info, name=f"site {index:04}"),
            forecast=status.forecast.with_columns(p_over_limit_any=index / 1000),
            readings=None,
        )
        for index in range(1000)
    ]
    page = dashboard_page
    with monkeypatch.context() as patch:
        patch.setattr(service.refresher, "get_statuses", lambda: statuses)
        page.evaluate("history.replaceState(null, '')")  # Clears the sort orders.
        page.goto(f"{service.url}?find=#site=site+0001")
        page.get_by_role("heading", name="Load of site 0001").wait_for()
        names = [row["Site"] for row in read_table(page.locator("#sites table"))]
        assert names == [f"site {999 - index:04}" for index in range(MAX_LISTED_SITES)]
        assert page.locator("option").count() == MAX_LISTED_SITES + 1
        page.get_by_role("searchbox").fill("E 002")
        page.get_by_text("contains “E 002”: 10.").wait_for()
        assert [row["Site"] for row in read_table(page.locator("#sites table"))][::9] == ["site 0029", "site 0020"]


@pytest.mark.extended
def test_dashboard_left_open_keeps_its_order_survives_a_restart_and_marks_old_forecasts(browser, service):
    with open_page(browser, service.url, has_fake_clock=True) as page:
        table = page.locator("#sites table")
        for _ in range(2):
            table.locator("th button").first.click()
        sorted_names = [row["Site"] for row in read_table(table)]
        assert choose_site(page, FEEDER).locator(".note").count() == 0

        service.stop()
        page.clock.fast_forward(61_000)
        page.get_by_text("The service is not answering").wait_for()
        assert [row["Site"] for row in read_table(table)] == sorted_names

        service.now_s += timedelta(hours=5).total_seconds()
        service.start()
        page.clock.fast_forward(6_000)
        page.get_by_text("The service is not answering").wait_for(state="hidden")
        service.now_s = END_TIME.timestamp()
        assert [row["Site"] for row in read_table(table)] == sorted_names
        assert {row["Site"]: row["Status"] for row in read_table(table)}[FEEDER] == "out of date"
        assert "Forecasts are out of date" in page.locator("#summary").inner_text()
        assert "It ended at 2025-10-30 15:00 CET" in page.locator("#picker > .blocks .note").inner_text()
