"""`compute_log_probs`: log-probabilities at K indices, entropy and logsumexp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from compiled_program import (
    compile_for_cpu,
    count_bytes,
    count_matmuls,
    instrument_matmuls,
    make_spec,
    measure_temporary_bytes,
)
from harness import (
    assert_matches_reference,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_stats_cotangents,
    evaluate_with_grads,
    f32,
)
from jax.sharding import PartitionSpec as P
from mesh_harness import assert_class_parallel_matches, assert_sharded_matches, create_mesh
from transformation_harness import TRANSFORMATIONS, assert_transformed_matches

from jax_ce import LogProbs, compute_log_probs

pytestmark = pytest.mark.unoptimized

ROW_SHAPE, PADDED_COUNT, CLASS_COUNT = (4, 5), 12, 10
PROJECTION = draw_projection(*ROW_SHAPE, hidden_size=3, class_count=PADDED_COUNT)
TRANSFORM = dict(logit_scale=f32(0.8), softcap=f32(4), temperature=f32(1.3))


def build_arguments(*entry_shape, **options):
    """Returns a call with `label` of shape `[*ROW_SHAPE, *entry_shape]` and all cotangents."""
    label = draw_labels(*ROW_SHAPE, *entry_shape, class_count=CLASS_COUNT, ignored=0.3)
    label[0, 0], label[0, 1] = -100, 7  # An ignored row, and a repeated index.
    arguments = dict(
        function="compute_log_probs",
        label=label,
        chunk_size=3,
        cotangent=draw_normal(*label.shape),
        stats_cotangents=draw_stats_cotangents(*ROW_SHAPE, fields=["entropy", "logsumexp"]),
    )
    return PROJECTION | arguments | options


@pytest.mark.parametrize(
    "entry_shape", [(), pytest.param((3,), marks=pytest.mark.interpreted)], ids=str
)
def test_all_options(entry_shape, implementation):
    mask = draw_labels(*ROW_SHAPE, class_count=3, seed=1) != 0
    options = dict(mask=mask, num_classes=CLASS_COUNT, implementation=implementation, **TRANSFORM)
    assert_matches_reference(**build_arguments(*entry_shape, **options))


def test_float64_with_one_entry_and_a_class_as_ignore_index():
    operands = {name: array.astype(np.float64) for name, array in PROJECTION.items()}
    label = draw_labels(*ROW_SHAPE, 1, class_count=3)
    assert_matches_reference(**build_arguments(1, label=label, ignore_index=2, **operands))


def test_eager_call_returns_log_probs():
    result = compute_log_probs([[1.0]], [[2.0, 1.0, 0.0]], [[0, -100, 2]])
    assert isinstance(result, LogProbs)
    log_probs, entropy, logsumexp = result
    np.testing.assert_allclose(log_probs, [[-0.407606, 0, -2.407606]], rtol=0, atol=1e-6)
    np.testing.assert_allclose(entropy, [0.832396], rtol=0, atol=1e-6)
    np.testing.assert_allclose(logsumexp, [2.407606], rtol=0, atol=1e-6)


def test_masked_rows_may_hold_nan_and_masked_classes_have_no_entropy(implementation):
    arguments = build_arguments(3, implementation=implementation)
    mask = draw_labels(*ROW_SHAPE, class_count=2, seed=1)
    is_ignored = (mask == 0) | (arguments["label"] == -100).all(-1)
    arguments |= dict(
        mask=mask,
        hidden=np.where(is_ignored[..., None], np.nan, PROJECTION["hidden"]),
        label=np.where(mask[..., None], arguments["label"], 999),
        bias=np.where(np.arange(PADDED_COUNT) < CLASS_COUNT, PROJECTION["bias"], -np.inf),
    )
    log_probs, grads = assert_matches_reference(**arguments)
    np.testing.assert_array_equal(log_probs[is_ignored], 0)
    np.testing.assert_array_equal(grads["hidden"][is_ignored], 0)


def test_bfloat16_operands_give_float32_accuracy(implementation):
    operands = {name: array.astype(jnp.bfloat16) for name, array in PROJECTION.items()}
    assert_matches_reference(
        grad_rtol=2 * oracle.get_tolerance(jnp.bfloat16),
        **build_arguments(implementation=implementation, **operands),
    )


def test_invalid_index_raises_when_concrete_and_gives_nan_when_traced():
    arguments = draw_projection(2, hidden_size=3, class_count=4) | {"label": np.int32([3, 4])}
    with pytest.raises(ValueError, match="label"):
        compute_log_probs(**arguments)
    *outputs, grads = evaluate_with_grads(wrt=["hidden"], function="compute_log_probs", **arguments)
    for log_probs, _ in outputs:
        np.testing.assert_array_equal(np.isnan(log_probs), [False, True])
    np.testing.assert_array_equal(np.isnan(grads["hidden"]), [[False] * 3, [True] * 3])


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformations(transformation):
    assert_transformed_matches(transformation, **build_arguments(3, temperature=0.7, tied=True))


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
def test_sharded_rows_and_classes(axis_types):
    arguments = build_arguments(3, stats_cotangents={"entropy": 0.3})
    del arguments["cotangent"]
    specs = dict(hidden=P("data"), label=P("data"), kernel=P(None, "model"), bias=P("model"))
    assert_sharded_matches(create_mesh(axis_types), specs, **arguments)


@pytest.mark.parametrize("wrapper", ["grad_of_shard_map", "pmap"])
def test_class_axis_name(wrapper):
    arguments = build_arguments(3, num_classes=CLASS_COUNT, **TRANSFORM)
    assert_class_parallel_matches(wrapper, **arguments)


@pytest.mark.parametrize("needs_grads, matmul_count", [(False, 1), (True, 4)])
def test_memory_and_matmul_count(needs_grads, matmul_count):
    def compute_objective(hidden, kernel, label, chunk_size=None):
        result = compute_log_probs(hidden, kernel, label, chunk_size=chunk_size)
        return (result.log_probs + 0.01 * result.entropy).sum()

    step = jax.value_and_grad(compute_objective, (0, 1)) if needs_grads else compute_objective
    hidden, kernel = (
        make_spec(65536, 768, dtype="bfloat16"),
        make_spec(768, 50257, dtype="bfloat16"),
    )
    operands = hidden, kernel, make_spec(65536, dtype="int32")
    logit_bytes = count_bytes(make_spec(65536, 50257, dtype="bfloat16"))
    assert measure_temporary_bytes(step, *operands) < logit_bytes / 8
    # Chunks this small have one loop, and none for the remainder.
    step = functools.partial(step, chunk_size=64)
    assert count_matmuls(compile_for_cpu(step, *operands)) == matmul_count


@pytest.mark.parametrize("field, matmul_count", [("log_probs", 2), ("entropy", 3)])
def test_matmul_count_with_a_frozen_kernel(field, matmul_count, monkeypatch):
    counts = instrument_matmuls(monkeypatch)
    operands = draw_projection(512, hidden_size=6, class_count=50)
    hidden, label = operands.pop("hidden"), draw_labels(512, class_count=50)

    def compute_objective(hidden):
        result = compute_log_probs(hidden, label=label, chunk_size=128, **operands)
        return jnp.exp(getattr(result, field)).sum(), result

    jax.block_until_ready(jax.jit(jax.grad(compute_objective, has_aux=True))(hidden))
    assert sum(counts) == matmul_count * 512 * 6 * 50


def test_masked_rows_cost_no_matmul_work(monkeypatch):
    counts = instrument_matmuls(monkeypatch)
    operands = draw_projection(512, hidden_size=6, class_count=50)
    label, mask = draw_labels(512, 2, class_count=50), np.arange(512) % 4 == 1
    result = jax.jit(
        lambda: compute_log_probs(label=label, mask=mask, chunk_size=128, **operands)
    )()
    jax.block_until_ready(result)
    assert sum(counts) == 128 * 6 * 50
