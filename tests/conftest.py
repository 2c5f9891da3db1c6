"""Settings that shorten a parallel test run."""

import gc
import os

SLOWEST_MODULES = (
    "test_demo",
    "test_scripts",
    "test_studies",
    "test_replay",
    "test_processes",
    "test_exchange_processes",
)

# The test workers occupy every core, so idle BLAS, OpenMP and polars threads would only spin.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", POLARS_MAX_THREADS="1")
gc.set_threshold(100_000)  # As in the command line; each full collection scans all imported libraries.


def pytest_collection_modifyitems(items):
    """Start the slowest modules first, so that the workers finish at about the same time."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST_MODULES)
