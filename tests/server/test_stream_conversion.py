"""The service reads files and stored streams as the commands do."""

from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from readings.helpers import generate_load_kw, make_csv_text, make_readings_frame

from commonwatt.core.series import SiteInfo
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.readings.site_builder import SiteBuilder
from commonwatt.server.stream_conversion import build_series_from_streams, read_streams_from_files
from commonwatt.settings.inputs import InputSettings
from commonwatt.site.site_model import SiteModel


@pytest.fixture
def load_site_a(tmp_path):
    """Return a function that stores `sources` for a run of the sites `a` and `b`, and returns the series of `a`."""
    models = {name: SiteModel(SiteInfo(name), 1800, 0, {}, conventions={}) for name in "ab"}
    builder = SiteBuilder(InputSettings(timezone="UTC"), {name: model.info for name, model in models.items()}, models)

    def load_sources(sources):
        with closing(ReadingsStore(tmp_path / "run.sqlite")) as store:
            for streams in read_streams_from_files(sources, builder):
                store.add_from_files(streams)
            return build_series_from_streams("a", store, builder, 1800)

    return load_sources


def test_moved_meter_counts_where_it_reports(load_site_a):
    meters_kw = np.stack([generate_load_kw(20, seed) for seed in range(4)])
    is_moved = np.arange(20 * 48) >= 10 * 48
    site_names = ["a", "a", np.where(is_moved, "b", "a"), "b"]
    frames = [make_readings_frame(meters_kw[index], site=site_names[index], meter=f"m{index}") for index in range(4)]

    series = load_site_a(pd.concat(frames))

    np.testing.assert_allclose(series.power_kw, meters_kw[:2].sum(0) + meters_kw[2] * ~is_moved, rtol=1e-5)


def test_new_layout_is_logged(load_site_a, tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text(make_csv_text("Time,kWh", "{t},{v}", generate_load_kw(1)))

    load_site_a(path)

    assert "The run was not trained on the layout of" in caplog.text
