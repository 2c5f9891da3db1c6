"""Export of each site's forecaster as an ONNX model, and computation of that model's inputs."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from commonwatt.core.local_time import DAY_S
from commonwatt.core.output_guard import protect_inputs, register_output
from commonwatt.core.series import SiteSeries
from commonwatt.core.storage import sanitize_file_name, write_file
from commonwatt.errors import ReadingsError, SettingsError
from commonwatt.export.descriptions import OUTPUT_DESCRIPTIONS, describe_tensor
from commonwatt.export.jax_to_onnx import to_onnx
from commonwatt.forecasting import build_forecasters, origins
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.forecasting.validation.findings import reject_wrong_scale
from commonwatt.model.compilation import configure_jax
from commonwatt.readings import Sources
from commonwatt.settings import TrainingSettings
from commonwatt.settings.forecast import ForecastSettings
from commonwatt.site.site_model import SiteModel
from commonwatt.training.run import RunLike, load_run

log = logging.getLogger("commonwatt")

EXPORT_FORMAT = "commonwatt export 1"
MANIFEST_FILENAME = "manifest.json"
_MANIFEST_SIGNATURE = b'"commonwatt export '
"""Occurs near the start of a manifest of any format version."""


@protect_inputs()
def export(run: RunLike, out: Path | str) -> dict[str, Path]:
    """Write one ONNX model per site and a manifest into the directory `out`. Return each site's model path."""
    run, output_directory = load_run(run), Path(out)
    _check_output_directory(output_directory)
    if run.member_names:
        log.warning(
            f"The ONNX models exclude the run's external members ({', '.join(run.member_names)}), so they reproduce "
            "forecast --member none."
        )
    configure_jax()
    model_paths = {name: output_directory / f"{sanitize_file_name(name)}.onnx" for name in run.sites}
    for path in (*model_paths.values(), output_directory / MANIFEST_FILENAME):
        register_output(path)
    entries = {}
    for name, site in run.sites.items():
        model, entry = _build_site_onnx(site, run.settings)
        write_file(model_paths[name], model.SerializeToString())
        entries[name] = {"file": model_paths[name].name} | entry
    manifest = {
        "format": EXPORT_FORMAT,
        "commonwatt": version("commonwatt"),
        "sites": entries,
        "excluded_members": run.member_names,
    }
    write_file(output_directory / MANIFEST_FILENAME, json.dumps(manifest, indent=1).encode())
    return model_paths


def model_inputs(
    run: RunLike, readings: Sources, origin: datetime | str | None = None, **inputs: Any
) -> dict[str, dict[str, np.ndarray]]:
    """Return each site's input arrays, with which its exported model reproduces `forecast` for the same arguments."""
    forecasters = build_forecasters(run, readings, **inputs)
    resolve_origin_s = origins.make_origin_resolver(
        [forecaster.series for forecaster in forecasters], ForecastSettings.from_values(origin=origin).origin
    )
    inputs_by_site = {}
    for forecaster in forecasters:
        series = forecaster.series
        origin_indices = origins.get_interval_index(series, resolve_origin_s(series))
        reject_wrong_scale(forecaster.collect_findings(int(origin_indices[0])))
        if len(series.power_kw) and forecaster.can_forecast(origin_indices).all():
            _, site_inputs = forecaster.build_forecast_function(int(origin_indices[0]))
            inputs_by_site[series.info.name] = _cast_to_32_bit(site_inputs)
    if not inputs_by_site:
        raise ReadingsError("No site has a reading before the origin; pass earlier readings or a later origin.")
    return inputs_by_site


def _build_site_onnx(site: SiteModel, settings: TrainingSettings) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """Return the site's ONNX model and its manifest entry."""
    # Tracing needs only the shapes of the inputs, so one day of constant readings suffices.
    constant_kw = np.ones(DAY_S // site.step_s, np.float32)
    series = SiteSeries(site.info, site.trained_until_s, site.step_s, constant_kw, constant_kw, constant_kw > 0)
    forecaster = SiteForecaster(site, series, settings)
    forecast_kw, example_inputs = forecaster.build_forecast_function(len(constant_kw))
    model = to_onnx(
        lambda inputs: dict(zip(OUTPUT_DESCRIPTIONS, forecast_kw(inputs).T, strict=True)),
        _cast_to_32_bit(example_inputs),
    )
    entry = {
        "site": site.info.name,
        "kind": site.info.kind,
        "network": settings.network,
        "step_minutes": site.step_s // 60,
        "horizon_steps": forecaster.horizon,
        "trained_until": datetime.fromtimestamp(site.trained_until_s, UTC).isoformat(),
        "members": sorted(site.members),
        "scaler": site.scaler,
        "inputs": [describe_tensor(tensor_info) for tensor_info in model.graph.input],
        "outputs": [describe_tensor(tensor_info) for tensor_info in model.graph.output],
    }
    model.producer_name, model.producer_version = "commonwatt", version("commonwatt")
    onnx.helper.set_model_props(model, {"format": EXPORT_FORMAT, "description": json.dumps(entry)})
    return model, entry


def _cast_to_32_bit(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Cast `inputs` to float32 or int32, the types that JAX traces with."""
    return {
        name: np.array(values, np.float32 if values.dtype.kind == "f" else np.int32) for name, values in inputs.items()
    }


def _check_output_directory(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise SettingsError(f"{directory} is a file; pass a directory as --out.")
    manifest_path = directory / MANIFEST_FILENAME
    if manifest_path.exists() and _MANIFEST_SIGNATURE not in manifest_path.read_bytes()[:100]:
        raise SettingsError(
            f"{directory} contains a {MANIFEST_FILENAME} that export did not write; pass another directory as --out."
        )
