"""`linear_cross_entropy` in 16-bit and mixed precision."""

import functools
import re

import harness
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_matches_reference,
    compute_reference,
    draw_labels,
    draw_normal,
    evaluate_with_grads,
    f32,
)

from jax_ce import _selection, cross_entropy, linear_cross_entropy

pytestmark = pytest.mark.usefixtures("half_precision_matmuls")

ROW_COUNT, HIDDEN_SIZE, CLASS_COUNT = 256, 32, 500
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT, ignored=0.2)

default_and_kernel = pytest.mark.parametrize("implementation", [None, "mosaic_gpu"], indirect=True)


def draw_operands(hidden, kernel):
    """Returns operands whose logits have a magnitude of about 1."""
    return dict(
        hidden=draw_normal(ROW_COUNT, HIDDEN_SIZE, dtype=jnp.dtype(hidden)),
        kernel=draw_normal(
            HIDDEN_SIZE, CLASS_COUNT, seed=1, scale=HIDDEN_SIZE**-0.5, dtype=jnp.dtype(kernel)
        ),
    )


def get_grad_tolerance(dtype):
    """Returns the error from rounding an operand, the logits' gradient and the result."""
    return 2 * oracle.get_tolerance(jnp.dtype(dtype))


@pytest.mark.unoptimized
@default_and_kernel
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "hidden, kernel, bias",
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
        ("float16", "float16", "float32"),
    ],
)
def test_mixed_dtypes(hidden, kernel, bias, reduction, implementation):
    assert_matches_reference(
        **draw_operands(hidden, kernel),
        bias=draw_normal(CLASS_COUNT, seed=2, dtype=jnp.dtype(bias)),
        label=LABEL,
        reduction=reduction,
        cotangent=draw_normal(ROW_COUNT, seed=3) if reduction == "none" else None,
        label_smoothing=0.1,
        softcap=30.0,
        chunk_size=100,
        implementation=implementation,
        grad_rtol=max(get_grad_tolerance(hidden), get_grad_tolerance(kernel)),
    )


@pytest.mark.unoptimized
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU widens the operands")
def test_widened_bfloat16_gradients_are_rounded_once(monkeypatch):
    tuning = _selection._CPU_TUNING._replace(widens_half_precision=True)
    monkeypatch.setattr(_selection, "_CPU_TUNING", tuning)
    operands = draw_operands("bfloat16", "bfloat16")
    expected = compute_reference(**operands, label=LABEL).grads
    _, grads = assert_matches_reference(**operands, label=LABEL, chunk_size=96)
    for name, grad in grads.items():
        assert np.mean(grad == expected[name].astype(jnp.bfloat16)) > 0.99, name


@default_and_kernel
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_many_chunks_are_as_accurate_as_the_unfused_head(reduction, implementation):
    operands = draw_operands("bfloat16", "bfloat16")
    expected = compute_reference(**operands, label=LABEL, reduction=reduction).grads

    def compute_unfused_loss(operands):
        logits = operands["hidden"] @ operands["kernel"]
        return cross_entropy(logits, LABEL, reduction=reduction, implementation="log_softmax").sum()

    baseline = jax.jit(jax.grad(compute_unfused_loss))(operands)
    options = dict(reduction=reduction, chunk_size=1, implementation=implementation)
    *_, grads = evaluate_with_grads(wrt=list(operands), label=LABEL, **operands, **options)
    for name, grad in grads.items():
        # Equal roundings differ by chance. Summing 256 chunks in bfloat16 is several times worse.
        allowed = 1.5 * oracle.compute_relative_error(baseline[name], expected[name])
        assert oracle.compute_relative_error(grad, expected[name]) <= allowed, name


@pytest.mark.unoptimized
@default_and_kernel
@pytest.mark.parametrize("kernel", ["float16", "float32"])
@pytest.mark.parametrize(
    "options",
    [
        # Divided but not yet scaled, most of the logits' gradient is 0 in float16.
        dict(normalizer=2.0**20, cotangent=f32(2**20)),
        # Scaled but not yet divided, it overflows.
        dict(cotangent=f32(2**17)),
        dict(reduction="none", cotangent=2**10 * draw_normal(ROW_COUNT, seed=3)),
    ],
    ids=["large_batch", "large_scale", "rows"],
)
def test_float16_loss_scaling(options, kernel, implementation):
    options = options | dict(chunk_size=100, implementation=implementation)
    assert_matches_reference(
        **draw_operands("float16", kernel),
        label=LABEL,
        grad_rtol=get_grad_tolerance(np.float16),
        **options,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_precision_reaches_every_matmul(reduction):
    loss_fn = functools.partial(linear_cross_entropy, reduction=reduction, precision="high")
    step = jax.grad(lambda operands: loss_fn(**operands, label=LABEL).sum())
    matmuls = re.findall(r"dot_general.*", jax.jit(step).lower(draw_operands("f4", "f4")).as_text())
    assert len(matmuls) >= 3
    assert all("[HIGH, HIGH]" in matmul for matmul in matmuls)


@pytest.mark.unoptimized
def test_bfloat16_operands_with_a_float64_bias():
    operands = harness.draw_projection(5, hidden_size=4, class_count=7, dtype=jnp.bfloat16)
    operands["bias"] = operands["bias"].astype(np.float64)
    label = harness.draw_labels(5, class_count=7)
    with jax.enable_x64():
        *_, grads = harness.evaluate_with_grads(wrt=["hidden"], label=label, **operands)
    expected = harness.compute_reference(label=label, **operands)
    harness.assert_grads_match(grads, expected, rtol=2 * oracle.get_tolerance(jnp.bfloat16))
