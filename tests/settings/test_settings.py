import subprocess
import sys
from datetime import timedelta

import pytest

from commonwatt import cli
from commonwatt.errors import SettingsError
from commonwatt.settings import resolve_settings


@pytest.mark.parametrize("text", ["90min", "1h30m", "1.5 Hours", " 5400s "])
def test_parses_duration_formats(text):
    assert resolve_settings(horizon=text).horizon == timedelta(minutes=90)


def test_options_override_config_and_config_overrides_preset(tmp_path):
    (tmp_path / "run.toml").write_text('preset = "solar-gru"\nrounds = 7\nseed = 3')
    settings = resolve_settings(config=tmp_path / "run.toml", seed=4)
    assert (settings.network, settings.rounds, settings.seed) == ("window", 7, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epsilom": 8}, "did you mean 'epsilon'"),
        ({"horizon": "3 weeks"}, "write it like"),
        ({"horizon": "49h"}, "one step to 48h"),
        ({"rounds": 0}, "--rounds cannot be 0"),
        ({"learning_rate": "nan"}, "--learning-rate cannot be nan"),
        ({"preset": "solar"}, "choose one of solar-gru"),
        ({"config": "missing.toml"}, "Cannot read the settings"),
    ],
)
def test_rejects_invalid_settings(overrides, message):
    with pytest.raises(SettingsError, match=message):
        resolve_settings(**overrides)


def test_cli_import_loads_no_heavy_library():
    script = "import sys, commonwatt.cli; print({'jax', 'numpy', 'polars', 'pandas', 'flwr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "readings.csv"),
        ("", [], "empty"),
        ("site,power_kw\na,1\n", [], "time"),
        ("", ["--horizon", "72h"], "48h"),
    ],
)
def test_failed_command_prints_one_line_and_preserves_run(tmp_path, monkeypatch, capsys, content, options, message):
    (tmp_path / "run/sites").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text('{"format": "commonwatt run 1"}')
    if content is not None:
        (tmp_path / "readings.csv").write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["commonwatt", "train", "readings.csv", "--out", "run", *options])
    monkeypatch.setattr(cli, "configure_logging", lambda: None)  # Its handler would outlive this test.
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    (line,) = exit_info.value.code.splitlines()
    assert message in line and not capsys.readouterr().err.strip()
    assert (tmp_path / "run/run.json").read_text() == '{"format": "commonwatt run 1"}'
