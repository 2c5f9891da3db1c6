"""An optional convolution, then a GRU, LSTM or feed-forward block, then the adapter.

The names of the weights determine the layers, so one function runs every variant.
"""

import math
from collections.abc import Mapping
from datetime import timedelta
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from commonwatt.core.arrays import ADAPTER_PREFIX, Floats, Weights
from commonwatt.model.recurrent import apply_gru, apply_linear
from commonwatt.model.registry import Batch, InputNames, LabeledAxis, LossFunction
from commonwatt.model.window.inputs import CHANNEL_NAMES
from commonwatt.settings import TrainingSettings

OUTPUT_STEP = timedelta(minutes=15)
"""Sites with different steps share weights, so each output has a fixed lead time and a site uses a subset of them."""

_KERNEL_SIZE, _STRIDE = 4, 2
_ADAPTER_HIDDEN_LAYER, _ADAPTER_OUTPUT_LAYER = f"{ADAPTER_PREFIX}hidden", f"{ADAPTER_PREFIX}output"


def count_outputs(settings: TrainingSettings) -> int:
    return math.ceil(settings.horizon / OUTPUT_STEP)


def initialize_weights(settings: TrainingSettings) -> Weights:
    rng, units = np.random.default_rng(settings.seed), settings.hidden_units
    weights: Weights = {}

    def sample_matrix(row_count: int, column_count: int) -> Floats:
        return (rng.uniform(-1, 1, (row_count, column_count)) / np.sqrt(row_count)).astype(np.float32)

    def add_dense_layer(name: str, input_size: int, output_size: int) -> None:
        weights[f"{name}.weight"] = sample_matrix(input_size, output_size)
        weights[f"{name}.bias"] = np.zeros(output_size, np.float32)

    step_count, channel_count = settings.window_steps, len(CHANNEL_NAMES[settings.window_inputs])
    if settings.convolution_channels:
        add_dense_layer("convolution", _KERNEL_SIZE * channel_count, settings.convolution_channels)
        step_count, channel_count = math.ceil(step_count / _STRIDE), settings.convolution_channels
    if settings.cell == "gru":
        add_dense_layer("gru", channel_count, 3 * units)
        weights["gru.gates"], weights["gru.candidate"] = sample_matrix(units, 2 * units), sample_matrix(units, units)
    elif settings.cell == "lstm":
        add_dense_layer("lstm", channel_count, 4 * units)
        weights["lstm.recurrent"] = sample_matrix(units, 4 * units)
        weights["lstm.bias"][2 * units : 3 * units] = 1  # A positive forget gate bias prevents vanishing gradients.
    else:
        add_dense_layer("first", step_count * channel_count, units)
        add_dense_layer("second", units, units)
    if settings.adapter_units:
        add_dense_layer(_ADAPTER_HIDDEN_LAYER, units, settings.adapter_units)
    add_dense_layer(_ADAPTER_OUTPUT_LAYER, settings.adapter_units or units, count_outputs(settings))
    return weights


def label_weight_axes(settings: TrainingSettings, input_names: InputNames) -> dict[str, LabeledAxis]:
    if settings.convolution_channels:
        layer_name, step_count = "convolution", _KERNEL_SIZE
    elif settings.cell in ("gru", "lstm"):
        layer_name, step_count = settings.cell, 1
    else:
        layer_name, step_count = "first", settings.window_steps
    return {f"{layer_name}.weight": LabeledAxis(0, [*product(range(step_count), input_names["windows"])])}


def apply_network(weights: Mapping[str, Any], windows: Array) -> Array:
    """Return scaled power as [window, output], from `windows` [step, window, channel]."""

    def apply_dense(name: str, inputs: Array) -> Array:
        return apply_linear(inputs, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    if "convolution.weight" in weights:
        windows = jax.nn.relu(apply_dense("convolution", _extract_patches(windows)))
    if "gru.weight" in weights:
        hidden = apply_gru(apply_dense("gru", windows), weights["gru.gates"], weights["gru.candidate"])[-1]
    elif "lstm.weight" in weights:
        hidden = _apply_lstm(apply_dense("lstm", windows), weights["lstm.recurrent"])
    else:
        flat_windows = windows.swapaxes(0, 1).reshape(windows.shape[1], -1)
        hidden = jax.nn.relu(apply_dense("second", jax.nn.relu(apply_dense("first", flat_windows))))
    if f"{_ADAPTER_HIDDEN_LAYER}.weight" in weights:
        hidden = jax.nn.relu(apply_dense(_ADAPTER_HIDDEN_LAYER, hidden))
    return apply_dense(_ADAPTER_OUTPUT_LAYER, hidden)


def get_loss_function(settings: TrainingSettings) -> LossFunction:
    return _compute_mean_squared_error


def _compute_mean_squared_error(weights: Mapping[str, Any], batch: Batch) -> Array:
    errors = apply_network(weights, batch["windows"]) - batch["targets"]
    return (batch["mask"] * errors**2).sum() / jnp.maximum(batch["mask"].sum(), 1)


def _extract_patches(windows: Array) -> Array:
    """Return the convolution's inputs as [patch, window, kernel step * channel]. The last patch ends the window."""
    padding_steps = _KERNEL_SIZE - 1 - (len(windows) - 1) % _STRIDE
    padded = jnp.pad(windows, ((padding_steps, 0), (0, 0), (0, 0)))
    start_count = len(padded) - _KERNEL_SIZE + 1
    return jnp.concatenate([padded[shift : start_count + shift : _STRIDE] for shift in range(_KERNEL_SIZE)], axis=2)


def _apply_lstm(projected: Array, recurrent_weights: Array) -> Array:
    """Return the last hidden state [window, units], from the input projection [step, window, 4 * units]."""

    def run_step(carry: tuple[Array, Array], inputs: Array) -> tuple[tuple[Array, Array], None]:
        hidden, cell = carry
        input_gate, output_gate, forget_gate, candidate = jnp.split(inputs + hidden @ recurrent_weights, 4, axis=1)
        cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        return (jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell), None

    zeros = jnp.zeros((projected.shape[1], len(recurrent_weights)))
    return jax.lax.scan(run_step, (zeros, zeros), projected)[0][0]
