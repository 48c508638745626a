"""Compiles, checks and times the contenders of a list of cases."""

import concurrent.futures
import dataclasses
import functools
import gc
import importlib.util
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

from benchmarks.case import Case
from benchmarks.inputs import Arrays, draw_inputs
from benchmarks.programs import Program, build_programs
from benchmarks.timing import Result, Runner, record_failure, time_interleaved

TOLERANCE = 5e-3  # Relative; admits a correct loss that is rounded to bfloat16.


@dataclasses.dataclass
class _Job:
    """A case with its compiled programs; it holds no arrays."""

    case: Case
    draw: Callable[[jax.Array], Arrays] | None = None
    programs: dict[str, Program] = dataclasses.field(default_factory=dict)
    results: dict[str, Result] = dataclasses.field(default_factory=dict)


def measure_cases(
    cases: Sequence[Case], contenders: Collection[str], seconds: float, time_compilation: bool
) -> Iterator[tuple[Case, dict[str, Result]]]:
    """Yields each case with its results by contender, as soon as it is measured."""
    if time_compilation and cases:
        # The first compilation also includes import time.
        _compile_case(Case.parse("loss 3x5 f32"), contenders, None)
        jobs: Any = (_compile_case(case, contenders, None) for case in cases)
    else:
        # Leaving the pool waits for it, so that no compilation disturbs a timing.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = [_compile_case(case, contenders, pool) for case in cases]
    for job in jobs:
        if job.case.mode != "compile_only":
            with jax.enable_x64(job.case.dtype == "f64"):
                _run_case(job, contenders, seconds)
        gc.collect()
        if torch_peers := _import_torch_peers(contenders):
            torch_peers.release_memory()
        yield job.case, job.results


def _compile_case(
    case: Case, contenders: Collection[str], pool: concurrent.futures.Executor | None
) -> _Job:
    """Compiles the JAX contenders in the pool, or sequentially with timing if `pool` is None."""
    job = _Job(case)
    is_compile_only, is_gpu = case.mode == "compile_only", jax.default_backend() == "gpu"
    configure_x64 = functools.partial(jax.enable_x64, case.dtype == "f64")

    def compile_program(name: str, lowered: jax.stages.Lowered) -> None:
        # Autotuning would allocate a peer's logits, which a compile_only case may not fit.
        skips_autotuning = is_compile_only and is_gpu and not name.startswith("jax_ce")
        options = {"xla_gpu_autotune_level": 0} if skips_autotuning else None
        with record_failure(job.results[name]), configure_x64():
            job.programs[name] = compiled = lowered.compile(options)
            job.results[name]["temp_mb"] = compiled.memory_analysis().temp_size_in_bytes / 1e6

    def compile_draw() -> None:
        with configure_x64():
            job.draw = draw.lower().compile()

    with configure_x64():
        draw = jax.jit(functools.partial(draw_inputs, case)).trace(jax.random.key(0))
        shapes = draw.out_info
        for name, program in build_programs(case).items():
            if name not in contenders or (is_compile_only and name == "floor"):
                continue
            job.results[name] = result = {}
            if case.mode == "eager" and name != "floor":
                job.programs[name] = program
                continue
            if not pool:
                jax.clear_caches()  # Or later contenders would reuse the first one's traces.
            with record_failure(result):
                start = time.perf_counter()
                lowered = jax.jit(program).lower(shapes)
                if pool:
                    pool.submit(compile_program, name, lowered)
                else:
                    compile_program(name, lowered)
                    result["compile_s"] = time.perf_counter() - start
    if is_compile_only:
        return job
    if pool:
        pool.submit(compile_draw)
    else:
        compile_draw()
    return job


def _run_case(job: _Job, contenders: Collection[str], seconds: float) -> None:
    case, results = job.case, job.results
    failure: Result = {}
    with record_failure(failure):
        arrays = jax.block_until_ready(job.draw(jax.random.key(0)))
    if failure:
        for result in results.values():
            result.update(failure)
        return

    builders = {
        name: functools.partial(_build_jax_runner, job.programs[name])
        for name in results
        if name in job.programs
    }
    platform = jax.default_backend()
    if platform != "tpu" and (torch_peers := _import_torch_peers(contenders)):
        for name, recipe in torch_peers.get_recipes(case, platform == "gpu").items():
            if name in contenders:
                builders[name] = functools.partial(torch_peers.build_runner, case, recipe)

    runners = {}
    for name, build in builders.items():
        with record_failure(result := results.setdefault(name, {})):
            runner = build(arrays)
            if name == "floor":
                runner.measure_seconds()
            else:
                result["loss"] = runner.get_loss(runner.call())
            if runner.measure_temp_mb:
                result["temp_mb"] = runner.measure_temp_mb()
            runners[name] = runner
    _flag_mismatches(results)
    time_interleaved(runners, results, seconds, asynchronous=platform != "cpu")


def _build_jax_runner(program: Program, arrays: Arrays) -> Runner:
    def get_loss(outputs: Any) -> float:
        first = jax.tree.leaves(jax.block_until_ready(outputs))[0]
        return float(np.asarray(first).astype(np.float64).sum())

    return Runner(functools.partial(program, arrays), jax.block_until_ready, get_loss)


def _flag_mismatches(results: dict[str, Result]) -> None:
    expected_loss = results.get("jax_ce", {}).get("loss")
    for result in results.values():
        if expected_loss is not None and "loss" in result:
            error = abs(result["loss"] - expected_loss) / max(abs(expected_loss), 1e-3)
            if not error <= TOLERANCE:  # Also true of NaN.
                result["mismatch"] = error


def _import_torch_peers(contenders: Collection[str]) -> ModuleType | None:
    """PyTorch takes seconds to load, so it loads only when a contender needs it."""
    is_required = any(name.startswith(("torch", "liger", "cce")) for name in contenders)
    if is_required and importlib.util.find_spec("torch"):
        return importlib.import_module("benchmarks.torch_peers")
    return None
