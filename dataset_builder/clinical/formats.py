"""The known layouts of clinical tables and the meaning of their cells, as formats.toml states them."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from w2t_hf.tables import find_column

RULES = tomllib.loads(Path(__file__).with_name("formats.toml").read_text(encoding="utf-8"))
_PLACEHOLDER = re.compile(RULES["placeholders"], re.IGNORECASE)


@dataclass(frozen=True)
class Format:
    name: str
    id: str
    event: str
    time: str
    death_time: str | None = None
    days_per_unit: float = 1
    marks: list[str] = field(default_factory=list)
    fields: dict[str, list[str]] = field(default_factory=dict)
    extra_header_rows: str | None = None


FORMATS = [Format(**entry) for entry in RULES["formats"]]


def detect_format(columns: Collection[str]) -> Format | None:
    return next((known for known in FORMATS if all(find_column(columns, c) for c in (known.id, *known.marks))), None)


def real_values(cells: Collection[str]) -> list[str]:
    """One column's cells, with "" for each placeholder. A lone dash is a result only where "+" is one too."""
    distinct = set(cells)
    missing = {cell for cell in distinct if _PLACEHOLDER.fullmatch(cell)}
    if not any(cell.startswith("+") for cell in distinct):
        missing.update("-\u2013\u2014")
    return ["" if cell in missing else " ".join(cell.split()) for cell in cells]
