"""Training batches of the default network. All indices are those of the site's grid."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.model.references.network import ANCHORS_PER_SEQUENCE
from commonwatt.model.references.network_inputs import CONTEXT_STEPS, NetworkInputs

MAX_STALENESS_HOURS = 48
"""Training covers origins whose latest reading is up to this old."""
LEADS_PER_ANCHOR = 2
"""The number of leads sampled for each anchor."""
_STALE_FRACTION = 0.08
_MAX_PAIRS_PER_BLOCK = 8192
"""Batches are built in blocks of up to this many pairs, since NumPy's call overhead would dominate a single one."""


@dataclass(frozen=True)
class BatchBuilder:
    inputs: NetworkInputs
    target_kw: Floats
    """The readings to train on, over the whole grid; NaN elsewhere."""

    def sample_batches(
        self, batch_count: int, batch_size: int, horizon_steps: int, rng: np.random.Generator
    ) -> Iterator[dict[str, Floats]]:
        """Yield `batch_count` batches of `batch_size` sequences. Each sequence has an anchor of a sampled target."""
        targets = np.flatnonzero(~np.isnan(self.target_kw))
        # Stratified sampling: each batch spans the history, and the batches together cover it evenly.
        strata = rng.permuted(np.arange(batch_size * batch_count).reshape(batch_size, batch_count), axis=1).T
        sampled_targets = targets[((strata + rng.random(strata.shape)) / strata.size * len(targets)).astype(int)]
        sampled_anchors = sampled_targets - rng.integers(1, horizon_steps + 1, strata.shape)
        starts = (sampled_anchors - rng.integers(0, ANCHORS_PER_SEQUENCE, strata.shape)).clip(CONTEXT_STEPS)

        lead_count, anchor_count = min(LEADS_PER_ANCHOR, horizon_steps), ANCHORS_PER_SEQUENCE * batch_size
        max_stale_steps = MAX_STALENESS_HOURS * 3600 // self.inputs.grid.step_s
        # About half of a PV site's targets are at night, and are not trained on.
        kept_pair_count = lead_count * anchor_count // 2 if self.inputs.history.is_pv_night.any() else None
        batches_per_block = max(_MAX_PAIRS_PER_BLOCK // (kept_pair_count or lead_count * anchor_count), 1)
        for block_starts in np.array_split(starts, -(-batch_count // batches_per_block)):
            leads = rng.integers(1, horizon_steps + 1, (len(block_starts), lead_count, anchor_count))
            leads += (rng.random(leads.shape) < _STALE_FRACTION) * rng.integers(1, max_stale_steps + 1, leads.shape)
            if kept_pair_count:
                yield from self.build_batches(
                    block_starts, *self._select_pairs(block_starts, leads, kept_pair_count, rng)
                )
            else:
                yield from self.build_batches(block_starts, leads)

    def build_batches(self, starts: Ints, leads: Ints, anchor_rows: Ints | None = None) -> Iterator[dict[str, Floats]]:
        """Yield the sequences whose first anchors are `starts` [batch, sequence], with `leads` [batch, lead, anchor].

        `anchor_rows` [batch, anchor] selects among each batch's anchors; by default all of them have leads.
        """
        anchors = (
            _get_anchors(starts) if anchor_rows is None else np.take_along_axis(_get_anchors(starts), anchor_rows, 1)
        )
        flat_anchors, flat_leads = anchors.ravel(), np.concatenate(leads, axis=1)
        forecasts, head_inputs = self.inputs.build_head_inputs(flat_anchors, flat_leads)
        mask = self._is_trainable(flat_anchors, flat_leads)
        scaled_residuals = (self.target_kw[flat_anchors + flat_leads] - forecasts.base_kw) / forecasts.scale_kw
        lead_hours = flat_leads * (self.inputs.grid.step_s / 3600)
        pair_arrays = {name: values[0] for name, values in head_inputs.items()} | {
            "target": np.where(mask, scaled_residuals, 0).ravel(),
            "mask": mask.ravel(),
            "error_scale": (0.85 - 0.45 * np.exp(-lead_hours / 2)).ravel(),
        }
        for index, batch_starts in enumerate(starts):
            _, (sequence,), (state,) = self.inputs.slice_sequences(batch_starts)
            batch = {"sequence": sequence, "state": state}
            for name, values in pair_arrays.items():
                batch_values = values.reshape(*values.shape[:-1], -1, *anchors.shape)[..., index, :]
                batch[name] = batch_values.astype(np.float32, order="C").reshape(*values.shape[:-1], -1)
            yield batch if anchor_rows is None else batch | {"anchor_rows": anchor_rows[index].astype(np.int32)}

    def _select_pairs(self, starts: Ints, leads: Ints, pair_count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """Sample `pair_count` pairs of each batch, trainable ones first. Return their leads and anchor rows."""
        is_trainable = self._is_trainable(_get_anchors(starts)[:, None], leads)
        pairs = np.argsort((rng.random(leads.shape) - is_trainable).reshape(len(leads), -1))[:, :pair_count]
        pairs.sort()
        return np.take_along_axis(leads.reshape(len(leads), -1), pairs, 1)[:, None], pairs % leads.shape[2]

    def _is_trainable(self, anchors: Ints, leads: Ints) -> Bools:
        history = self.inputs.history
        # A forecast is always anchored at a reading, unless the site has none.
        is_valid_anchor = ~np.isnan(history.sites.power_kw[0][anchors]) | (history.history_steps[0][anchors] == 0)
        return is_valid_anchor & ~np.isnan(self.target_kw[anchors + leads])


def _get_anchors(starts: Ints) -> Ints:
    """Return the anchors [batch, anchor] of the sequences `starts`, flattened from [step, sequence]."""
    return (starts[:, None] + np.arange(ANCHORS_PER_SEQUENCE)[:, None]).reshape(len(starts), -1)
