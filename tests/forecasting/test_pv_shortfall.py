from dataclasses import replace
from datetime import date, timedelta
from functools import cache

import numpy as np
import pytest

from commonwatt.core.series import Fault
from commonwatt.forecasting.pv_shortfall import compute_pv_shortfalls
from commonwatt.readings import read_sites
from commonwatt.settings.inputs import InputSettings
from commonwatt.synthetic import BRUSSELS, generate_rooftops


@cache
def load_fault_free_sites():
    readings, sites = generate_rooftops(4, days=60, start="2025-05-01", place=BRUSSELS)
    info_by_name = {row.pop("site"): row for row in sites.to_dicts()}
    site_series = read_sites(readings, InputSettings.from_values(kind="pv", timezone="Europe/Brussels"))
    return [replace(series, info=replace(series.info, **info_by_name[series.info.name])) for series in site_series]


def make_rooftop_sites(reference_name):
    if reference_name == "the rest of its group":
        return [
            replace(series, info=replace(series.info, group="town"), weather={}) for series in load_fault_free_sites()
        ]
    return list(load_fault_free_sites())


def scale_recent_output(series, days, factor):
    power_kw = series.power_kw.copy()
    power_kw[-24 * days :] *= factor
    return replace(series, power_kw=power_kw)


def get_flagged_site_names(sites):
    return [name for name, shortfall in compute_pv_shortfalls(sites).items() if shortfall.is_flagged]


@pytest.mark.parametrize("reference_name", ["the rest of its group", "the measured irradiance"])
def test_flags_persistent_loss_but_not_brief_loss(reference_name):
    site, *peers = make_rooftop_sites(reference_name)
    assert len(compute_pv_shortfalls([site, *peers])) == 4 and not get_flagged_site_names([site, *peers])
    assert not get_flagged_site_names([scale_recent_output(site, 2, 0.5), *peers])
    for days in (7, 20):
        assert get_flagged_site_names([scale_recent_output(site, days, 0.7), *peers]) == [site.info.name]
    shortfall = compute_pv_shortfalls([scale_recent_output(site, 7, 0.7), *peers])[site.info.name]
    assert shortfall.reference_name == reference_name and shortfall.median_recent_ratio == pytest.approx(0.7, abs=0.06)


def test_group_wide_loss_is_not_flagged():
    assert not get_flagged_site_names(
        [scale_recent_output(series, 7, 0.7) for series in make_rooftop_sites("the rest of its group")]
    )


def test_detects_failed_inverter_masked_as_stuck():
    failed_site = scale_recent_output(load_fault_free_sites()[0], 8, np.nan)
    failed_site = replace(failed_site, faults=np.where(np.isnan(failed_site.power_kw), Fault.STUCK, 0))
    assert compute_pv_shortfalls([failed_site])[failed_site.info.name].median_recent_ratio == 0


def test_no_result_without_reference_signal():
    assert not compute_pv_shortfalls([replace(scale_recent_output(load_fault_free_sites()[0], 7, 0.5), weather={})])


@pytest.mark.parametrize(("site_count", "factor"), [(3, 0.6), (3, 0.0), (4, np.nan)])
def test_faulty_site_is_not_in_its_peers_baseline(site_count, factor):
    site, *peers = make_rooftop_sites("the rest of its group")[:site_count]
    shortfalls = compute_pv_shortfalls([scale_recent_output(site, 9, factor), *peers])
    for peer in peers:
        assert shortfalls[peer.info.name].median_recent_ratio == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("days", [7, 12, 28])
def test_onset_is_dated_and_later_days_are_not_in_the_baseline(days):
    site, *peers = make_rooftop_sites("the rest of its group")
    shortfall = compute_pv_shortfalls([scale_recent_output(site, days, 0.6), *peers])[site.info.name]
    assert abs(shortfall.onset_date - (date(2025, 6, 30) - timedelta(days))) <= timedelta(1)
    assert shortfall.median_recent_ratio == pytest.approx(0.6, abs=0.04)
