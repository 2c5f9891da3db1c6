"""Clear-sky irradiance for a site's intervals, from pvlib."""

from dataclasses import dataclass

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteInfo

DIFFUSE_KWM2 = 0.05
"""Added to clear-sky irradiance before dividing by it, to keep the quotient bounded at dawn and dusk."""
TYPICAL_YIELD = 0.55
"""Output per unit of capacity and clear-sky irradiance: the prior for a PV site with no readings."""
_SAMPLE_INTERVAL_S = 1200


@dataclass(frozen=True)
class ClearSky:
    """Mean irradiance of each interval. For a site without coordinates it is zero and `night` is false."""

    horizontal_kwm2: Floats
    plane_kwm2: Floats
    night: Bools


def compute_daylight(horizontal_kwm2: Floats) -> Floats:
    """Return 0 at night, rising to 1 soon after sunrise."""
    return np.minimum(horizontal_kwm2 * 12, 1)


def _compute_solar_angles(info: SiteInfo, time_s: Ints, step_s: int) -> tuple[float, Floats, Floats, Floats]:
    """Return in radians the latitude, and the hour angle, the declination and the zenith as [sample, interval]."""
    from pvlib import solarposition

    assert info.latitude is not None and info.longitude is not None
    sample_count = -(-step_s // _SAMPLE_INTERVAL_S)
    sample_offsets_s = (np.arange(sample_count)[:, None] + 0.5) * step_s / sample_count
    epoch_days = (time_s + sample_offsets_s) / DAY_S
    day_of_year = epoch_days % 365.2425 + 0.5
    solar_days = epoch_days + solarposition.equation_of_time_spencer71(day_of_year) / 1440 + info.longitude / 360
    hour_angle_rad = (solar_days % 1 - 0.5) * 2 * np.pi
    latitude_rad, declination_rad = np.radians(info.latitude), solarposition.declination_spencer71(day_of_year)
    zenith_rad = solarposition.solar_zenith_analytical(latitude_rad, hour_angle_rad, declination_rad)
    return latitude_rad, hour_angle_rad, declination_rad, zenith_rad


def find_night(info: SiteInfo, time_s: Ints, step_s: int) -> Bools:
    """Return `ClearSky.night` for a site with coordinates, in a fraction of the time."""
    return _is_night(_compute_solar_angles(info, time_s, step_s)[-1])


def _is_night(zenith_rad: Floats) -> Bools:
    return np.logical_and.reduce(zenith_rad >= np.pi / 2)


def compute_clear_sky(info: SiteInfo, time_s: Ints, step_s: int) -> ClearSky:
    """Compute the irradiance of the intervals that start at `time_s`.

    If `info` has no orientation, the panels face the equator at a typical roof pitch.
    """
    if info.latitude is None or info.longitude is None:
        zeros = np.zeros(len(time_s), np.float32)
        return ClearSky(zeros, zeros, zeros > 0)
    from pvlib import clearsky, irradiance, solarposition

    latitude_rad, hour_angle_rad, declination_rad, zenith_rad = _compute_solar_angles(info, time_s, step_s)
    is_day = zenith_rad < np.pi / 2
    azimuth_rad = solarposition.solar_azimuth_analytical(
        latitude_rad, hour_angle_rad[is_day], declination_rad[is_day], zenith_rad[is_day]
    )
    zenith_deg, azimuth_deg = np.degrees(zenith_rad[is_day]), np.degrees(azimuth_rad)
    sky_wm2 = clearsky.simplified_solis(90 - zenith_deg)
    tilt_deg = min(abs(info.latitude), 25) if info.tilt_deg is None else info.tilt_deg
    panel_azimuth_deg = 180 * (info.latitude >= 0) if info.azimuth_deg is None else info.azimuth_deg
    horizontal_wm2, plane_wm2 = np.zeros((2, *zenith_rad.shape), np.float32)
    horizontal_wm2[is_day] = sky_wm2["ghi"]
    plane_wm2[is_day] = irradiance.get_total_irradiance(
        tilt_deg, panel_azimuth_deg, zenith_deg, azimuth_deg, sky_wm2["dni"], sky_wm2["ghi"], sky_wm2["dhi"]
    )["poa_global"]
    return ClearSky(horizontal_wm2.mean(0) / 1000, np.nan_to_num(plane_wm2).mean(0) / 1000, _is_night(zenith_rad))
