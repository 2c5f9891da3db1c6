"""Appends a delivery to resampled readings, without resampling the earlier ones again."""

from collections.abc import Sequence

import numpy as np

from commonwatt.readings.cleaning.fault_detection import find_error_codes
from commonwatt.readings.raw_channels import RawChannel
from commonwatt.readings.resampling.assembly import MAX_ABSOLUTE_POWER_KW, ResampledReadings
from commonwatt.readings.resampling.grid import TimeGrid


def append_delivery(earlier: ResampledReadings, channels: Sequence[RawChannel]) -> ResampledReadings | None:
    """Return what `resample_site` gives with the rows of `channels` too; None unless they simply continue its grid.

    The `duplicate_stats` remain those of `earlier`.
    """
    known, grid = earlier.aligned_channel, earlier.grid
    if known is None or len(channels) != 1 or (channel := channels[0]).register_key != known.register_key:
        return None
    first_s, count = grid.end_s + grid.step_s * (channel.label == "end"), len(channel.values)
    if not count or channel.timestamps_s.tolist() != list(range(first_s, first_s + count * grid.step_s, grid.step_s)):
        return None
    values = channel.values * channel.kilo_scale * (1 if channel.quantity == "power" else 3600 / grid.step_s)
    if not all(abs(value) < MAX_ABSOLUTE_POWER_KW for value in values.tolist()) or len(
        find_error_codes(channel.values)
    ):
        return None
    power_kw = np.concatenate([earlier.power_kw, (values if channel.sign > 0 else -values)[None]], 1, dtype=np.float32)
    faults = np.concatenate([earlier.faults, np.zeros((1, count), np.uint8)], 1)
    return earlier._replace(
        grid=TimeGrid(grid.start_s, grid.step_s, grid.length + count), power_kw=power_kw, faults=faults
    )
