"""Text columns with few distinct values."""

import polars as pl

from commonwatt.core.arrays import Ints


def gather_labels(labels: pl.Series, indices: Ints) -> pl.Series:
    """Return `labels.gather(indices)`. Repeating a single label takes a hundredth of that call's overhead."""
    is_constant = len(indices) and (indices == indices[0]).all()
    return labels.new_from_index(int(indices[0]), len(indices)) if is_constant else labels.gather(indices)
