"""Runs the documentation's commands and examples on generated files, with training limited to two steps."""

import inspect
import pkgutil
import re
import shlex
import shutil
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
import typer
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import commonwatt
from commonwatt.cli import app
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server import hosting
from commonwatt.server.api import create_app
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.mqtt.connection import MqttConnection
from commonwatt.server.routine.jobs import Routine
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.server.stream_conversion import read_streams_from_files
from commonwatt.settings import Settings
from commonwatt.synthetic import BRUSSELS, generate_feeders, generate_rooftops
from docs import settings_page

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
PARSE_ONLY_COMMANDS = {"audit", "coordinator", "demo", "serve", "site", "study"}
"""These are slow or do not terminate, and have separate tests."""


def read_page(page):
    return PAGES[page].read_text("utf-8")


def extract_code_blocks(page):
    """Return each code block's language, its text, and the file name of a preceding "Save as", if any."""
    matches = re.findall(r"(?:[Ss]ave as `([^`]+)`:\s+)?^```(\w*)\n(.*?)^```", read_page(page), re.M | re.S)
    return [(language, text, name) for name, language, text in matches]


def extract_command_arguments(text, program):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def extract_page_commands(page, program):
    """Return the arguments of every call of `program` in the code blocks of `page`."""
    texts = [text for _, text, _ in extract_code_blocks(page)]
    return [arguments for text in texts for arguments in extract_command_arguments(text, program)]


@pytest.fixture(scope="module", autouse=True)
def minimal_training():
    from_values, overrides = Settings.from_values, {"rounds": 1, "local_steps": 2, "personalise": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "from_values", lambda **values: from_values(**values | overrides))
        yield


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory, minimal_training):
    directory = tmp_path_factory.mktemp("examples")
    period = {"days": 18, "start": "2026-02-11", "step_minutes": 60}
    feeders, _ = generate_feeders(120, **period)
    roof, _ = generate_rooftops(1, place=BRUSSELS, capacities_kw=[10], forecast_weather=True, **period)
    names = dict(zip(feeders["site"].unique().sort(), ("north", "south"), strict=False)) | {roof["site"][0]: "school"}
    readings = pl.concat([feeders, roof], how="diagonal_relaxed").select(
        pl.col("timestamp").dt.convert_time_zone("Europe/Brussels"),
        pl.col("site").replace_strict(names, default=None),
        "power_kw",
    )
    readings = readings.drop_nulls("site")
    readings.write_csv(directory / "readings.csv")
    roof.select("timestamp", "temperature_c", "forecast_ghi_wm2").write_csv(directory / "weather.csv")
    (directory / "meters").mkdir()
    for (site,), rows in readings.group_by("site"):
        export = rows.select(Time=pl.col("timestamp").dt.to_string("%d/%m/%Y %H:%M"), kWh="power_kw")
        export.write_csv(directory / f"meters/{site}.csv", separator=";")
    (directory / "sites.csv").write_text(
        next(text for _, text, name in extract_code_blocks("tutorial.md") if name == "sites.csv")
    )
    commonwatt.train(directory / "readings.csv", directory / "run", sites=directory / "sites.csv", horizon="24h")
    return directory


@pytest.mark.parametrize("page", ["README.md", "tutorial.md", "python.md", "settings.md", "export.md", "members.md"])
def test_examples_run(example_directory, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    namespace = {}
    for language, text, save_as in extract_code_blocks(page):
        if save_as:
            Path(save_as).write_text(text)
        elif language == "python":
            exec(compile(text, page, "exec"), namespace)
        for arguments in extract_command_arguments(text, "commonwatt"):
            if arguments[0] not in PARSE_ONLY_COMMANDS:
                assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0, arguments
                assert "--out" not in arguments or Path(arguments[arguments.index("--out") + 1]).exists()


def test_http_examples_succeed(example_directory, tmp_path):
    with closing(ReadingsStore(tmp_path / "db")) as store:
        run_loader = RunLoader(example_directory / "run")
        for streams in read_streams_from_files(example_directory / "readings.csv", run_loader.get_latest().builder):
            store.add(streams)
        client = TestClient(create_app(ForecastRefresher(ForecastService(run_loader, store)), None))
        for url, *options in extract_page_commands("serving.md", "curl"):
            body = options[1] if options else None
            response = client.request(
                "POST" if body else "GET", url, content=body, headers={"Content-Type": "application/json"}
            )
            assert response.status_code == 200
        assert response.json()[0]["origin"] == "2026-03-01T11:00:00+01:00"
        paths = client.app.openapi()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert set(re.findall(r"^\| `([A-Z]+ /\S*)`", read_page("serving.md"), re.M)) == routes | {"GET /openapi.json"}


def test_home_assistant_page_runs(example_directory, tmp_path, monkeypatch):
    """The service runs in process, and its MQTT client is only validated: tests/server/ connects it to a broker."""
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    Path("mqtt-password").write_text("secret")
    clients = []

    def start_server(run_directory, readings, mqtt_settings, **_):
        service = stack.enter_context(hosting.open_service(run_directory, readings, None, None, None))
        MqttConnection(mqtt_settings, service)
        clients.append(TestClient(create_app(ForecastRefresher(service), None)))

    monkeypatch.setattr(hosting, "run_server", start_server)
    with ExitStack() as stack:
        for _, text, save_as in extract_code_blocks("home-assistant.md"):
            if save_as:
                Path(save_as).write_text(text)
            for arguments in extract_command_arguments(text, "commonwatt"):
                assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0, arguments
        ((url,),) = extract_page_commands("home-assistant.md", "curl")
        assert len(clients[0].get(url).json()["pv_power_forecast"]) == 4 * 26
    assert pl.read_json("emhass.json")["load_power_forecast"].list.len().item() == 2 * 26


def test_operation_page_runs(example_directory, tmp_path, monkeypatch):
    """The service runs in process, on a clock that passes 09:00 once."""
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    now_s, clients = datetime.fromisoformat("2026-02-26T08:30+01:00").timestamp(), []

    def start_server(run_directory, readings, routine_settings, **_):
        nonlocal now_s
        service = stack.enter_context(
            hosting.open_service(run_directory, readings, None, None, None, routine_settings, lambda: now_s)
        )
        now_s += 1800
        Routine(service, routine_settings).maintain_archive()
        clients.append(TestClient(create_app(ForecastRefresher(service), None)))

    monkeypatch.setattr(hosting, "run_server", start_server)
    with ExitStack() as stack:
        for _, text, _ in extract_code_blocks("operation.md"):
            for url, *options in extract_command_arguments(text, "curl"):
                values = dict(zip(options[::2], options[1::2], strict=True))
                body, headers = values.get("--json"), {"Content-Type": "application/json"}
                response = clients[0].request("POST" if body else "GET", url, content=body, headers=headers)
                assert response.status_code == 200 and (response.text != "[]" or url.endswith("/retrainings"))
                if "-o" in values:
                    Path(values["-o"]).write_bytes(response.content)
            for arguments in extract_command_arguments(text, "commonwatt"):
                assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0, arguments
        assert [site["site"] for site in clients[0].get("http://127.0.0.1/sites").json()][:2] == ["east", "north"]
    assert len(pl.read_csv("archive.csv")) == len(pl.read_csv("tomorrow.csv")) == 3 * 24


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_links_resolve(page):
    commands = dict(settings_page.iter_commands(typer.main.get_command(app)))
    for arguments in extract_page_commands(page, "commonwatt"):
        if "--help" not in arguments:
            name_length = 1 if arguments[0] in commands else 2
            commands[" ".join(arguments[:name_length])].make_context(page, arguments[name_length:])
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_documented_signatures_match():
    documented = dict(re.findall(r"^\| `(\w+)\((.*?)\)`", read_page("python.md"), re.M))
    assert set(documented) == {name for name in commonwatt.__all__ if name.islower()}
    for name, parameters in documented.items():
        assert parameters.replace("*", "").split(", ") == list(inspect.signature(getattr(commonwatt, name)).parameters)
    assert all(map(pkgutil.resolve_name, re.findall(r"`(commonwatt\.[\w.]+)`", read_page("python.md"))))


def test_settings_page_is_up_to_date():
    assert read_page("settings.md") == settings_page.render_page(), "run: python tests/docs/settings_page.py"
    assert all(f"`--{name.replace('_', '-')}`" in read_page("settings.md") for name in Settings.model_fields)
