"""The benchmark is a fair comparison: every JAX peer computes what jax_ce computes."""

import functools

import jax
import numpy as np
import pytest

from benchmarks import report, suites
from benchmarks.case import Case
from benchmarks.inputs import draw_inputs
from benchmarks.programs import build_programs
from benchmarks.summaries import summarize_suite

CASES = [
    f"loss 24x11 f32 {suites.ALL_OPTIONS} sample_weight logit_scale temperature num_classes stats",
    "loss 2x5x3x4 f32 axis=1 ignored=50 column none weight",
    "loss 5x6 f32 axis=0 soft weight label_smoothing mask normalizer num_classes",
    "loss 6x11 f32 probabilities label_smoothing float sum",
    "module 3x11x4 f32 vmap axis=1 sparse k=2 ignored=50 weight label_smoothing stats",
    "loss 6x11 bf16 step hidden=4 label_smoothing",
    "head 12x11 bf16 hidden=4 ignored=50 sparse k=9",
    "head 2x6x11 f32 hidden=4 per_example sum bias tied z_loss",
    "log_probs 6x11 f32 hidden=4 value entropy logsumexp mask num_classes",
    "log_probs 6x11 f32 hidden=4 k=3 entropy temperature ignored=50 frozen",
    "distillation 6x11 f32 hidden=4 teacher_hidden=6 label_weight temperature ignored=50",
    "distillation 6x11 f32 hidden=4 reverse_kl none teacher_bias teacher_softcap tied",
    "distillation 6x11 f32 hidden=4 jsd beta mask num_classes teacher_logit_scale",
]
jit_unoptimized = functools.partial(
    jax.jit,
    compiler_options={
        "xla_backend_optimization_level": 0,
        "xla_cpu_parallel_codegen_split_count": 1,
    },
)


@pytest.mark.parametrize("line", CASES)
def test_peers_agree_with_jax_ce(line: str) -> None:
    case = Case.parse(line)
    programs = build_programs(case)
    del programs["jax_ce_xla"]
    programs.pop("jax_ce_kernel", None)
    # The peers are written as their users write them, and rely on JAX's default promotion.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        arrays = jit_unoptimized(draw_inputs, static_argnums=0)(
            case, jax.random.key(0, impl="unsafe_rbg")
        )
        jax.eval_shape(programs.pop("floor"), arrays)
        results = jit_unoptimized(
            lambda arrays: {name: jax.tree.leaves(f(arrays)) for name, f in programs.items()}
        )(arrays)
    expected_leaves = results.pop("jax_ce")
    for name, actual_leaves in results.items():
        for actual, expected in zip(actual_leaves, expected_leaves, strict=True):
            is_rounded = name == "optax_raw" or expected.dtype == "bfloat16"
            actual, expected = (np.asarray(x, np.float64).ravel() for x in (actual, expected))
            bound = (2e-2 if is_rounded else 1e-5) * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=name)


@pytest.mark.parametrize("cpu", [True, False])
def test_parse_inverts_str(cpu: bool) -> None:
    cases = [case for suite in suites.CONTENDERS for case in suites.list_cases(suite, cpu, 0, 500)]
    assert [Case.parse(str(case)) for case in cases] == cases


def test_reports_use_the_fastest_accurate_recipe() -> None:
    times = {"jax_ce": 3.0, "floor": 1.0, "optax": 6.0, "optax_one_hot": 2.0, "optax_raw": 1.0}
    results = {name: {"ms": ms, "temp_mb": ms, "compile_s": ms} for name, ms in times.items()}
    rows = [{"case": "loss 6x11 bf16 grad", "results": results}]
    summary = "\n".join(summarize_suite("sweep", rows))
    assert "| at most 5% | 1 of 1 |" in summary
    assert "| at most 1.25 | 1.5 " in summary
    assert report.format_compact_table(rows).endswith("| 3 | 3 | 0.67 | 3/2 |")
