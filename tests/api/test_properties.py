"""Relations that hold for any input, on values that Hypothesis generates.

The shapes are fixed, so that each test compiles once.
"""

import functools

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ce import cross_entropy

ROW_COUNT, CLASS_COUNT = 4, 5
fast_settings = settings(max_examples=30, deadline=None, derandomize=True, database=None)
pytestmark = pytest.mark.parametrize("implementation_name", ["log_softmax", None])


def generate_eighths(shape, low, high):
    """Returns a strategy for multiples of 1/8, which add without rounding."""
    integers = arrays(np.int32, shape, elements=st.integers(8 * low, 8 * high), fill=st.nothing())
    return integers.map(lambda array: np.asarray(array / 8, np.float32))


logits = generate_eighths((ROW_COUNT, CLASS_COUNT), -100, 100)
indices = arrays(np.int32, ROW_COUNT, elements=st.integers(0, CLASS_COUNT - 1))
masks = arrays(bool, ROW_COUNT)
weights = generate_eighths(CLASS_COUNT, 1, 4)
smoothings = generate_eighths((), 0, 1)
powers_of_two = st.integers(-3, 3).map(lambda exponent: np.float32(2.0**exponent))


@functools.partial(jax.jit, static_argnames=["implementation_name", "reduction", "num_classes"])
def compute_loss_and_grad(implementation_name, x, label, reduction="mean", **options):
    loss_fn = functools.partial(
        cross_entropy, reduction=reduction, implementation=implementation_name
    )
    return jax.value_and_grad(loss_fn)(x, label, **options)


def assert_results_close(actual, expected):
    # Where p[label] is near 1, the loss and gradient are differences of terms near 1.
    for a, b in zip(actual, expected, strict=True):
        oracle.assert_close(a, b, size=1 + np.abs(b))


@fast_settings
@given(logits, indices, masks, weights, smoothings)
def test_matches_the_oracle(implementation_name, x, label, mask, weight, smoothing):
    options = dict(weight=weight, sample_weight=mask, label_smoothing=smoothing)
    expected = oracle.cross_entropy(x, label, **options)
    assert_results_close(
        compute_loss_and_grad(implementation_name, x, label, **options),
        (expected.loss, expected.grads["input"]),
    )


@fast_settings
@given(logits, indices, smoothings, generate_eighths((ROW_COUNT, 1), -100_000, 100_000))
def test_loss_is_invariant_to_a_row_offset(implementation_name, x, label, smoothing, shift):
    assert_results_close(
        *(
            compute_loss_and_grad(implementation_name, v, label, label_smoothing=smoothing)
            for v in (x + shift, x)
        )
    )


@fast_settings
@given(logits, indices, weights, smoothings)
def test_hard_label_equals_its_one_hot(implementation_name, x, label, weight, smoothing):
    forms = label, np.eye(CLASS_COUNT, dtype=np.float32)[label]
    assert_results_close(
        *(
            compute_loss_and_grad(
                implementation_name, x, y, weight=weight, label_smoothing=smoothing
            )
            for y in forms
        )
    )


@fast_settings
@given(logits, indices, masks, arrays(np.float32, (ROW_COUNT, CLASS_COUNT)))
def test_ignore_index_and_masks_agree_for_any_row_content(
    implementation_name, x, label, mask, arbitrary_values
):
    expected = compute_loss_and_grad(implementation_name, x, np.where(mask, label, -100))
    x = np.where(mask[:, None], x, arbitrary_values)
    assert_results_close(
        compute_loss_and_grad(implementation_name, x, np.where(mask, label, -100)), expected
    )
    for dtype in (bool, np.int32, np.float32):
        actual = compute_loss_and_grad(
            implementation_name, x, label, sample_weight=mask.astype(dtype)
        )
        assert_results_close(actual, expected)


@fast_settings
@given(logits, indices, weights, st.permutations(range(CLASS_COUNT)))
def test_permuting_classes_permutes_the_gradient(implementation_name, x, label, weight, order):
    loss, grad = jax.device_get(compute_loss_and_grad(implementation_name, x, label, weight=weight))
    permuted = compute_loss_and_grad(
        implementation_name, x[:, order], np.argsort(order)[label], weight=weight[order]
    )
    assert_results_close(permuted, (loss, grad[:, order]))


@fast_settings
@given(logits, indices, weights)
def test_micro_batches_sum_to_the_batch(implementation_name, x, label, weight):
    options = dict(weight=weight, normalizer=weight[label].sum())
    parts = [
        compute_loss_and_grad(implementation_name, x[rows], label[rows], **options)
        for rows in (slice(2), slice(2, None))
    ]
    losses, grads = zip(*parts, strict=True)
    assert_results_close(
        (sum(losses), np.concatenate(grads)),
        compute_loss_and_grad(implementation_name, x, label, weight=weight),
    )


@fast_settings
@given(logits, indices, smoothings)
def test_loss_is_not_negative_and_gradient_rows_sum_to_zero(
    implementation_name, x, label, smoothing
):
    loss, grad = compute_loss_and_grad(
        implementation_name, x, label, "sum", label_smoothing=smoothing
    )
    assert loss >= 0
    oracle.assert_close(grad.sum(-1), np.zeros(ROW_COUNT), size=1.0)


@fast_settings
@given(logits, indices, powers_of_two, powers_of_two)
def test_scale_and_temperature_equal_prescaled_logits(
    implementation_name, x, label, scale, temperature
):
    factor = scale / temperature
    loss, grad = compute_loss_and_grad(implementation_name, factor * x, label)
    actual = compute_loss_and_grad(
        implementation_name, x, label, logit_scale=scale, temperature=temperature
    )
    assert_results_close(actual, (loss, factor * np.asarray(grad)))


@fast_settings
@given(logits, indices, smoothings, arrays(np.float32, (ROW_COUNT, 3)))
def test_num_classes_equals_slicing_for_any_padding(
    implementation_name, x, label, smoothing, padding
):
    loss, grad = compute_loss_and_grad(implementation_name, x, label, label_smoothing=smoothing)
    padded_loss, padded_grad = compute_loss_and_grad(
        implementation_name,
        np.hstack([x, padding]),
        label,
        label_smoothing=smoothing,
        num_classes=CLASS_COUNT,
    )
    padded_grad = np.asarray(padded_grad)
    assert_results_close((padded_loss, padded_grad[:, :CLASS_COUNT]), (loss, grad))
    np.testing.assert_array_equal(padded_grad[:, CLASS_COUNT:], 0)


@fast_settings
@given(generate_eighths((ROW_COUNT, CLASS_COUNT), -1, 1) | logits, indices)
def test_entropy_is_bounded_and_label_rank_counts_larger_logits(implementation_name, x, label):
    _, stats = cross_entropy(x, label, return_stats=True, implementation=implementation_name)
    margin = oracle.get_tolerance(np.float32)
    assert np.all(np.asarray(stats.entropy) >= 0)
    assert np.all(np.asarray(stats.entropy) <= np.log(CLASS_COUNT) + margin)
    label_logits = x[np.arange(ROW_COUNT), label, None]
    np.testing.assert_array_equal(stats.label_rank, (x > label_logits).sum(-1))
