"""A run's copies of the frames that were passed as settings, which later commands read as they would read files."""

import io
from pathlib import Path

import polars as pl

from commonwatt.readings.io.dataframes import convert_to_polars
from commonwatt.settings.frames import InputFrame
from commonwatt.settings.inputs import InputSettings

FRAMES_DIRECTORY_NAME = "input-frames"


def save_frames(settings: InputSettings, run_directory: Path) -> None:
    for name, value in settings:
        if isinstance(value, InputFrame):
            buffer = io.BytesIO()  # The Parquet writer would report a failed write as a polars error, not `OSError`.
            convert_to_polars(value.frame, str(value)).write_parquet(buffer)
            (run_directory / FRAMES_DIRECTORY_NAME).mkdir(exist_ok=True)
            _get_frame_path(run_directory, name).write_bytes(buffer.getbuffer())


def load_frames(run_directory: Path) -> dict[str, InputFrame]:
    """Return the stored frames by setting name. Raise `ValueError` if one is damaged."""
    paths = {name: _get_frame_path(run_directory, name) for name in InputSettings.model_fields}
    try:
        return {
            name: InputFrame(name, pl.read_parquet(path.read_bytes())) for name, path in paths.items() if path.is_file()
        }
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(str(error)) from None


def _get_frame_path(run_directory: Path, setting_name: str) -> Path:
    return run_directory / FRAMES_DIRECTORY_NAME / f"{setting_name}.parquet"
