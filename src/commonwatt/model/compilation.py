"""JIT compilation with a persistent cache, so that each function is compiled once per machine.

Importing this module leaves JAX's global configuration unchanged. It is set when a function first runs.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import jax

from commonwatt.core.storage import get_cache_directory

_SMALL_MATRIX_OPTION = "xla_cpu_experimental_ynn_fusion_type", ""
"""Selects Eigen's matrix products, which for a few dozen rows are faster than those of YNNPACK."""


@cache
def configure_jax() -> None:
    """Disable asynchronous dispatch, and enable the compilation cache unless the user has configured one."""
    # Sites already run one thread per core, so asynchronous dispatch would only add overhead.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        # The directory is set last, because a concurrent caller skips this block once it is set.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "jax"))


@cache
def _select_device() -> Any:
    """Return the CPU, unless the user has chosen JAX's platforms."""
    configure_jax()
    return jax.devices(None if jax.config.jax_platforms else "cpu")[0]  # type: ignore[attr-defined]


@cache
def _is_accepted(option: tuple[str, str]) -> bool:
    """Return whether this release of XLA accepts the experimental compiler `option`."""
    try:
        jax.jit(lambda: 0, compiler_options=dict([option]))()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compile_function(function: Callable[..., Any], has_small_matrices: bool = False) -> Callable[..., Any]:
    """Wrap `function` so that it is compiled on its first call."""

    @cache
    def get_compiled_function() -> Callable[..., Any]:
        options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
        if has_small_matrices and _is_accepted(_SMALL_MATRIX_OPTION):
            options.update([_SMALL_MATRIX_OPTION])
        return jax.jit(function, compiler_options=options)

    def call_compiled(*arguments: Any) -> Any:
        device = _select_device()
        # A GPU would otherwise multiply matrices in TF32, which has a 10-bit mantissa.
        precision = nullcontext() if device.platform == "cpu" else jax.default_matmul_precision("float32")
        with jax.default_device(device), precision:
            return get_compiled_function()(*arguments)

    return call_compiled


def copy_to_device(arrays: Any) -> Any:
    """Use in place of `jax.device_put`, which starts the backend and thereby fixes its dispatch mode."""
    with jax.default_device(_select_device()):
        return jax.device_put(arrays)
