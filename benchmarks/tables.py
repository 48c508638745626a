"""Saved results, and the Markdown formatting that the report and the summaries share."""

import json
import math
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.suites import ACCURATE_OPTAX

Row = dict[str, Any]  # suite, case, and results by contender.
Run = dict[str, Any]  # command, device, versions, rows.


def load_runs(paths: Iterable[pathlib.Path]) -> list[Run]:
    return [json.loads(path.read_text()) for path in paths]


def format_number(x: float) -> str:
    """Three significant digits, without an exponent."""
    if not math.isfinite(x):
        return "-"
    return f"{x:.0f}" if x >= 100 else f"{round(x, 4):.3g}"


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_header(heading: str, columns: Sequence[str]) -> str:
    return f"\n### {heading}\n\n{format_row(columns)}\n{'|---' * len(columns)}|"


def get_metric(row: Row, name: str, field: str = "ms") -> float:
    return row["results"].get(name, {}).get(field, math.nan)


def get_fastest_optax(row: Row) -> str:
    """Returns the name of the fastest accurate optax recipe, or the smallest if none was timed."""
    for field in ("ms", "temp_mb"):
        if names := [name for name in ACCURATE_OPTAX if get_metric(row, name, field) >= 0]:
            return min(names, key=lambda name: get_metric(row, name, field))
    return "optax"
