"""Renders results as Markdown: `python -m benchmarks.report results.json ...`."""

import argparse
import itertools
import pathlib
import re
from collections.abc import Sequence

from benchmarks.suites import CONTENDER_NAMES
from benchmarks.summaries import summarize_suite
from benchmarks.tables import (
    Row,
    Run,
    format_header,
    format_number,
    format_row,
    get_fastest_optax,
    get_metric,
    load_runs,
)
from benchmarks.timing import Result

LEGEND = "Cells: median ms (temporary MB), time as a multiple of jax_ce's."


def format_title(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"## {run['device']}\n\n`{run['command']}` with {versions}."


def format_suite_header(suite: str, names: Sequence[str]) -> str:
    return format_header(suite, ["case", *names, "jax_ce / floor"])


def format_case_row(row: Row, names: Sequence[str]) -> str:
    cells = [_format_cell(row, name) for name in names]
    return format_row(
        [row["case"], *cells, format_number(get_metric(row, "jax_ce") / get_metric(row, "floor"))]
    )


def _format_cell(row: Row, name: str) -> str:
    result: Result = row["results"].get(name, {})
    parts = []
    if "error" in result:
        parts.append("out of memory" if "out of memory" in result["error"].lower() else "failed")
    if "ms" in result:
        parts.append(format_number(result["ms"]))
    if "temp_mb" in result and name != "floor":
        parts.append(f"({format_number(round(result['temp_mb'], 1))})")
    if (
        name not in ("jax_ce", "floor")
        and (ratio := get_metric(row, name) / get_metric(row, "jax_ce")) > 0
    ):
        parts.append(f"{format_number(ratio)}x")
    if "mismatch" in result:
        parts.append(f"**loss off by {result['mismatch']:.1%}**")
    return " ".join(parts) or "-"


def format_compact_table(rows: Sequence[Row]) -> str:
    """Returns one short line per case, without the columns that have no measurement."""
    columns = [
        "case",
        "ms",
        "/ floor",
        "speedup over optax",
        "over torch.compile",
        "MB / optax's MB",
    ]
    table = []
    for row in rows:
        ms, peer = get_metric(row, "jax_ce"), get_fastest_optax(row)
        speedups = (get_metric(row, name) / ms for name in (peer, "torch_compile"))
        ratios = (round(x, 2) for x in (ms / get_metric(row, "floor"), *speedups))
        sizes = (round(get_metric(row, name, "temp_mb"), 1) for name in ("jax_ce", peer))
        memory = "/".join(map(format_number, sizes))
        table.append([row["case"], *map(format_number, (ms, *ratios)), memory])
    indices = [i for i in range(len(columns)) if any(cells[i].strip("-/") for cells in table)]
    header, *lines = (format_row(cells[i] for i in indices) for cells in (columns, *table))
    return "\n".join([header, "|---" * len(indices) + "|", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=pathlib.Path)
    parser.add_argument("--compact", action="store_true", help="print the short table for the docs")
    parser.add_argument("--filter", default="", metavar="REGEX", help="keep the matching cases")
    args = parser.parse_args()
    for run in load_runs(args.results):
        print(format_title(run), "" if args.compact else f"\n\n{LEGEND}", sep="")
        selected_rows = [row for row in run["rows"] if re.search(args.filter, row["case"])]
        for suite, group in itertools.groupby(selected_rows, lambda row: row["suite"]):
            rows = list(group)
            if args.compact:
                print(f"\n### {suite}\n\n{format_compact_table(rows)}\n")
                continue
            names = [
                name for name in CONTENDER_NAMES if any(name in row["results"] for row in rows)
            ]
            lines = (format_case_row(row, names) for row in rows)
            print(
                format_suite_header(suite, names),
                *lines,
                *summarize_suite(suite, rows),
                "",
                sep="\n",
            )


if __name__ == "__main__":
    main()
