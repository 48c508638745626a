"""Times jax_ce beside its peers and the floor, on JAX's default device."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import os
import pathlib
import platform
import re
import shlex
import sys

import jax

from benchmarks import report, suites
from benchmarks.case import Case
from benchmarks.measure import measure_cases
from benchmarks.summaries import summarize_suite
from benchmarks.tables import Run

PACKAGES = ("jax", "optax", "tokamax", "torch", "triton", "liger-kernel", "cut-cross-entropy")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = {"nargs": "*", "choices": suites.CONTENDER_NAMES, "metavar": "NAME"}
    add("suites", nargs="*", help=f"any of {', '.join(suites.CONTENDERS)} (default: all)")
    add("--case", nargs="+", type=Case.parse, help="run these lines from a table, not the suites")
    add("--filter", default="", metavar="REGEX", help="keep the cases whose line matches")
    add("--only", **names, help=f"run jax_ce and these: {', '.join(suites.CONTENDER_NAMES)}")
    add(
        "--skip",
        **names,
        default=[],
        help="omit these contenders (a CPU omits torch_compile by default)",
    )
    add("--seconds", type=float, default=1.0, help="time each case for this long (default: 1)")
    add("--seed", type=int, default=0, help="of sweep and random_heads")
    add("--cells", type=int, default=50, help="in the sweep (default: 50)")
    add(
        "--compile-time",
        action=argparse.BooleanOptionalAction,
        help="compile one by one and time it, instead of concurrently (default: in the sweep)",
    )
    add("--shrink", type=int, default=1, help="divide each first axis by this, for a trial run")
    add("--out", type=pathlib.Path, help="a JSON file, rewritten after each case")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(suites.CONTENDERS):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    return args


def select_cases(suite: str, args: argparse.Namespace) -> list[Case]:
    cpu = jax.default_backend() == "cpu"
    cases = args.case or suites.list_cases(suite, cpu, args.seed, args.cells)
    return [
        dataclasses.replace(case, shape=(max(1, case.shape[0] // args.shrink), *case.shape[1:]))
        for case in cases
        if re.search(args.filter, str(case))
    ]


def describe_run() -> Run:
    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        model = platform.machine()
        with contextlib.suppress(OSError):
            if match := re.search("model name.*: (.*)", pathlib.Path("/proc/cpuinfo").read_text()):
                model = match[1]
        device = f"{model} CPU, {os.cpu_count()} cores"
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    command = f"python -m benchmarks {shlex.join(sys.argv[1:])}".strip()
    return {"command": command, "device": device, "versions": versions, "rows": []}


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    logging.getLogger("absl").setLevel(logging.ERROR)  # tokamax warns on every new shape.
    args = parse_arguments()
    run = describe_run()
    print(report.format_title(run), report.LEGEND, sep="\n\n")
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    # Given cases take the contenders and the summary of the named suite, by default the sweep's.
    for suite in args.suites or (["sweep"] if args.case else suites.CONTENDERS):
        if args.only is None:
            defaults = suites.list_default_contenders(suite, jax.default_backend() == "cpu")
            names = [name for name in defaults if name not in args.skip]
        else:
            names = [name for name in suites.CONTENDER_NAMES if name in ("jax_ce", *args.only)]
        time_compilation = suite == "sweep" if args.compile_time is None else args.compile_time
        print(report.format_suite_header(suite, names), flush=True)
        rows = []
        cases = select_cases(suite, args)
        for case, results in measure_cases(cases, names, args.seconds, time_compilation):
            rows.append(row := {"suite": suite, "case": str(case), "results": results})
            run["rows"].append(row)
            print(report.format_case_row(row, names), flush=True)
            if args.out:
                args.out.write_text(json.dumps(run, indent=1) + "\n")
        print(*summarize_suite(suite, rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
