"""The text after a suite's table: failures, the sweep's goals and the growth in time."""

import dataclasses
from collections.abc import Iterator, Sequence

from benchmarks.case import Case
from benchmarks.suites import CONTENDERS
from benchmarks.tables import (
    Row,
    format_header,
    format_number,
    format_row,
    get_fastest_optax,
    get_metric,
)


def summarize_suite(suite: str, rows: Sequence[Row]) -> Iterator[str]:
    """Yields the suite's failures, and the sweep's ranking or the growth."""
    failures: dict[tuple[str, str], str] = {}
    for row in rows:
        for name, result in row["results"].items():
            if "error" in result:
                failures.setdefault((name, result["error"].splitlines()[0][:200]), row["case"])
    for (name, error), case in failures.items():
        yield f"\n{name} failed, first on `{case}`: {error}"
    if suite == "sweep":
        yield from _rank_cells(rows)
    if suite == "scaling":
        yield from _summarize_growth(rows)


def _rank_cells(rows: Sequence[Row]) -> Iterator[str]:
    """Yields the cells by time relative to the fastest accurate optax recipe, then the goals."""
    ranked, within_compile_limit = [], []
    for row in rows:
        case, peer = Case.parse(row["case"]), get_fastest_optax(row)
        ms = get_metric(row, "jax_ce")
        if not (ratio := ms / get_metric(row, peer)) > 0:
            continue
        seconds, peer_seconds = (get_metric(row, name, "compile_s") for name in ("jax_ce", peer))
        compile_cell = (
            f"{format_number(round(seconds, 2))} / {format_number(round(peer_seconds, 2))}"
        )
        limit = peer_seconds + 1 if case.is_fused else 2 * peer_seconds
        if seconds > 0 and limit > 0:
            within_compile_limit.append(seconds <= limit)
        memory = round(get_metric(row, "jax_ce", "temp_mb") / case.logits_mb, 2)
        cells = [
            row["case"],
            *map(format_number, (ms, ratio, ms / get_metric(row, "floor"), memory)),
            f"**{compile_cell}**" if seconds > limit else compile_cell,
        ]
        ranked.append((ratio, row["case"], format_row(cells)))
    if not ranked:
        return
    ranked.sort(reverse=True)
    columns = ["case", "ms", "/ optax", "/ floor", "temporary / logits", "compile s / optax"]
    yield format_header("jax_ce by time relative to the fastest accurate optax recipe", columns)
    yield from (text for *_, text in ranked)
    slow_count = sum(ratio > 1.05 for ratio, *_ in ranked)
    yield format_header("Goals", ["goal", "target", "result"])
    for cells in (
        ["Cells more than 5% slower than optax", "at most 5%", f"{slow_count} of {len(ranked)}"],
        ["Worst ratio", "at most 1.25", f"{format_number(ranked[0][0])} (`{ranked[0][1]}`)"],
        [
            "Compile time within 2 times optax's (fused functions: 1 s more)",
            "all",
            f"{sum(within_compile_limit)} of {len(within_compile_limit)}",
        ],
        ["Cells not compared (failed or not timed)", "0", str(len(rows) - len(ranked))],
    ):
        yield format_row(cells)


def _summarize_growth(rows: Sequence[Row]) -> Iterator[str]:
    names, by_case = CONTENDERS["scaling"], {Case.parse(row["case"]): row for row in rows}
    yield format_header("Growth in time", ["case", "ten times the", *names])
    for case, row in by_case.items():
        row_count, classes = case.shape
        for dimension, shape in (
            ("rows", (10 * row_count, classes)),
            ("classes", (row_count, 10 * classes)),
        ):
            if larger := by_case.get(dataclasses.replace(case, shape=shape)):
                ratios = (
                    format_number(get_metric(larger, name) / get_metric(row, name))
                    for name in names
                )
                yield format_row([row["case"], dimension, *ratios])
