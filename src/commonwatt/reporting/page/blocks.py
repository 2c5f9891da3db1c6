"""The blocks of a page, and the formatting of numbers. `page.html` has each block's markup."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from zoneinfo import ZoneInfo

from commonwatt.core.text import escape_control_characters
from commonwatt.reporting.page.plots import Plot

Tone = Literal["plain", "good", "warn", "bad"]
MISSING_VALUE_TEXT = "\N{EN DASH}"


def format_number(value: float | None, unit: str = "") -> str:
    """Format `value` with three significant digits, or all its integer digits if more. A dash if it is not finite."""
    if value is None or not math.isfinite(value):
        return MISSING_VALUE_TEXT
    decimals = 0 if isinstance(value, int) or not value else min(max(2 - math.floor(math.log10(abs(value))), 0), 6)
    return f"{value:z,.{decimals}f}\N{NO-BREAK SPACE}{unit}".strip()


def format_percent(fraction: float | None, decimals: int = 0, *, signed: bool = False) -> str:
    if fraction is None or not math.isfinite(fraction):
        return MISSING_VALUE_TEXT
    return f"{fraction:{'+' if signed else ''}z.{decimals}%}"


def format_time(time_s: float, timezone: str) -> str:
    """Format a Unix time on the clock of `timezone`, such as `2025-07-28 14:30 CEST` or `2025-07-28 16:30 UTC+04`."""
    local_time = datetime.fromtimestamp(time_s, ZoneInfo(timezone))
    zone = f"{local_time:%Z}"
    return f"{local_time:%Y-%m-%d %H:%M} {zone if zone.isalpha() else 'UTC' + zone}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Note:
    """A highlighted message."""

    headline: str
    text: str = ""
    tone: Tone = "plain"
    linked_choices: Sequence[str] = ()
    """Choices of the page's `Picker`, to which links follow `text`."""

    def __str__(self) -> str:
        return escape_control_characters(f"{self.headline} {self.text}".strip())


@dataclass(frozen=True)
class StatCard:
    """A labeled number in large type."""

    label: str
    value: str
    hint: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class StatCardRow:
    cards: Sequence[StatCard]


@dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = "plain"
    is_picker_link: bool = False
    """Whether a click selects `text` in the page's `Picker`."""
    sort_value: float | None = None
    """The number by which the cell sorts, if that is not the start of `text`."""


def make_time_cell(time_s: int | None, timezone: str, tone: Tone = "plain") -> Cell:
    """Return a cell that shows a Unix time with its zone, and sorts in time order across zones. A dash for None."""
    if time_s is None:
        return Cell(MISSING_VALUE_TEXT, tone)
    return Cell(format_time(time_s, timezone), tone, sort_value=int(time_s))


CellValue = Cell | str | float | None


@dataclass(frozen=True)
class Table:
    """A table that is sortable by each column. A column whose cells all start with a number is right-aligned."""

    columns: Sequence[str]
    rows: Sequence[Sequence[CellValue]]
    caption: str = ""
    stacks_on_phone: bool = False
    """Whether a narrow screen shows each row as a list of labeled values, so that no column is out of view."""

    def to_cells(self) -> list[list[Cell]]:
        return [[_to_cell(value) for value in row] for row in self.rows]


def _to_cell(value: CellValue) -> Cell:
    if isinstance(value, Cell):
        return value
    return Cell(value if isinstance(value, str) else format_number(value))


@dataclass(frozen=True)
class Details:
    """Blocks that are collapsed until the reader clicks `summary`."""

    summary: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Picker:
    """A drop-down list that renders only the blocks of the selected choice. A page can have at most one."""

    label: str
    choices: Mapping[str, Sequence["Block"]]


Block = Text | Note | StatCardRow | Table | Plot | Details | Picker


@dataclass(frozen=True)
class Section:
    """A titled part of a page, which is omitted if `blocks` is empty."""

    title: str
    blocks: Sequence[Block]

    @property
    def anchor(self) -> str:
        """The section's name in the page's address."""
        return re.sub(r"\W+", "-", self.title.lower())
