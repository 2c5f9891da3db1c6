"""The type of an injectable clock."""

from collections.abc import Callable
from typing import TypeAlias

Clock: TypeAlias = Callable[[], float]
"""Returns the current time in Unix seconds, as `time.time` does."""
