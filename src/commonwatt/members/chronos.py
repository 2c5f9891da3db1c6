"""The member `chronos:MODEL`: a pretrained model that `chronos-forecasting` loads."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from chronos import BaseChronosPipeline, ChronosBoltPipeline, ChronosPipeline
from transformers.utils.logging import disable_progress_bar

from commonwatt.core.arrays import Floats
from commonwatt.members.interface import MemberRequest

DEFAULT_CONTEXT_STEPS = 1344
_DECILES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
_WEATHER_VARIABLES_BY_KIND = {"pv": ("ghi_wm2",), "load": ("temperature_c", "ghi_wm2")}
_SERIES_PER_BATCH = 16
_sampling_lock = threading.Lock()


class ChronosMember:
    """Forecasts from the last `context_steps` readings with the model in `model_directory`."""

    history_days = 256
    prior_weight = 0.4
    is_thread_safe = True

    def __init__(self, model_directory: Path | str, context_steps: int = DEFAULT_CONTEXT_STEPS) -> None:
        disable_progress_bar()
        self.history_steps = context_steps
        self._pipeline = BaseChronosPipeline.from_pretrained(
            str(model_directory), device_map="cuda" if torch.cuda.is_available() else "cpu", use_safetensors=True
        )
        files = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in Path(model_directory).iterdir()]
        self.cache_key = repr((version("chronos-forecasting"), context_steps, sorted(files)))

    def predict(self, requests: Sequence[MemberRequest]) -> list[Floats]:
        inputs = [self._build_input(request) for request in requests]
        rows_by_schema = defaultdict(list)  # The inputs of one call must have the same covariates.
        for row, (request, values) in enumerate(zip(requests, inputs, strict=True)):
            rows_by_schema[request.step_count, (*values["past_covariates"],), (*values["future_covariates"],)].append(
                row
            )
        forecasts_kw = {}
        for (step_count, *_), rows in rows_by_schema.items():
            for row, deciles_kw in zip(
                rows, self._predict_deciles([inputs[row] for row in rows], step_count), strict=True
            ):
                # The pipelines return the median in place of the mean.
                forecasts_kw[row] = np.column_stack([deciles_kw.mean(1), deciles_kw[:, [0, 4, 8]]])
        return [forecasts_kw[row] for row in range(len(requests))]

    def _build_input(self, request: MemberRequest) -> dict[str, Any]:
        """Select the covariates. Each costs as much time as the readings, so those that add little are omitted."""
        end = len(request.history_kw)
        columns = {
            f"weather {name}": request.weather_forecast[name]
            for name in _WEATHER_VARIABLES_BY_KIND[request.site.kind]
            if name in request.weather_forecast
        }
        columns |= {f"covariate {name}": values for name, values in request.future_covariates.items()}
        columns |= {f"covariate {name}": values for name, values in request.past_covariates.items()}
        columns |= {
            f"signal {kind}": values for kind, values in request.neighbor_signals.items() if _has_values(values[end:])
        }
        columns = {name: values for name, values in sorted(columns.items()) if _has_values(values[:end])}
        return {
            "target": request.history_kw,
            "past_covariates": {name: values[:end] for name, values in columns.items()},
            "future_covariates": {name: values[end:] for name, values in columns.items() if _has_values(values[end:])},
        }

    def _predict_deciles(self, inputs: list[dict[str, Any]], step_count: int) -> list[Floats]:
        """Return [step, decile] for each input. No result depends on the other inputs, which may be from later."""
        arguments = {"prediction_length": step_count, "quantile_levels": _DECILES}
        targets = [torch.from_numpy(values["target"]) for values in inputs]
        if isinstance(self._pipeline, ChronosPipeline):  # The T5 models sample, so each input is seeded.
            deciles = []
            for target in targets:
                with _sampling_lock, torch.random.fork_rng():
                    torch.manual_seed(0)
                    deciles.append(self._pipeline.predict_quantiles(target, **arguments)[0][0])
        elif isinstance(self._pipeline, ChronosBoltPipeline):
            deciles = self._pipeline.predict_quantiles(targets, **arguments)[0]
        else:
            deciles, _ = self._pipeline.predict_quantiles(
                inputs, **arguments, batch_size=_SERIES_PER_BATCH, cross_learning=False
            )
        return [values.float().cpu().numpy().reshape(step_count, len(_DECILES)) for values in deciles]


def _has_values(values: Floats) -> bool:
    return not np.isnan(values).all()
