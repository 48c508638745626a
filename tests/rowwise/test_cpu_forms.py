"""The exponentials and the reductions that the portable backend uses on a CPU."""

import jax
import numpy as np
import oracle
import pytest
from harness import (
    assert_matches_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_uniform,
    f32,
)

from jax_ce import cross_entropy
from jax_ce._rowwise.cpu_math import CPU_MATH

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU uses these")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exponentials_err_by_little_more_than_their_arguments_rounding(dtype):
    info = np.finfo(dtype)
    limit = np.log(info.max) - 3
    ties = (np.arange(-100, 100) + 0.5) * np.log(2)  # Halfway between two powers of two.
    small = np.geomspace(1e-20, 1, 1000)
    x = dtype(np.concatenate([np.linspace(-limit, limit, 200_001), ties, small, -small]))
    with jax.enable_x64(dtype == np.float64):
        exp, expm1 = jax.jit(lambda x: (CPU_MATH.exp(x, None), CPU_MATH.expm1(x)))(x)
    for actual, function in ((exp, np.exp), (expm1, np.expm1)):
        expected = function(x.astype(np.longdouble))
        allowed = (5 + np.abs(x)) * info.eps * np.abs(expected)
        assert (np.abs(np.asarray(actual) - expected) <= allowed).all()


def test_special_values_of_the_exponential():
    x = f32([0, -np.inf, -3e38, -200, 200, np.inf, np.nan])
    actual = jax.jit(CPU_MATH.exp)(x, f32(2))
    np.testing.assert_array_equal(actual, [1, 0, 0, 0, np.inf, np.inf, np.nan])


@pytest.mark.parametrize("shape", [(40, 512), (40, 262147), (14, 6001, 3), (2, 2001, 32)], ids=str)
def test_long_sums_of_equal_addends(shape):
    # Added in sequence, equal addends all round in one direction. So this fails unless the sum has
    # parts, and LLVM vectorizes the loop over each.
    logits = np.zeros(shape, np.float32)
    gap = logits[:, 0]
    gap.flat = np.linspace(8, 18, gap.size)
    losses = cross_entropy(logits, np.zeros(gap.shape, np.int32), axis=1, reduction="none")
    expected = np.log1p((shape[1] - 1) * np.exp(-gap.astype(np.float64)))
    np.testing.assert_allclose(losses, expected, rtol=0, atol=oracle.get_tolerance(np.float32) / 2)


@pytest.mark.parametrize("options", [{}, dict(label_smoothing=1.0, z_loss=1.0)], ids=str)
def test_large_loss_alone_with_a_label_far_below_the_maximum(options):
    # The first attempt shifts by the label's logit. From a gap of 89, its float32 sum overflows.
    compute_losses = jax.jit(lambda *arrays: cross_entropy(*arrays, reduction="none", **options))
    logits, label = draw_normal(64, 2**16) - 11, draw_labels(64, class_count=2**16)
    for gap in (5, 60, 77, 200, np.inf):
        logits[0, label[0]] = -11 - gap
        expected = oracle.cross_entropy(logits[:2], label[:2], reduction="none", **options)
        oracle.assert_close(compute_losses(logits, label)[:2], expected.loss)


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
@pytest.mark.parametrize("class_count", [5, 600])
def test_soft_loss_alone_propagates_a_nonfinite_logit_without_a_target(class_count, nonfinite):
    logits, target = draw_normal(1024, class_count), draw_distributions(1024, class_count)
    logits[:2, 2], logits[2, 2] = nonfinite, -np.inf
    target[:3, 2] = target[1] = 0
    losses = cross_entropy(logits, target, soft_label=True, reduction="none")
    assert np.isnan(losses[:2]).all()
    expected = oracle.cross_entropy(logits[2:], target[2:], soft_label=True, reduction="none")
    oracle.assert_close(losses[2:], expected.loss)


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "class_count, inner_size",
    # The last is large enough for a loop, whose last step has a slice past the end.
    [(1, 2048), (8, 256), (9, 256), (57, 16), (513, 1), (1031, 2), (131, 16400)],
)
def test_each_class_counts_once(class_count, inner_size):
    # Few distinct values, so that the prediction and the rank meet ties.
    logits = np.round(draw_normal(2, class_count + 1, inner_size))
    logits[:, -1] = np.nan
    assert_matches_reference(
        input=logits,
        label=draw_labels(2, inner_size, class_count=class_count),
        axis=1,
        num_classes=class_count,
        label_smoothing=0.1,
        logit_scale=f32(0.7),
        softcap=f32(4),
        return_stats=True,
    )


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "shape",
    [(1, 3, 33, 33), (1, 12, 595, 595), (3, 45_009), (3, 15_001, 3), (4097, 5), (300, 3, 15)],
    ids=str,
)
def test_sizes_that_threads_or_vectors_do_not_divide(shape):
    label = draw_labels(shape[0], *shape[2:], class_count=shape[1], ignored=0.1)
    assert_matches_reference(input=draw_normal(*shape), label=label, axis=1, reduction="none")


@pytest.mark.unoptimized
def test_logarithm_of_zero_probabilities_in_an_odd_count_of_rows():
    probabilities = draw_uniform(4097, 3)
    probabilities[::5] = 0
    label = draw_labels(4097, class_count=3, ignored=0.1)
    assert_matches_reference(input=probabilities, label=label, use_softmax=False, reduction="none")


@pytest.mark.parametrize(
    "dtype, class_count", [(np.float16, 11), (jax.numpy.bfloat16, 15), (np.float32, 29)]
)
def test_sums_with_a_separate_remainder(dtype, class_count):
    logits = np.round(draw_normal(512, class_count + 1)).astype(dtype)
    logits[0], logits[:, -1] = np.finfo(np.float16).max, np.nan
    assert_matches_reference(
        input=logits,
        label=draw_labels(512, class_count=class_count),
        num_classes=class_count,
        label_smoothing=0.1,
        return_stats=True,
    )


@pytest.mark.unoptimized
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_divergence_over_parts_and_a_remainder(divergence):
    sizes = dict(hidden_size=3, class_count=1033)
    operands = draw_projection(5, **sizes) | draw_projection(5, **sizes, seed=1, prefix="teacher_")
    assert_matches_reference(**operands, divergence=divergence, num_classes=1031, temperature=2.0)


@pytest.mark.unoptimized
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_divergence_over_transposed_classes(divergence):
    sizes = dict(hidden_size=3, class_count=11)
    assert_matches_reference(
        **draw_projection(2, 9, **sizes),
        **draw_projection(2, 9, **sizes, seed=1, prefix="teacher_"),
        label=draw_labels(2, 9, class_count=10, ignored=0.2),
        label_weight=0.3,
        divergence=divergence,
        num_classes=10,
        softcap=4.0,
    )
