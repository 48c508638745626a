"""Masks, zero weights and infinite weights, in the loss and in the statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_grads_match,
    assert_matches_reference,
    assert_output_matches,
    call_function,
    compute_reference,
    draw_labels,
    draw_normal,
    draw_projection,
    evaluate_with_grads,
    f32,
)

pytestmark = pytest.mark.unoptimized

ROW_COUNT, CLASS_COUNT = 6, 5
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT)
ROW_MASK = np.arange(ROW_COUNT) % 3 != 1
OPERANDS = {
    "logits": {"input": draw_normal(ROW_COUNT, CLASS_COUNT, scale=2)},
    "linear": draw_projection(ROW_COUNT, hidden_size=3, class_count=CLASS_COUNT),
}
ROW_OPERAND = {"logits": "input", "linear": "hidden"}

each_function = pytest.mark.parametrize("function", OPERANDS)


@each_function
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_rows_of_weight_zero_leave_the_statistics(dtype, function, implementation):
    arguments = dict(label=LABEL, return_stats=True, **OPERANDS[function])
    expected = compute_reference(**arguments | {"label": np.where(ROW_MASK, LABEL, -100)})
    *outputs, grads = evaluate_with_grads(
        wrt=list(OPERANDS[function]),
        sample_weight=ROW_MASK.astype(dtype),
        implementation=implementation,
        **arguments,
    )
    assert_grads_match(grads, expected)
    for loss, stats in outputs:
        assert_output_matches((loss, stats), expected)
        oracle.assert_close(np.sum(stats.nll) / np.asarray(stats.total_weight), expected.loss)


@each_function
def test_integer_mask_ignores_nan_rows_and_invalid_labels(function, implementation):
    operands, name = dict(OPERANDS[function]), ROW_OPERAND[function]
    operands[name] = np.where(ROW_MASK[:, None], operands[name], np.nan)
    _, grads = assert_matches_reference(
        label=np.where(ROW_MASK, LABEL, 999),
        sample_weight=np.int32([1, 0, 2, 1, 0, 3]),
        reduction="none",
        cotangent=np.where(ROW_MASK, draw_normal(ROW_COUNT), 0),
        return_stats=True,
        implementation=implementation,
        **operands,
    )
    np.testing.assert_array_equal(grads[name][~ROW_MASK], 0)


@each_function
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_infinite_cotangent_with_every_row_ignored(reduction, function, implementation):
    def compute_root(operands, label):
        options = dict(reduction=reduction, implementation=implementation)
        return jnp.sqrt(call_function(label=label, **operands, **options))

    grads = jax.jit(jax.grad(compute_root))(OPERANDS[function], np.full_like(LABEL, -100))
    for name, grad in grads.items():
        np.testing.assert_array_equal(grad, 0, err_msg=name)


def test_infinite_weight_of_a_class_without_soft_label_mass(implementation):
    loss, _ = assert_matches_reference(
        input=f32([[2, 1, 0], [0, 1, 3]]),
        label=f32([[0, 0.5, 0.5], [0, 0.25, 0.75]]),
        soft_label=True,
        weight=f32([np.inf, 2, 4]),
        return_stats=True,
        wrt=["input", "weight"],
        implementation=implementation,
    )
    assert np.isfinite(loss)


def test_masked_label_with_class_weight_zero_keeps_its_statistics(implementation):
    arguments = dict(
        input=f32([[-np.inf, 1, 0], [0, 1, 3]]),
        label=np.int32([0, 2]),
        weight=f32([0, 2, 4]),
        return_stats=True,
    )
    np.testing.assert_array_equal(compute_reference(**arguments).stats["prediction"], [1, 2])
    loss, _ = assert_matches_reference(wrt=["input"], implementation=implementation, **arguments)
    np.testing.assert_allclose(loss, 0.169846, rtol=0, atol=1e-6)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_class_weight_gradient_over_many_rows_of_one_class(reduction):
    # Added in sequence, these equal addends would all round in one direction.
    label = np.zeros((4, 2**17), np.int32)
    label[:, ::100], label[:, 1::100] = 1, -100
    assert_matches_reference(
        input=np.broadcast_to(f32([0.3, -1.0]), (*label.shape, 2)),
        label=label,
        weight=f32([0.7, 2.0]),
        reduction=reduction,
        wrt=["weight"],
    )


def test_class_weight_gradient_over_many_mapped_rows():
    arguments = dict(weight=f32([0.7, 2.0]), reduction="sum")
    logits, label = np.broadcast_to(f32([0.3, -1.0]), (2**19, 2)), np.zeros(2**19, np.int32)

    def compute_loss(weight):
        options = arguments | {"weight": weight}
        return jax.vmap(lambda x, y: call_function(input=x, label=y, **options))(
            logits, label
        ).sum()

    grads = {"weight": jax.jit(jax.grad(compute_loss))(arguments["weight"])}
    assert_grads_match(grads, compute_reference(input=logits, label=label, **arguments))
