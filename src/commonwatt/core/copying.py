"""A quick copy of a dataclass."""

from typing import Any, TypeVar

T = TypeVar("T")


def replace_fields(instance: T, **changes: Any) -> T:
    """A quicker `dataclasses.replace`, for a class that has no `__post_init__`. Lazy properties are not copied."""
    copy, field_names = object.__new__(type(instance)), instance.__dataclass_fields__.keys()  # type: ignore[attr-defined]
    values = vars(copy)
    values.update(vars(instance), **changes)
    for name in values.keys() - field_names if len(values) > len(field_names) else ():
        if name in changes:
            raise TypeError(f"{type(instance).__name__} has no field {name!r}.")
        del values[name]
    return copy
