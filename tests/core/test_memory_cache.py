from commonwatt.core import memory_cache
from commonwatt.core.memory_cache import MemoryCache

ENTRY_BYTES = 10**6


def test_a_cycle_beyond_the_size_keeps_its_first_entries_until_they_expire(monkeypatch):
    cache, time_s = MemoryCache(2.5 * ENTRY_BYTES), [0]
    monkeypatch.setattr(memory_cache.time, "monotonic", lambda: time_s[0])
    for key in "abc":
        cache.put(key, key.upper(), ENTRY_BYTES)
    assert [cache.get(key) for key in "abc"] == ["A", "B", None]
    time_s[0] = 5000
    cache.get("a")
    time_s[0] = 10_000
    cache.put("c", "C", ENTRY_BYTES)
    assert [cache.get(key) for key in "abc"] == ["A", None, "C"]
