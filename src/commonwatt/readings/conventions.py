"""Conventions that a table does not state, such as its date order, and that a short file cannot show.

Schema inference requests each from a `ConventionResolver`, which records the table's evidence. `reconciliation` then
compares that evidence with the site's other files of the same layout, and with the conventions stored in the run.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from commonwatt.core.copying import replace_fields
from commonwatt.core.series import ConventionValue
from commonwatt.readings.io.table import Table
from commonwatt.readings.raw_channels import Assumption

Evidence = TypeVar("Evidence")

FULL_DAY_SPAN_S = 23 * 3600
"""The minimum time from the first to the last timestamp of a table that covers a whole day."""


@dataclass(frozen=True)
class Guess:
    value: Any
    """A `ConventionValue`, or None if there is no evidence."""
    is_conclusive: bool = False
    """Whether the evidence excludes every other value, so that it takes precedence over other files and the run."""
    assumptions: Sequence[Assumption] = ()


class InferenceKey(NamedTuple):
    """Identifies one request for a convention across repeated reads of a source."""

    source: str
    layout_id: str
    site_name: str | None
    """The site's name in the table; None for a convention of the whole table."""
    name: str
    """The name of the convention, for messages. It is a key of the stored format."""


GuessOverrides = Mapping[InferenceKey, Guess]


@dataclass(frozen=True, eq=False)
class Inference:
    key: InferenceKey
    infer: Callable[[list[Any]], Guess]
    """Infers the convention from the evidence of one or more tables."""
    evidence: Any
    own_guess: Guess
    """The result of `infer` for this table alone."""
    applied_guess: Guess
    column_name: str | None


@dataclass(frozen=True)
class ConventionResolver:
    """Resolves the conventions of one table, and appends each request to `inferences`."""

    source: str = ""
    layout_id: str = ""
    overrides: GuessOverrides = field(default_factory=dict)
    inferences: list[Inference] = field(default_factory=list)
    site_name: str | None = None
    name_suffix: str = ""

    @classmethod
    def for_table(cls, table: Table, overrides: GuessOverrides) -> Self:
        """Tables with the same headers in any order have one layout. Its id is a hash, as headers can name sites."""
        headers = "\n".join(sorted(column.normalized_name for column in table.columns))
        return cls(table.source, hashlib.sha256(headers.encode()).hexdigest()[:16], overrides)

    def for_meter(self, site_name: str, meter_name: str | None) -> Self:
        """Return a resolver for the conventions of one meter, with an empty list of `inferences`."""
        name_suffix = f" of meter {meter_name!r}" if meter_name else ""
        return replace_fields(self, inferences=[], site_name=site_name, name_suffix=name_suffix)

    def resolve(
        self, name: str, infer: Callable[[list[Evidence]], Guess], evidence: Evidence, column_name: str | None = None
    ) -> Guess:
        """Return `infer([evidence])` if that is conclusive or `overrides` has no entry for the convention `name`."""
        column_suffix = "" if column_name is None else f" of {column_name!r}"
        key = InferenceKey(self.source, self.layout_id, self.site_name, name + column_suffix + self.name_suffix)
        own_guess = infer([evidence])
        applied_guess = own_guess if own_guess.is_conclusive else self.overrides.get(key, own_guess)
        self.inferences.append(Inference(key, infer, evidence, own_guess, applied_guess, column_name))
        return applied_guess

    def resolve_by_vote(self, name: str, guess: Guess, weight: int = 1, column_name: str | None = None) -> Guess:
        """Like `resolve`, for a convention whose evidence is this table's `guess`, with `weight` votes."""
        return self.resolve(name, _select_majority_guess, (guess, weight), column_name)


def _select_majority_guess(weighted_guesses: list[tuple[Guess, int]]) -> Guess:
    weights: Counter[ConventionValue] = Counter()
    for guess, weight in weighted_guesses:
        if guess.value is not None:
            weights[guess.value] += weight
    return max((guess for guess, _ in weighted_guesses), key=lambda guess: weights.get(guess.value, -1))
