"""A causal convolution, a GRU, and a head that weights the reference forecasts for each lead.

A *pair* is one lead of one anchor. Pairs are flattened from [lead, anchor].
"""

from collections.abc import Hashable, Mapping
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from commonwatt.core.arrays import ADAPTER_PREFIX, Weights
from commonwatt.model.recurrent import apply_gru, apply_linear
from commonwatt.model.references.feature_names import (
    CONTEXT_NAMES,
    QUANTILE_REFERENCE_NAMES,
    REFERENCE_GROUPS,
    REFERENCE_NAMES,
    SEQUENCE_CHANNEL_NAMES,
    SPREAD_NAMES,
    STATE_NAMES,
)
from commonwatt.model.registry import InputNames, LabeledAxis

WARM_UP_STEPS, ANCHORS_PER_SEQUENCE = 16, 32
"""A sequence has `WARM_UP_STEPS` steps that only initialize the GRU's state. Each later step is an anchor."""

QUANTILE_LEVELS = (0.1, 0.5, 0.9)
KERNEL_SIZE, GRU_UNITS, DENSE_UNITS = 3, 32, 128

_ADAPTER_HIDDEN_LAYER, _ADAPTER_OUTPUT_LAYER = f"{ADAPTER_PREFIX}hidden", f"{ADAPTER_PREFIX}out"
_LAYERS_WITHOUT_BIAS = ("gru.gates", "gru.candidate", "anchor.out")
_PREDICTOR_COUNT = len(REFERENCE_NAMES) + len(REFERENCE_GROUPS)
_MEAN_COEFFICIENT_COUNT = _PREDICTOR_COUNT + 2  # The ridge forecast and an intercept.
_QUANTILE_COEFFICIENT_COUNT = len(SPREAD_NAMES) + len(QUANTILE_REFERENCE_NAMES) + 3  # Mean, ridge error and intercept.

Arrays = Mapping[str, Array]


def get_weight_shapes() -> dict[str, tuple[int, ...]]:
    output_count = _MEAN_COEFFICIENT_COUNT + len(QUANTILE_LEVELS) * _QUANTILE_COEFFICIENT_COUNT
    shapes: dict[str, tuple[int, ...]] = {
        "convolution": (KERNEL_SIZE * len(SEQUENCE_CHANNEL_NAMES), GRU_UNITS),
        "gru.input": (GRU_UNITS, 3 * GRU_UNITS),
        "gru.gates": (GRU_UNITS, 2 * GRU_UNITS),
        "gru.candidate": (GRU_UNITS, GRU_UNITS),
        "anchor": (GRU_UNITS + len(STATE_NAMES), DENSE_UNITS),
        "anchor.out": (DENSE_UNITS, DENSE_UNITS),
        "pair": (_PREDICTOR_COUNT + 1 + len(CONTEXT_NAMES), DENSE_UNITS),
        "mixing": (DENSE_UNITS, DENSE_UNITS),
        _ADAPTER_HIDDEN_LAYER: (DENSE_UNITS, DENSE_UNITS),
        _ADAPTER_OUTPUT_LAYER: (DENSE_UNITS, output_count),
    }
    return shapes | {f"{name}.bias": shape[1:] for name, shape in shapes.items() if name not in _LAYERS_WITHOUT_BIAS}


def sample_random_weights(rng: np.random.Generator) -> Weights:
    """Sample initial weights. The output layer is zero, so the initial mean equals the ridge forecast."""
    weights = {
        name: rng.normal(0, shape[0] ** -0.5, shape) if len(shape) > 1 else np.zeros(shape)
        for name, shape in get_weight_shapes().items()
    }
    weights[_ADAPTER_OUTPUT_LAYER] *= 0
    return {name: values.astype(np.float32) for name, values in weights.items()}


def label_weight_axes(input_names: InputNames) -> dict[str, LabeledAxis]:
    """The order of the labels is that of the concatenations in `encode_anchors` and `apply_head`."""

    def get_labels(*array_names: str) -> list[Hashable]:
        return [(array_name, name) for array_name in array_names for name in input_names[array_name]]

    predictors = get_labels("references", "ridge")
    quantile_terms = [*get_labels("spreads"), *QUANTILE_REFERENCE_NAMES, "mean", "ridge_error", "intercept"]
    outputs = [*predictors, "ridge_forecast", "intercept", *product(QUANTILE_LEVELS, quantile_terms)]
    return {
        "convolution": LabeledAxis(0, [*product(range(KERNEL_SIZE), input_names["sequence"])]),
        "anchor": LabeledAxis(0, [*range(GRU_UNITS), *input_names["state"]]),
        "pair": LabeledAxis(0, [*predictors, "ridge_forecast", *get_labels("context")]),
        _ADAPTER_OUTPUT_LAYER: LabeledAxis(1, outputs),
        f"{_ADAPTER_OUTPUT_LAYER}.bias": LabeledAxis(0, outputs),
    }


def _apply_dense(weights: Arrays, layer_name: str, inputs: Array) -> Array:
    return apply_linear(inputs, weights[layer_name]) + weights[f"{layer_name}.bias"]


def encode_anchors(weights: Arrays, sequence: Array, state: Array, anchor_rows: Array | None = None) -> Array:
    """Return each anchor's embedding as [anchor, DENSE_UNITS]. Anchors are flattened from [step, sequence].

    `sequence` is [step, sequence, channel], from `KERNEL_SIZE - 1` steps before the warm-up. `state` is
    [anchor, feature]. `anchor_rows` selects anchors; by default all are encoded.
    """
    step_count = WARM_UP_STEPS + ANCHORS_PER_SEQUENCE
    patches = jnp.concatenate([sequence[shift : shift + step_count] for shift in range(KERNEL_SIZE)], axis=2)
    convolved = jax.nn.relu(_apply_dense(weights, "convolution", patches.reshape(-1, patches.shape[2])))
    projected = _apply_dense(weights, "gru.input", convolved).reshape(step_count, -1, 3 * GRU_UNITS)
    gru_states = apply_gru(projected, weights["gru.gates"], weights["gru.candidate"])
    anchor_features = jnp.concatenate([gru_states[WARM_UP_STEPS:].reshape(-1, GRU_UNITS), state], axis=1)
    if anchor_rows is not None:
        anchor_features = anchor_features[anchor_rows]
    return apply_linear(jax.nn.relu(_apply_dense(weights, "anchor", anchor_features)), weights["anchor.out"])


def _compress_range(x: Array) -> Array:
    return x * jax.lax.rsqrt(1 + 0.25 * jnp.abs(x) + 0.02 * x * x)


def apply_head(weights: Arrays, embeddings: Array, inputs: Arrays) -> Array:
    """Return the scaled residual's mean and quantiles as [4, pair]. The last axis of each of `inputs` is the pair."""
    ridge_forecast, ridge_error, spreads = inputs["ridge"].sum(0), inputs["ridge_error"], inputs["spreads"]
    predictors = jnp.concatenate([inputs["references"], 2 * inputs["ridge"]])
    # The same residual is more significant at a time of day with little variation.
    local_scale = 0.1 + (spreads[SPREAD_NAMES.index("profile_std")] + spreads[SPREAD_NAMES.index("noise_24h")]) / 3
    features = jnp.concatenate(
        [
            _compress_range(predictors / local_scale),
            _compress_range(ridge_forecast / local_scale)[None],
            inputs["context"],
        ]
    )
    hidden = _apply_dense(weights, "pair", features.T).reshape(-1, *embeddings.shape) + embeddings
    hidden = jax.nn.relu(hidden).reshape(-1, DENSE_UNITS)
    for layer_name in ("mixing", _ADAPTER_HIDDEN_LAYER):
        hidden = hidden + jax.nn.relu(_apply_dense(weights, layer_name, hidden))
    coefficients = 0.1 * _apply_dense(weights, _ADAPTER_OUTPUT_LAYER, hidden).T  # [coefficient, pair]

    intercept = jnp.ones_like(ridge_forecast)[None]
    mean_terms = jnp.concatenate([predictors, 3 * ridge_forecast[None], intercept])
    mean = ridge_forecast + (coefficients[:_MEAN_COEFFICIENT_COUNT] * mean_terms).sum(0)

    # With separate coefficients, PV's upper quantile can follow the envelope while the lower one tends to zero.
    quantile_terms = jnp.concatenate(
        [
            spreads,
            *(predictors[REFERENCE_NAMES.index(name)][None] for name in QUANTILE_REFERENCE_NAMES),
            jax.lax.stop_gradient(mean)[None],
            2 * ridge_error[None],
            intercept,
        ]
    )
    quantile_coefficients = coefficients[_MEAN_COEFFICIENT_COUNT:].reshape(
        len(QUANTILE_LEVELS), _QUANTILE_COEFFICIENT_COUNT, -1
    )
    offsets = (quantile_coefficients * quantile_terms).sum(1)  # [quantile, pair]
    return jnp.concatenate([mean[None], mean + offsets + jnp.array([-1.0, 0.0, 1.0])[:, None] * ridge_error])


def compute_loss(weights: Arrays, batch: Arrays) -> Array:
    """Return the pseudo-Huber loss of the mean plus the pinball loss of the quantiles, over unmasked pairs."""
    embeddings = encode_anchors(weights, batch["sequence"], batch["state"], batch.get("anchor_rows"))
    errors = batch["target"] - apply_head(weights, embeddings, batch)  # [4, pair]
    error_scale, levels = batch["error_scale"], jnp.array(QUANTILE_LEVELS)[:, None]
    huber_loss = 64 * (jnp.sqrt(1 + (errors[0] / error_scale / 8) ** 2) - 1)
    pinball_loss = jnp.maximum(levels * errors[1:], (levels - 1) * errors[1:]).sum(0) / error_scale
    return (batch["mask"] * (huber_loss + 0.7 * pinball_loss)).sum() / (batch["mask"].sum() + 1)
