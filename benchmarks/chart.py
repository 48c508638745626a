"""Draws time and memory against the peers: `python -m benchmarks.chart results.json ...`."""

import argparse
import pathlib
import re
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.case import Case
from benchmarks.timing import Result

DEFAULT_PATTERNS = (
    r"^loss \d+x128256 bf16 grad$",
    r"^head \S+ \w+ grad hidden=\d+( tied)?$",
    r"^head \S+ \w+ grad hidden=\d+ ignored=50( tied)?$",
)
LABELS = {
    "jax_ce": "jax_ce",
    "optax": "optax",
    "optax_raw": "optax, 16-bit logits",
    "torch_compile": "torch.compile",
}
Panel = tuple[str, Case, dict[str, Result]]


def select_panels(runs: Sequence[tables.Run], patterns: Sequence[str]) -> list[Panel]:
    """Returns the first case for each pattern, on the first accelerator or else the first CPU.

    Later runs on that device add missing peers. "optax" is the fastest accurate recipe.
    """
    device = min((run["device"] for run in runs), key=lambda name: " CPU, " in name)
    cases: dict[str, dict[str, Result]] = {}
    for row in (row for run in runs if run["device"] == device for row in run["rows"]):
        merged = cases.setdefault(row["case"], {})
        for name, result in row["results"].items():
            if "ms" not in merged.get(name, {}):
                merged[name] = result
    panels = []
    for pattern in patterns:
        if line := next((line for line in cases if re.search(pattern, line)), None):
            results = cases[line]
            if (peer := tables.get_fastest_optax({"results": results})) in results:
                results = results | {"optax": results[peer]}
            panels.append((device, Case.parse(line), results))
    return panels


def draw_figure(panels: Sequence[Panel]) -> Figure:
    heights = [len(LABELS.keys() & results) + 2.5 for *_, results in panels]
    figure = Figure(figsize=(9, 0.27 * sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for subfigure, (device, case, results) in zip(subfigures, panels, strict=True):
        subfigure.suptitle(
            f"{device}: {_describe_case(case)}", x=0.01, ha="left", size=10, weight="bold"
        )
        names = [name for name in LABELS if name in results]
        names.sort(key=lambda name: results[name].get("ms", float("inf")))
        time, memory = subfigure.subplots(1, 2, sharey=True)
        _draw_bars(time, {name: results[name] for name in names}, "ms", "ms")
        _draw_bars(memory, {name: results[name] for name in names}, "temp_mb", "MB temporary")
        time.invert_yaxis()
        # Padded to one width in a fixed-width font, so that the panels align.
        width = max(map(len, LABELS.values()))
        labels = [LABELS[name].rjust(width) for name in names]
        time.set_yticks(range(len(names)), labels, family="monospace", size=9)
        if floor := results.get("floor", {}).get("ms"):
            time.axvline(floor, color="black", linestyle=":", linewidth=1)
            time.set_xticks([floor], [f"floor: {tables.format_number(floor)} ms"], size=8)
    return figure


def _describe_case(case: Case) -> str:
    sizes = " x ".join(map(str, case.shape))
    parts = [f"{'output layer and ' * case.is_fused}loss{' with gradients' * case.has_gradient}"]
    parts += [f"{sizes} {case.dtype}"]
    parts += [f"hidden {case.hidden}"] * bool(case.hidden)
    parts += [f"{case.ignored}% ignored"] * bool(case.ignored)
    return ", ".join(parts + sorted(case.options))


def _draw_bars(axes: Axes, results: dict[str, Result], field: str, unit: str) -> None:
    values = [result.get(field, 0) for result in results.values()]
    texts = [
        f"{tables.format_number(round(result[field], 3 if field == 'ms' else 1))} {unit}"
        if field in result
        else ("failed" if "error" in result else "not measured")
        for result in results.values()
    ]
    colors = ["#1f6fd0" if name == "jax_ce" else "#b4bac2" for name in results]
    axes.bar_label(axes.barh(range(len(values)), values, color=colors), texts, padding=4, size=9)
    axes.set(xlim=(0, 1.7 * max(values) or 1), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=pathlib.Path)
    parser.add_argument("--out", type=pathlib.Path, required=True, help="an .svg or .png file")
    parser.add_argument("--filter", nargs="+", default=DEFAULT_PATTERNS, help="one regex per panel")
    args = parser.parse_args()
    if not (panels := select_panels(tables.load_runs(args.results), args.filter)):
        parser.error(f"no saved case matches any of {args.filter}")
    matplotlib.rcParams["svg.hashsalt"] = "jax_ce"  # The same results give the same file.
    draw_figure(panels).savefig(args.out, dpi=130, metadata={"Date": None})


if __name__ == "__main__":
    main()
