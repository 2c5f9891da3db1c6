"""Forecasts from `NetworkInputs`, for any anchors and leads."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from commonwatt.core.array_operations import take_steps
from commonwatt.core.arrays import Bools, Floats, Ints, Weights
from commonwatt.model.references.evaluators import OUTPUT_COUNT, SequenceEvaluator, SingleAnchorEvaluator
from commonwatt.model.references.network_inputs import NetworkInputs


def start_forecasts(
    inputs: NetworkInputs, members_by_site: Sequence[Sequence[Weights]], anchors: Ints, leads: Ints, origins: Ints
) -> Callable[[int], Floats]:
    """Start `SiteDataset.predict` at grid indices. Return a function that waits for the result of one site."""
    evaluator_type = SingleAnchorEvaluator if len(anchors) == 1 else SequenceEvaluator
    sequences_per_call, calls = evaluator_type.sequences_per_call, []

    # The encoder runs on chunks of sequences. A row is an index into `anchors`.
    index_in_sequence = inputs.get_index_in_sequence(anchors)
    starts, sequence_ids = np.unique(anchors - index_in_sequence, return_inverse=True)
    embedding_rows = (index_in_sequence * sequences_per_call + sequence_ids % sequences_per_call).astype(np.int32)
    sorted_rows = np.argsort(sequence_ids, kind="stable")
    chunk_starts = np.arange(0, len(starts), sequences_per_call)
    rows_by_chunk = np.split(sorted_rows, np.searchsorted(sequence_ids[sorted_rows], chunk_starts[1:]))
    for chunk_start, chunk_rows in zip(chunk_starts, rows_by_chunk, strict=True):
        evaluator = evaluator_type(members_by_site, inputs, starts[chunk_start : chunk_start + sequences_per_call])

        # The head skips PV targets at night, which stay zero.
        is_pv_night = take_steps(inputs.history.is_pv_night, anchors[chunk_rows, None] + leads[chunk_rows])
        for rows_in_chunk, columns in _split_pairs(~np.logical_and.reduce(is_pv_night), evaluator.pairs_per_call):
            rows, is_day = chunk_rows[rows_in_chunk], ~is_pv_night[:, rows_in_chunk, columns]
            forecasts, head_inputs = inputs.build_head_inputs(anchors[rows], leads[rows, columns], origins[rows])
            base_kw, scale_kw = ((values * is_day)[:, None, None] for values in (forecasts.base_kw, forecasts.scale_kw))
            wait_for_residuals = evaluator.start(np.tile(embedding_rows[rows], len(columns)), head_inputs)
            calls.append((rows, columns, base_kw, scale_kw, wait_for_residuals))

    @cache
    def collect_results_kw() -> Floats:
        member_counts = len(members_by_site), max(map(len, members_by_site))
        results_kw = np.zeros((*member_counts, *leads.shape, OUTPUT_COUNT), np.float32)
        for rows, columns, base_kw, scale_kw, wait_for_residuals in calls:
            residuals = wait_for_residuals().reshape(*member_counts, -1, len(columns), len(rows))
            results_kw[:, :, rows, columns] = np.moveaxis(base_kw + residuals * scale_kw, 2, -1)
        return results_kw

    return lambda site: collect_results_kw()[site, : len(members_by_site[site])]


def _split_pairs(is_selected: Bools, max_pair_count: int) -> Iterator[tuple[Ints, Ints]]:
    """Yield indices of the pairs that `is_selected` [anchor, lead], which broadcast to [lead, anchor].

    If all are selected, several leads share each anchor, so that its features are gathered only once.
    """
    anchor_count, lead_count = is_selected.shape
    if is_selected.all() and (leads_per_call := max_pair_count // anchor_count):
        for start in range(0, lead_count, leads_per_call):
            yield np.arange(anchor_count), np.arange(start, min(start + leads_per_call, lead_count))[:, None]
    else:
        rows, columns = np.nonzero(is_selected)
        for start in range(0, len(rows), max_pair_count):
            yield rows[start : start + max_pair_count], columns[None, start : start + max_pair_count]
