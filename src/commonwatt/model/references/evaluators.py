"""The compiled network, in calls of a few fixed shapes so that little is compiled."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from commonwatt.core.arrays import Floats, Ints, Weights
from commonwatt.core.parallel import start_in_background
from commonwatt.core.weight_layout import WeightLayout
from commonwatt.model.compilation import compile_function, copy_to_device
from commonwatt.model.references import network
from commonwatt.model.references.network_inputs import NetworkInputs

OUTPUT_COUNT = 1 + len(network.QUANTILE_LEVELS)
_PAIRS_PER_BLOCK = 256
"""XLA evaluates so small a block within the CPU's cache, which halves the head's CPU time."""
_SEQUENCES_PER_ENCODING = 16
_SITES_PER_CALL, _MEMBERS_PER_SITE = 64, 4
_MIN_COMMON_SITE_COUNT = 24
_PAIRS_PER_DAY_AHEAD = 48
_ALIGNMENT_BYTES = 64


def _apply_head(weights: Any, embeddings: Any, rows: Any, inputs: Mapping[str, Any], pair_count: Any) -> Any:
    """Evaluate only the blocks that hold the first `pair_count` pairs."""

    def apply_block(block: Any, outputs: Any) -> Any:
        start = block * _PAIRS_PER_BLOCK
        block_rows, block_inputs = jax.tree.map(
            lambda values: jax.lax.dynamic_slice_in_dim(values, start, _PAIRS_PER_BLOCK, -1), (rows, inputs)
        )
        block_outputs = network.apply_head(weights, embeddings[block_rows], block_inputs)
        return jax.lax.dynamic_update_slice_in_dim(outputs, block_outputs, start, -1)

    outputs = jnp.zeros((OUTPUT_COUNT, len(rows)), jnp.float32)
    return jax.lax.fori_loop(0, -(-pair_count // _PAIRS_PER_BLOCK), apply_block, outputs)


def _apply_networks(vectors: Sequence[Any], stacked_inputs: Any, row: Any, sites: Any, edges: Any) -> Any:
    """Return [task, 4, pair] at the anchor `row` of the sequences of `sites` [task].

    The tasks from `edges[i]` to `edges[i + 1]` use the weights `vectors[i]`.
    """

    def apply_member(index: Any, outputs: Any) -> Any:
        vector = jax.lax.switch(index, [partial(lambda vector: vector, vector) for vector in vectors])
        weights: Any = _get_layout().unflatten(vector)

        def apply_to_site(task: Any, outputs: Any) -> Any:
            sequence, state, inputs = jax.tree.map(lambda values: values[sites[task]], stacked_inputs)
            embedding = network.encode_anchors(weights, sequence, state, row[None])
            return outputs.at[task].set(network.apply_head(weights, embedding, inputs))

        return jax.lax.fori_loop(edges[index], edges[index + 1], apply_to_site, outputs)

    outputs = jnp.zeros((len(sites), OUTPUT_COUNT, stacked_inputs[2]["ridge_error"].shape[-1]), jnp.float32)
    return jax.lax.fori_loop(0, jnp.count_nonzero(jnp.diff(edges)), apply_member, outputs)


def _apply_common_network(weights: Any, stacked_inputs: Any, row: Any, site_count: Any) -> Any:
    """Like `_apply_networks` for the first `site_count` sites, in half the time since the encoder takes all at once."""
    sequences, states, head_inputs = stacked_inputs
    anchor_rows = row * len(states) + jnp.arange(len(states))
    states = states.swapaxes(0, 1).reshape(-1, states.shape[-1])
    embeddings = network.encode_anchors(weights, sequences[:, :, 0].swapaxes(0, 1), states, anchor_rows)

    def apply_to_site(site: Any, outputs: Any) -> Any:
        inputs = jax.tree.map(lambda values: values[site], head_inputs)
        return outputs.at[site].set(network.apply_head(weights, embeddings[site][None], inputs))

    outputs = jnp.zeros((len(embeddings), OUTPUT_COUNT, head_inputs["ridge_error"].shape[-1]), jnp.float32)
    return jax.lax.fori_loop(0, site_count, apply_to_site, outputs)


@cache
def _get_layout() -> WeightLayout:
    return WeightLayout(network.get_weight_shapes())


_compiled_encoder = compile_function(network.encode_anchors)
_compiled_head = compile_function(_apply_head, has_small_matrices=True)
_compiled_common_network = compile_function(_apply_common_network, has_small_matrices=True)
_compiled_networks = compile_function(_apply_networks, has_small_matrices=True)


class SequenceEvaluator:
    """Encodes all anchors of the sequences from `starts` once, and applies the head to any of them."""

    sequences_per_call, pairs_per_call = 4 * _SEQUENCES_PER_ENCODING, 65 * _PAIRS_PER_BLOCK
    """A power of two of pairs would cause cache conflicts."""

    def __init__(self, members_by_site: Sequence[Sequence[Weights]], inputs: NetworkInputs, starts: Ints) -> None:
        self._members_by_site = members_by_site
        shape = network.ANCHORS_PER_SEQUENCE, self.sequences_per_call, network.DENSE_UNITS
        self._embeddings_by_site = [[_allocate_aligned(shape) for _ in members] for members in members_by_site]
        for first in range(0, len(starts), _SEQUENCES_PER_ENCODING):
            columns = slice(first, first + _SEQUENCES_PER_ENCODING)
            _, sequences, states = inputs.slice_sequences(np.resize(starts[columns], _SEQUENCES_PER_ENCODING))
            for site, members in enumerate(members_by_site):
                for weights, embeddings in zip(members, self._embeddings_by_site[site], strict=True):
                    encoded = np.asarray(_compiled_encoder(weights, sequences[site], states[site]))
                    embeddings[:, columns] = encoded.reshape(len(embeddings), -1, shape[-1])

    def start(self, pair_rows: Ints, head_inputs: Mapping[str, Floats]) -> Callable[[], Floats]:
        """Return a function that gives [site, member, 4, pair] for the pairs whose embeddings are at `pair_rows`."""
        outputs = _allocate_outputs(self._members_by_site, len(pair_rows))
        padded_rows = _pad_blocks(pair_rows, self.pairs_per_call)
        for site, members in enumerate(self._members_by_site):
            inputs = {name: _pad_blocks(values[site], self.pairs_per_call) for name, values in head_inputs.items()}
            for member, (weights, embeddings) in enumerate(zip(members, self._embeddings_by_site[site], strict=True)):
                results = _compiled_head(
                    weights, embeddings.reshape(-1, network.DENSE_UNITS), padded_rows, inputs, len(pair_rows)
                )
                outputs[site, member] = np.asarray(results)[:, : len(pair_rows)]
        return lambda: outputs


class SingleAnchorEvaluator:
    """Like `SequenceEvaluator`, with one call for many sites, which runs on another core."""

    sequences_per_call, pairs_per_call = 1, 2 * _PAIRS_PER_DAY_AHEAD

    def __init__(self, members_by_site: Sequence[Sequence[Weights]], inputs: NetworkInputs, starts: Ints) -> None:
        self._members_by_site = members_by_site
        _, self._sequences, self._states = inputs.slice_sequences(starts)

    def start(self, pair_rows: Ints, head_inputs: Mapping[str, Floats]) -> Callable[[], Floats]:
        pair_count, started_blocks = len(pair_rows), []
        padded_pair_count = -(-pair_count // _PAIRS_PER_DAY_AHEAD) * _PAIRS_PER_DAY_AHEAD
        for start in range(0, len(self._members_by_site), _SITES_PER_CALL):
            sites = slice(start, start + _SITES_PER_CALL)
            inputs = (
                *(_pad_aligned(x[sites], [_SITES_PER_CALL, *x.shape[1:]]) for x in (self._sequences, self._states)),
                {
                    name: _pad_aligned(values[sites], [_SITES_PER_CALL, *values.shape[1:-1], padded_pair_count])
                    for name, values in head_inputs.items()
                },
            )
            evaluate = partial(_run_calls, _plan_calls(self._members_by_site[sites], inputs, pair_rows[0]))
            started_blocks.append((sites, start_in_background(evaluate) if len(self._sequences) > 1 else evaluate))

        def collect_outputs() -> Floats:
            outputs = _allocate_outputs(self._members_by_site, pair_count)
            for sites, wait_for_results in started_blocks:
                for call, results in wait_for_results():
                    outputs[sites][call.sites, call.members] = results[call.result_rows, :, :pair_count]
            return outputs

        return collect_outputs


class _Call(NamedTuple):
    """`evaluate` gives the output of each of `members` of `sites` at `result_rows`."""

    sites: Ints
    members: Ints
    result_rows: Ints
    evaluate: Callable[[], Any]


def _plan_calls(members_by_site: Sequence[Sequence[Weights]], inputs: Any, row: int) -> list[_Call]:
    """Return a call for each member that many sites have in common, and as few as possible for all others."""
    tasks_by_id, calls, groups = defaultdict(list), [], []
    for site, members in enumerate(members_by_site):
        for member, weights in enumerate(members):
            tasks_by_id[id(weights)].append((site, member))
    for tasks in tasks_by_id.values():
        weights = members_by_site[tasks[0][0]][tasks[0][1]]
        if len(tasks) < _MIN_COMMON_SITE_COUNT:
            groups.append((_get_layout().get_vector(weights), tasks))
            continue
        sites, member_indices = np.transpose(tasks)
        evaluate = partial(_compiled_common_network, weights, inputs, row, len(members_by_site))
        calls.append(_Call(sites, member_indices, sites, evaluate))
    vector_count = _SITES_PER_CALL + _MEMBERS_PER_SITE
    task_count = _SITES_PER_CALL * max(_MEMBERS_PER_SITE, *map(len, members_by_site))
    for start in range(0, len(groups), vector_count):
        vectors, task_lists = zip(*groups[start : start + vector_count], strict=True)
        padding = (copy_to_device(vectors[-1]),) * (vector_count - len(vectors))
        sites, member_indices = np.transpose(list(chain(*task_lists)))
        edges = np.cumsum([0, *map(len, task_lists), *[0] * len(padding)])
        evaluate = partial(_compiled_networks, vectors + padding, inputs, row, _pad_aligned(sites, [task_count]), edges)
        calls.append(_Call(sites, member_indices, np.arange(len(sites)), evaluate))
    return calls


def _run_calls(calls: Sequence[_Call]) -> list[tuple[_Call, Floats]]:
    return [(call, np.asarray(call.evaluate())) for call in calls]


def _allocate_outputs(members_by_site: Sequence[Sequence[Weights]], pair_count: int) -> Floats:
    return np.zeros((len(members_by_site), max(map(len, members_by_site)), OUTPUT_COUNT, pair_count), np.float32)


def _allocate_aligned(shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return an uninitialized array that is aligned in memory, so that JAX does not copy it."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size_bytes + _ALIGNMENT_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT_BYTES :][:size_bytes].view(dtype).reshape(shape)


def _pad_aligned(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return `values` with the first and the last axis padded with zeros to `shape`."""
    padded = _allocate_aligned(shape, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    padded[len(values) :] = padded[..., values.shape[-1] :] = 0
    return padded


def _pad_blocks(values: np.ndarray, pair_count: int) -> np.ndarray:
    """Return `values` with `pair_count` entries on the last axis. Blocks without a value are uninitialized."""
    padded, count = _allocate_aligned([*values.shape[:-1], pair_count], values.dtype), values.shape[-1]
    padded[..., :count], padded[..., count : count + _PAIRS_PER_BLOCK] = values, 0
    return padded
