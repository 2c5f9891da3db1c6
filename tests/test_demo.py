import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from commonwatt.forecasting.api import load_forecasters
from commonwatt.settings.exchange import ExchangeSettings

OFFLINE_NO_EXTRAS_SCRIPT = """
import sys

def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError(event)

sys.addaudithook(reject_network_access)
sys.modules.update(dict.fromkeys(["flwr", "fastapi", "lightgbm", "sklearn", "onnx", "pyarrow", "matplotlib"]))
from commonwatt.cli import main

{}
main()
"""
SHRINK_DEMO_SCRIPT = """
from functools import partial
from commonwatt import demo
from commonwatt.reporting.report.sampling import ReportSampling

ReportSampling.select_ablated = lambda self, names: set(names[:1])
demo._TOTAL_DAYS, demo._TEST_DAYS, demo._COLD_START_DAYS = 20, 6, 7
demo.train = partial(demo.train, local_steps=1, personalise=False)
"""


def run_demo(output_directory, setup_script=""):
    command = [sys.executable, "-c", OFFLINE_NO_EXTRAS_SCRIPT.format(setup_script), "demo", "--out", output_directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout, (output_directory / "report.html").read_text()


@pytest.mark.extended
def test_demo_shows_the_gain_of_joining_and_the_faulty_roof(tmp_path):
    verdict, page = run_demo(tmp_path)
    assert verdict.startswith("Joining helped.") and "The neighbor exchange contributes" in verdict
    assert "school_roof keeps producing less than expected" in page


@pytest.mark.extended
def test_demo_runs_offline_without_extras_and_writes_usable_files(tmp_path):
    _, page = run_demo(tmp_path / "new", SHRINK_DEMO_SCRIPT)
    assert "Gain over persistence" in page and "A late site with and without its neighbors" in page
    exchange = ExchangeSettings.from_values()
    sites = load_forecasters(tmp_path / "new/demo-run", tmp_path / "new/demo-readings.csv", exchange, None, {})
    late_site = next(site for site in sites if site.series.info.name == "bakery_roof")
    recomputed_kw = late_site.predict(np.array([late_site.series.raw_end_index + 48]), None)[0, :, 0]
    written = pl.read_csv(tmp_path / "new/demo-forecast.csv").filter(site="bakery_roof")
    assert written["data_age_h"].to_list() == [24] * 4
    assert recomputed_kw == pytest.approx(written["forecast_kw"].to_numpy(), abs=0.05)
