"""Import of code that a user names in an option. Never pass it a name from a run or a message."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any


def import_object(reference: str) -> Any:
    """Return the object that `reference` names as `MODULE:NAME` or `FILE.py:NAME`."""
    source, _, name = reference.rpartition(":")
    if not source.endswith(".py"):
        return pkgutil.resolve_name(reference)
    spec = importlib.util.spec_from_file_location(f"commonwatt_user_{Path(source).stem}", source)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)
