"""`compute_distillation_loss`: forward KL, reverse KL and generalized JSD."""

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
    draw_uniform,
    evaluate_with_grads,
    f32,
)
from jax.sharding import PartitionSpec as P
from mesh_harness import assert_class_parallel_matches, assert_sharded_matches, create_mesh
from transformation_harness import assert_transformed_matches

from jax_ce import compute_distillation_loss

pytestmark = pytest.mark.unoptimized

ROW_SHAPE, PADDED_COUNT, CLASS_COUNT = (4, 5), 12, 10
STUDENT = draw_projection(*ROW_SHAPE, hidden_size=3, class_count=PADDED_COUNT)
TEACHER = draw_projection(
    *ROW_SHAPE, hidden_size=6, class_count=PADDED_COUNT, seed=1, prefix="teacher_"
)
LABEL = draw_labels(*ROW_SHAPE, class_count=CLASS_COUNT, ignored=0.3)
ARGUMENTS = STUDENT | TEACHER | dict(label=LABEL, chunk_size=3)
ALL_OPTIONS = dict(
    temperature=f32(1.7),
    label_weight=f32(0.25),
    sample_weight=draw_uniform(*ROW_SHAPE) * (np.arange(5) != 1),
    logit_scale=f32(0.8),
    softcap=f32(4),
    teacher_logit_scale=1.2,
    teacher_softcap=5.0,
    num_classes=CLASS_COUNT,
)
DIVERGENCES = {
    "forward_kl": dict(divergence="forward_kl"),
    "reverse_kl": dict(divergence="reverse_kl"),
    "jsd": dict(divergence="jsd", beta=f32(0.3)),
}
PER_ROW = dict(reduction="none", cotangent=draw_normal(*ROW_SHAPE))

each_divergence = pytest.mark.parametrize("divergence", DIVERGENCES)
each_implementation = pytest.mark.parametrize("implementation", [None, "log_softmax"])


def fill_padding(array, fill_value):
    return np.where(np.arange(PADDED_COUNT) < CLASS_COUNT, array, f32(fill_value))


# With differentiated options, the default runs the plain formula on each chunk.
@pytest.mark.parametrize(
    "divergence, reduction, implementation",
    [
        ("forward_kl", {}, None),
        ("reverse_kl", PER_ROW, None),
        ("jsd", dict(normalizer=f32(7.5)), None),
        ("jsd", PER_ROW, "log_softmax"),
    ],
    ids=[*DIVERGENCES, "log_softmax"],
)
def test_all_options_with_nan_in_ignored_rows_and_padding(divergence, reduction, implementation):
    arguments = ARGUMENTS | ALL_OPTIONS | DIVERGENCES[divergence] | reduction
    for prefix in ("", "teacher_"):
        hidden, bias = arguments[f"{prefix}hidden"], arguments[f"{prefix}bias"]
        arguments[f"{prefix}hidden"] = np.where(LABEL[..., None] == -100, np.nan, hidden)
        arguments[f"{prefix}bias"] = fill_padding(bias, np.nan)
    _, grads = assert_matches_reference(implementation=implementation, **arguments)
    np.testing.assert_array_equal(grads["hidden"][LABEL == -100], 0)
    np.testing.assert_array_equal(grads["kernel"][:, CLASS_COUNT:], 0)


@pytest.mark.interpreted
@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
def test_constant_options_take_the_closed_form_gradient(implementation):
    arguments = ARGUMENTS | ALL_OPTIONS | DIVERGENCES["jsd"] | {"chunk_size": None}
    assert_matches_reference(wrt=list(STUDENT), implementation=implementation, **arguments)


def test_eager_call_with_defaults():
    # KL(p || uniform) is log(C) minus the entropy of p.
    loss = compute_distillation_loss([[1.0]], [[0.0, 0.0, 0.0]], [[1.0]], [[2.0, 1.0, 0.0]])
    np.testing.assert_allclose(loss, np.log(3) - 0.832396, rtol=0, atol=1e-6)


@each_implementation
def test_teacher_gets_a_zero_gradient(implementation):
    *_, grads = evaluate_with_grads(wrt=list(TEACHER), implementation=implementation, **ARGUMENTS)
    for name, array in TEACHER.items():
        np.testing.assert_array_equal(grads[name], np.zeros_like(array), err_msg=name)


@each_implementation
@pytest.mark.parametrize(
    "divergence, masked_biases",
    [
        ("forward_kl", ["teacher_bias"]),
        ("jsd", ["teacher_bias"]),
        ("reverse_kl", ["bias", "teacher_bias"]),
    ],
    ids=["forward_kl", "jsd", "reverse_kl"],
)
def test_masked_classes_give_a_finite_loss(divergence, masked_biases, implementation):
    arguments = ARGUMENTS | DIVERGENCES[divergence] | dict(temperature=2.0, chunk_size=None)
    arguments |= {name: fill_padding(arguments[name], -np.inf) for name in masked_biases}
    loss, _ = assert_matches_reference(implementation=implementation, **arguments)
    assert np.isfinite(loss)


def test_reverse_kl_is_infinite_where_only_the_teacher_masks_a_class():
    arguments = ARGUMENTS | {"teacher_bias": fill_padding(TEACHER["teacher_bias"], -np.inf)}
    assert compute_distillation_loss(divergence="reverse_kl", **arguments) == np.inf


@each_implementation
@each_divergence
def test_accuracy_when_the_models_nearly_agree(divergence, implementation):
    # The logits are exact in float32 and differ by about `distance`, so the loss is about 1e-6.
    # Rounding a log-probability leaves a relative error of eps / distance in each difference;
    # a difference of two cross entropies would have eps / distance**2.
    distance = 2.0**-10
    teacher_logits = np.round(draw_normal(16, 200, scale=2) * 2**16) / 2**16
    logits = teacher_logits + np.round(draw_normal(16, 200, seed=1) * distance * 2**16) / 2**16
    identity = np.eye(200, dtype=np.float32)
    assert_matches_reference(
        hidden=logits,
        kernel=identity,
        teacher_hidden=teacher_logits,
        teacher_kernel=identity,
        wrt=["hidden"],
        rtol=8 * float(np.finfo(np.float32).eps) / distance,
        implementation=implementation,
        **DIVERGENCES[divergence],
    )


@pytest.mark.parametrize("beta", [0.001, 0.999])
def test_jsd_with_an_extreme_beta_and_distant_models(beta):
    operands = draw_projection(500, hidden_size=3, class_count=5)  # A CPU transposes these logits.
    operands |= draw_projection(500, hidden_size=4, class_count=5, seed=1, prefix="teacher_")
    operands["teacher_bias"] += f32([0, 0, 0, -50, -200])
    assert_matches_reference(divergence="jsd", beta=f32(beta), wrt=list(STUDENT), **operands)


@each_implementation
def test_kl_where_the_probabilities_differ_beyond_the_range_of_float32(implementation):
    teacher_bias = TEACHER["teacher_bias"] + f32([-200, -50, 0, 50] * 3)
    arguments = STUDENT | TEACHER | {"teacher_bias": teacher_bias}
    assert_matches_reference(implementation=implementation, **arguments)


def test_bfloat16_operands_give_a_float32_loss():
    operands = {name: array.astype(jnp.bfloat16) for name, array in (STUDENT | TEACHER).items()}
    grad_rtol = 2 * oracle.get_tolerance(jnp.bfloat16)
    assert_matches_reference(grad_rtol=grad_rtol, **ARGUMENTS | operands)


@pytest.mark.parametrize(
    "transformation, divergence",
    [
        ("grad_of_vmap", "forward_kl"),
        ("vmap_of_grad", "jsd"),
        ("checkpoint", "reverse_kl"),
        ("jvp_of_grad", "jsd"),
        ("grad_of_grad", "reverse_kl"),
    ],
)
def test_transformations(transformation, divergence):
    # A differentiated option would take the plain formula in place of the closed form.
    options = dict(temperature=1.7, label_weight=0.25, divergence=divergence, beta=0.3, tied=True)
    assert_transformed_matches(transformation, **ARGUMENTS | PER_ROW | options)


@pytest.mark.parametrize("axis_types, divergence", [("auto", "reverse_kl"), ("explicit", "jsd")])
def test_sharded_rows_and_classes(axis_types, divergence):
    specs = dict(hidden=P("data"), kernel=P(None, "model"), bias=P("model"))
    specs |= {f"teacher_{name}": spec for name, spec in specs.items()} | {"label": P("data")}
    assert_sharded_matches(create_mesh(axis_types), specs, **ARGUMENTS | DIVERGENCES[divergence])


@pytest.mark.parametrize(
    "wrapper, divergence",
    [("grad_of_shard_map", "forward_kl"), ("shard_map", "jsd"), ("pmap", "reverse_kl")],
)
def test_class_axis_name(wrapper, divergence):
    assert_class_parallel_matches(wrapper, **ARGUMENTS | ALL_OPTIONS | DIVERGENCES[divergence])


def test_memory_and_matmul_count():
    shapes = [(65536, 384), (384, 50257), (65536, 768), (768, 50257)]
    operands = [make_spec(*shape, dtype="bfloat16") for shape in shapes]
    step = jax.value_and_grad(compute_distillation_loss, (0, 1))
    logit_bytes = count_bytes(make_spec(65536, 50257, dtype="bfloat16"))
    assert measure_temporary_bytes(step, *operands) < logit_bytes / 8
    # Chunks this small have one loop, and none for the remainder.
    step = functools.partial(step, chunk_size=64)
    assert count_matmuls(compile_for_cpu(step, *operands)) == 4


def test_ignored_rows_cost_no_matmul_work(monkeypatch):
    counts = instrument_matmuls(monkeypatch)
    operands = draw_projection(512, hidden_size=6, class_count=50)
    operands |= draw_projection(512, hidden_size=9, class_count=50, seed=1, prefix="teacher_")
    label = np.where(np.arange(512) % 4 == 1, 0, -100)
    loss = jax.jit(lambda: compute_distillation_loss(label=label, chunk_size=128, **operands))()
    jax.block_until_ready(loss)
    assert sum(counts) == 128 * (6 + 9) * 50
