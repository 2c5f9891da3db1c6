"""What a run stores of its external members, and what a stored name may load."""

import json
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from factories import generate_feeder_kw, make_series
from polars.testing import assert_frame_equal
from trained_federation import FAST_TRAINING_SETTINGS, FEEDER, get_trained_federation, run_command

import commonwatt
from commonwatt.cli.forecast import forecast
from commonwatt.cli.train import train
from commonwatt.core.series import Covariate
from commonwatt.errors import MemberError
from commonwatt.export import export
from commonwatt.forecasting.members.requests import build_request
from commonwatt.members.loading import MemberLoader

MEMBER_SOURCE = """
from pathlib import Path

import numpy as np
import polars as pl

class Schedule:
    def predict(self, requests):
        schedule = pl.read_parquet(Path(__file__).with_name("schedule.parquet"))
        times_s, power_kw = schedule["timestamp"].dt.epoch("s"), schedule["power_kw"]
        return [np.interp(request.times_s[-request.step_count :], times_s, power_kw) for request in requests]
"""


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_custom_member_must_be_named_again(tmp_path, monkeypatch):
    readings, run, reference = tmp_path / "readings.parquet", tmp_path / "run", "site_members:Schedule"
    get_trained_federation().earlier.filter(site=FEEDER).write_parquet(readings)
    get_trained_federation().readings.filter(site=FEEDER).write_parquet(tmp_path / "schedule.parquet")
    (tmp_path / "site_members.py").write_text(MEMBER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in FAST_TRAINING_SETTINGS.items() if value]

    output = run_command(train, readings, "--out", run, "--member", reference, "--no-personalise", *options)

    (row,) = [line.split() for line in output.splitlines() if "custom:Schedule" in line]
    assert row[0] == FEEDER
    assert int(row[2].removesuffix("%")) > 90
    assert float(row[3]) == 0
    assert json.loads((run / "run.json").read_text())["members"] == ["custom:Schedule"]
    member = sys.modules.pop("site_members").Schedule()
    with pytest.raises(MemberError, match="name it again with --member MODULE:Schedule"):
        commonwatt.forecast(run, readings)
    assert "site_members" not in sys.modules

    run_command(
        forecast, run, readings, "--member", tmp_path / "site_members.py:Schedule", "--out", tmp_path / "f.parquet"
    )
    table = commonwatt.forecast(run, readings, member=member)
    assert_frame_equal(pl.read_parquet(tmp_path / "f.parquet"), table)
    networks_table = commonwatt.forecast(replace(commonwatt.Run.load(run), member_names=()), readings)
    assert_frame_equal(commonwatt.forecast(run, readings, member="none"), networks_table)
    assert not np.allclose(table["forecast_kw"], networks_table["forecast_kw"], rtol=1e-3)


def test_report_and_export_name_the_members_that_they_exclude(tmp_path, caplog):
    run = replace(get_trained_federation().run, member_names=("custom:Schedule",))

    commonwatt.report(run, out=tmp_path / "report.html")
    export(replace(run, sites={}), tmp_path / "models")

    assert "excludes the external members (custom:Schedule)" in (tmp_path / "report.html").read_text("utf-8")
    assert "exclude the run's external members (custom:Schedule)" in caplog.text
    assert json.loads((tmp_path / "models/manifest.json").read_text())["excluded_members"] == ["custom:Schedule"]


@pytest.mark.parametrize(
    "name", ["payload:Member", "custom:payload", "{directory}/payload.py:Member", "chronos:{directory}"]
)
def test_stored_name_loads_no_code(name, tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(MemberError, match="--member none"):
        MemberLoader().load([name.format(directory=tmp_path)])


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "commonwatt.members.chronos", raising=False)

    with pytest.raises(MemberError, match=r'pip install "\.\[chronos\]"'):
        MemberLoader(f"chronos:{tmp_path}")


def save_untrained_chronos_model(directory, family):
    chronos = pytest.importorskip("chronos")
    import torch
    from chronos.chronos2.config import Chronos2CoreConfig
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 32}
    patches = {"context_length": 64, "input_patch_size": 8, "input_patch_stride": 8, "use_reg_token": True}
    patches["quantiles"] = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    if family == "2":
        config = Chronos2CoreConfig(**sizes, chronos_config=patches | {"output_patch_size": 8, "max_output_patches": 8})
        config.chronos_pipeline_class, model_class = "Chronos2Pipeline", chronos.Chronos2Model
    elif family == "bolt":
        config = T5Config(**sizes, decoder_start_token_id=0, chronos_config=patches | {"prediction_length": 24})
        config.chronos_pipeline_class = "ChronosBoltPipeline"
        model_class = chronos.chronos_bolt.ChronosBoltModelForForecasting
    else:
        tokens = {"n_tokens": 32, "n_special_tokens": 2, "pad_token_id": 0, "eos_token_id": 1, "use_eos_token": True}
        tokens |= {"tokenizer_class": "MeanScaleUniformBins", "tokenizer_kwargs": {"low_limit": -2, "high_limit": 2}}
        sampling = {"model_type": "seq2seq", "num_samples": 8, "temperature": 1.0, "top_k": 30, "top_p": 1.0}
        lengths = {"context_length": 64, "prediction_length": 24}
        config = T5Config(**sizes, decoder_start_token_id=0, chronos_config=tokens | sampling | lengths)
        model_class = T5ForConditionalGeneration
    torch.manual_seed(0)
    model_class(config).save_pretrained(directory)


@pytest.mark.parametrize("family", ["2", "bolt", "t5"])
def test_chronos_forecasts_each_request_independently(family, tmp_path):
    save_untrained_chronos_model(tmp_path / "model", family)
    from commonwatt.members.chronos import ChronosMember

    price = Covariate(np.random.default_rng(0).random((1, 240), np.float32))
    series = make_series(generate_feeder_kw(10), covariates={"price": price})
    requests = [build_request(series, {}, origin - 1, origin, 24, 64) for origin in (40, 100, 124)]
    member = ChronosMember(tmp_path / "model")

    forecasts_kw = member.predict(requests)

    assert np.shape(forecasts_kw) == (3, 24, 4)
    separate_kw = [member.predict([request])[0] for request in requests]
    np.testing.assert_allclose(forecasts_kw, separate_kw, atol=0.01)
    without_price_kw = member.predict([replace(requests[1], future_covariates={})])[0]
    assert np.array_equal(without_price_kw, separate_kw[1]) == (family != "2")
    names = MemberLoader(f"chronos:{tmp_path}/model").resolve_names()
    assert [runner.name for runner in MemberLoader().load(names)] == [f"chronos:{tmp_path}/model"]
    with pytest.raises(MemberError, match="never downloads"):
        MemberLoader().load(["chronos:stranger/model"])
