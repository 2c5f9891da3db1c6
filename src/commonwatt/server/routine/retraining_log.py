"""The outcomes of the service's retrainings. The class and field names are public, in `/openapi.json`."""

from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.routine.state import read_state, write_state

MAX_LOGGED_RETRAININGS = 100
_STATE_KEY = "retrainings"
_ADOPTION_STATE_KEY = "adoption"


class Retraining(BaseModel):
    started_at: AwareDatetime
    outcome: Literal["adopted", "rejected", "skipped", "failed"]
    detail: str
    shared_weights: Literal["retrained", "kept"] | None = Field(
        default=None, description="Kept: only the sites' private models were fitted again."
    )
    rmse_ratio: float | None = Field(
        default=None, description="The new run's RMSE over the current one's; a geometric mean."
    )
    compared_sites: int = 0
    compared_from: AwareDatetime | None = Field(default=None, description="Neither run was trained on later readings.")
    compared_until: AwareDatetime | None = None


def read_retrainings(store: ReadingsStore) -> list[Retraining]:
    """Return the latest retrainings, newest first."""
    return [Retraining.model_validate(fields) for fields in read_state(store, _STATE_KEY, [])]


def append_retraining(store: ReadingsStore, retraining: Retraining) -> None:
    entries = [retraining.model_dump(mode="json"), *read_state(store, _STATE_KEY, [])]
    write_state(store, _STATE_KEY, entries[:MAX_LOGGED_RETRAININGS])


def record_pending_adoption(store: ReadingsStore, retraining: Retraining, trained_until_s: int) -> None:
    """Call this before saving the new run, whose training period ends at `trained_until_s`."""
    write_state(store, _ADOPTION_STATE_KEY, (retraining.model_dump(mode="json"), trained_until_s))


def recover_adoption(store: ReadingsStore, trained_until_s: int) -> None:
    """Log the adoption of the current run, if the service was killed between saving that run and logging it."""
    fields, adopted_until_s = read_state(store, _ADOPTION_STATE_KEY, (None, None))
    if adopted_until_s == trained_until_s:
        adoption = Retraining.model_validate(fields)
        if all(entry.started_at < adoption.started_at for entry in read_retrainings(store)):
            append_retraining(store, adoption)
