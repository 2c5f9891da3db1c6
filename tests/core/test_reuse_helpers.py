"""The helpers with which a live forecast avoids repeated work."""

import gc
from itertools import count

import numpy as np
import pytest
from factories import make_series

from commonwatt.core.batch_memo import BatchMemo
from commonwatt.core.copying import replace_fields
from commonwatt.core.garbage_collection import RELAXED_THRESHOLD, relax_garbage_collection


def test_batch_memo_recomputes_for_other_sites_or_arguments():
    a, b, c, compute = BatchMemo(), BatchMemo(), BatchMemo(), count().__next__
    requests = [([a, b], 1), ([a, b], 1), ([a, b], 2), ([a, c], 2), ([c, a], 2), ([a, c], 2), ([a, c], 2)]
    assert [BatchMemo.join(memos).get("x", compute, key) for memos, key in requests] == [0, 0, 1, 2, 3, 4, 4]


def test_copy_recomputes_lazy_properties_and_rejects_unknown_fields():
    earlier, series = make_series(np.ones(3)), make_series(np.ones(5))
    assert series.end_index == 5 and series.is_continuation_of(earlier)
    copy = replace_fields(series, power_kw=np.float32([2, 1, 1, 1, np.nan]))
    assert copy.end_index == 4 and not copy.is_continuation_of(earlier)
    with pytest.raises(TypeError, match="no field 'end_index'"):
        replace_fields(series, end_index=1)


def test_garbage_collection_threshold_is_restored_after_nesting_and_an_error():
    thresholds = gc.get_threshold()
    with pytest.raises(KeyError), relax_garbage_collection():
        with relax_garbage_collection():
            pass
        assert gc.get_threshold() == (max(RELAXED_THRESHOLD, thresholds[0]), *thresholds[1:])
        raise KeyError
    assert gc.get_threshold() == thresholds
