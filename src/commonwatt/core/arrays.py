"""Array types and indexing shared by all layers."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Bools = NDArray[np.bool_]

Weights = dict[str, Floats]
"""A network's float32 arrays by name. Names that start with `ADAPTER_PREFIX` belong to the site's adapter."""

ADAPTER_PREFIX = "adapter."


def take_or_nan(values: Floats, indices: Ints) -> Floats:
    """Return `values[indices]`, with NaN for indices that are negative or past the end."""
    return np.append(values, np.float32(np.nan))[indices.clip(-1, len(values))]
