"""The compiled training step: Adam on one flat weight vector, with FedProx's proximal term."""

from collections.abc import Callable, Iterable
from functools import cache
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from commonwatt.core.arrays import Floats, Weights
from commonwatt.core.weight_layout import WeightLayout
from commonwatt.model.compilation import compile_function, copy_to_device
from commonwatt.model.registry import Batch, LossFunction

_WeightShapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The items of `WeightLayout.shapes`, hashable for use as a cache key."""

DEFAULT_MOMENTUM = 0.9
"""Adam's decay rate for the mean of the gradients."""
_STEP_BUILD_LOCK = Lock()


def run_optimizer_steps(
    loss: LossFunction,
    weights: Weights,
    steps: Iterable[tuple[float, Batch]],
    proximal_mu: float = 0.0,
    momentum: float = DEFAULT_MOMENTUM,
) -> Weights:
    """Return `weights` after one step for each (learning rate, batch) of `steps`, from a new optimizer state."""
    layout = WeightLayout.from_weights(weights)
    with _STEP_BUILD_LOCK:
        apply_step = _build_step_function(loss, tuple(layout.shapes.items()), momentum)
    initial_vector = vector = copy_to_device(layout.flatten(weights))
    state = jax.tree.map(
        lambda spec: copy_to_device(np.zeros(spec.shape, spec.dtype)), _get_optimizer_state_shapes(layout.size)
    )
    for learning_rate, batch in steps:
        vector, state = apply_step(
            vector, state, initial_vector, batch, np.float32(learning_rate), np.float32(proximal_mu)
        )
    return layout.unflatten(np.array(vector))


def _create_optimizer(momentum: float = DEFAULT_MOMENTUM) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(5.0), optax.scale_by_adam(b1=momentum))


@cache
def _get_optimizer_state_shapes(weight_count: int) -> Any:
    return jax.eval_shape(_create_optimizer().init, np.zeros(weight_count, np.float32))


@cache
def _build_step_function(loss: LossFunction, shapes: _WeightShapes, momentum: float) -> Callable[..., Any]:
    layout = WeightLayout(dict(shapes))

    def apply_step(
        vector: Floats, state: Any, initial_vector: Floats, batch: Batch, learning_rate: float, proximal_mu: float
    ) -> Any:
        gradient = jax.grad(lambda vector: loss(layout.unflatten(vector), batch))(vector)
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0) + proximal_mu * (vector - initial_vector)
        direction, state = _create_optimizer(momentum).update(gradient, state)
        return vector - learning_rate * direction, state

    return compile_function(apply_step)
