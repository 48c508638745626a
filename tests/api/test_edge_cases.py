"""Classes of bugs reported against other cross-entropy libraries, and their variants."""

import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from edge_case_tables import (
    EDGE_CASES,
    INVALID_LABELS,
    MASKED,
    PADDED,
    W,
    X,
    Y,
    build_hard_call,
    build_soft_call,
)
from harness import draw_distributions, draw_labels, draw_normal, evaluate_with_grads, f32

from jax_ce import cross_entropy

inf, nan = np.inf, np.nan
NONFINITE_ROWS = {"nan": [nan] * 3, "masked": [-inf] * 3, "inf": [inf, 0, -inf]}

eager_and_jit = pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
interpreted = pytest.mark.interpreted


@pytest.fixture
def assert_matches(implementation):
    return functools.partial(harness.assert_matches_reference, implementation=implementation)


@pytest.mark.unoptimized
@interpreted
@eager_and_jit
@pytest.mark.parametrize("name", EDGE_CASES)
def test_table(name, jit, assert_matches):
    arguments, expected_loss, expected_grads = EDGE_CASES[name]
    loss, grads = assert_matches(jit=jit, **arguments)
    np.testing.assert_allclose(loss, expected_loss, rtol=0, atol=1e-6)
    for key, expected in expected_grads.items():
        np.testing.assert_allclose(grads[key], expected, rtol=0, atol=1e-6)


@pytest.mark.unoptimized
@interpreted
@eager_and_jit
def test_gradient_accumulation(jit, assert_matches):
    batches = [build_hard_call(X[[1, 1, 1]], [2, 2, 2]), build_hard_call(X[:1], [2])]
    total = sum(assert_matches(jit=jit, normalizer=4, **batch)[0] for batch in batches)
    np.testing.assert_allclose(total, 0.729286, rtol=0, atol=1e-6)


@pytest.mark.unoptimized
@interpreted
@eager_and_jit
def test_unequal_cotangents(jit, assert_matches):
    assert_matches(jit=jit, input=X, label=Y, reduction="none", cotangent=f32([-2, 0.25]))


SOFT_WITH_NAN = f32([[0.5, 0.5, 0], [nan] * 3])
MASKINGS = {
    "ignore_index": dict(label=PADDED),
    "mask": dict(label=np.int32([0, 77]), sample_weight=np.array([True, False])),
    "zero_weight": dict(label=np.int32([0, 77]), sample_weight=f32([2, 0])),
    "soft_mask": dict(label=SOFT_WITH_NAN, sample_weight=np.array([True, False])),
    "soft_zero_weight": dict(label=SOFT_WITH_NAN, sample_weight=f32([2, 0])),
}


# A kernel has two cases: it skips a row, or computes it for the gradient of its weight.
@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "masking",
    [
        pytest.param(name, marks=[interpreted] * (name in ("ignore_index", "soft_zero_weight")))
        for name in MASKINGS
    ],
)
def test_nonfinite_ignored_rows_reach_no_gradient(masking, implementation):
    options = dict(weight=W, label_smoothing=f32(0.1), z_loss=f32(0.01), softcap=f32(3))
    # The valid row is followed by one row of each non-finite kind.
    options |= {key: value[[0, 1, 1, 1]] for key, value in MASKINGS[masking].items()}
    options |= dict(input=f32([X[0], *NONFINITE_ROWS.values()]), normalizer=f32(2))
    expected = harness.compute_reference(**options)

    _, loss, grads = evaluate_with_grads(
        wrt=list(expected.grads), implementation=implementation, **options
    )

    oracle.assert_close(loss, expected.loss)
    np.testing.assert_array_equal(grads["input"][1:], 0)
    for name, grad in grads.items():
        # The formula has no derivative for the weight of a non-finite row; it must be finite.
        assert np.isfinite(grad).all(), name
        valid = slice(1) if name == "sample_weight" else ...
        size = expected.sizes.get(name, expected.grads[name])[valid]
        oracle.assert_close(grad[valid], expected.grads[name][valid], size=size, name=name)


@pytest.mark.unoptimized
@pytest.mark.parametrize("nonfinite", NONFINITE_ROWS)
def test_nonfinite_probabilities_in_an_ignored_row(nonfinite, assert_matches):
    assert_matches(
        input=f32([[0.5, 0.25, 0.25], NONFINITE_ROWS[nonfinite]]), label=PADDED, use_softmax=False
    )


@pytest.mark.unoptimized
@pytest.mark.parametrize("sample_weight", [np.array([True, False]), f32([1, 0])], ids=str)
def test_concrete_invalid_label_in_an_ignored_row(sample_weight, implementation):
    loss = cross_entropy(X, [0, 77], sample_weight=sample_weight, implementation=implementation)
    oracle.assert_close(loss, oracle.cross_entropy(X, PADDED).loss)


@pytest.mark.unoptimized
def test_zero_row_weight_masks_an_infinite_loss(assert_matches):
    input = f32([X[0], MASKED[0]])
    assert_matches(wrt=["input"], **build_hard_call(input, [0, 0], sample_weight=f32([1, 0])))


@pytest.mark.unoptimized
def test_ignored_row_takes_no_cotangent(implementation):
    # Dividing by a count of 0 gives the ignored rows an infinite cotangent.
    arguments = build_hard_call(X, PADDED, reduction="none", implementation=implementation)
    *_, grads = evaluate_with_grads(wrt=["input"], cotangent=f32([1, inf]), **arguments)
    oracle.assert_close(grads["input"], harness.compute_reference(**arguments).grads["input"])


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "options",
    [
        dict(label=np.int32([-100, -100]), weight=W, sample_weight=f32([1, 2])),
        dict(label=Y, sample_weight=np.zeros(2, bool)),
        dict(label=Y, sample_weight=f32([0, 0])),
        dict(label=Y, weight=f32([0, 1, 0])),
        dict(label=Y, normalizer=f32(0)),
    ],
    ids=["ignored", "mask", "row_weights", "class_weights", "normalizer"],
)
def test_zero_denominator(options, assert_matches):
    loss, grads = assert_matches(input=X, z_loss=f32(0.1), softcap=f32(2), **options)
    assert loss == 0
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.unoptimized
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("build_call", [build_hard_call, build_soft_call])
def test_empty_inner_axis(build_call, reduction, assert_matches):
    input = np.zeros((2, 0, 3), np.float32)
    label = input if build_call is build_soft_call else input[..., 0]
    assert_matches(**build_call(input, label, weight=W, reduction=reduction, return_stats=True))


@pytest.mark.parametrize("name", INVALID_LABELS)
def test_concrete_invalid_label_raises(name):
    with pytest.raises(ValueError, match="label"):
        cross_entropy(**INVALID_LABELS[name])


@pytest.mark.unoptimized
@interpreted
@pytest.mark.parametrize(
    "name, reduction", [(name, "mean") for name in INVALID_LABELS] + [("weighted", "none")]
)
def test_traced_invalid_label_gives_nan(name, reduction, implementation):
    arguments = INVALID_LABELS[name] | {"reduction": reduction, "implementation": implementation}
    if implementation == "mosaic_gpu" and name == "probabilities":
        pytest.skip("the kernel takes no probabilities")

    *losses, grads = jax.device_get(evaluate_with_grads(wrt=["input"], **arguments))

    assert np.isnan(grads["input"][1]).all()
    if reduction == "mean":
        assert np.isnan(losses).all()
        return
    expected = harness.compute_reference(**arguments | {"label": PADDED, "ignore_index": -100})
    oracle.assert_close(grads["input"][0], expected.grads["input"][0])
    for loss in losses:
        oracle.assert_close(loss, [expected.loss[0], nan])


def test_zero_probability_on_the_label():
    assert cross_entropy(f32([[0, 0.25, 0.75]]), [0], use_softmax=False) == inf


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("softcap", [None, f32(5)], ids=["uncapped", "capped"])
def test_whole_blocks_of_masked_classes(dtype, softcap, assert_matches):
    input = draw_normal(3, 6200, scale=3, dtype=jnp.dtype(dtype))
    input[0, :6100] = input[1, 100:] = input[2, 2000:4200] = -inf
    _, grads = assert_matches(
        **build_hard_call(input, [6199, 0, 4200], softcap=softcap, z_loss=f32(0.01))
    )
    np.testing.assert_array_equal(grads["input"][input == -inf], 0)


def test_traced_zero_smoothing_is_finite_with_masked_classes(assert_matches):
    assert_matches(wrt=["input"], **build_hard_call(MASKED, [1], label_smoothing=f32(0)))


@pytest.mark.unoptimized
@pytest.mark.parametrize("option", [dict(label_smoothing=0.1), dict(softcap=2.0)], ids=str)
def test_a_finite_mask_is_a_logit(option, assert_matches):
    assert_matches(**build_hard_call(f32([[-1e9, 1, 0]]), [1], **option))


def test_lowest_float_as_a_mask(assert_matches):
    input = draw_normal(2, 5000)
    input[:, 1::2] = np.finfo(np.float32).min
    assert_matches(**build_hard_call(input, [0, 4998]))


@pytest.mark.unoptimized
@pytest.mark.parametrize("offset", [1e6, -1e6])
@pytest.mark.parametrize("class_count", [7, 4500])
@pytest.mark.parametrize("build_call", [build_hard_call, build_soft_call])
def test_large_offset_with_smoothing(build_call, class_count, offset, assert_matches):
    input = draw_normal(3, class_count, scale=3) + f32(offset)
    label = (
        draw_distributions(3, class_count)
        if build_call is build_soft_call
        else draw_labels(3, class_count=class_count)
    )
    assert_matches(**build_call(input, label, label_smoothing=f32(0.1)))


def test_float16_extremes(assert_matches):
    # The loss, 131008, is beyond float16.
    assert_matches(**build_hard_call(np.float16([[65504, -65504, 0]]), [1]))


@interpreted
def test_float16_loss_scaling(assert_matches):
    # Unscaled, nearly every entry of this gradient is below float16's smallest number.
    input, label = draw_normal(4, 3000, dtype=np.float16), draw_labels(4, class_count=3000)
    assert_matches(input=input, label=label, normalizer=2.0**24, cotangent=f32(2**24))


def test_logits_computed_in_the_same_jit(implementation):
    # XLA may compute x * s twice with different rounding, so that x - max is far from 0 at the max.
    x, label = draw_normal(64, 5000, scale=1e12), draw_labels(64, class_count=5000)

    def loss_fn(x, s):
        return cross_entropy(x * s, label, implementation=implementation)

    loss, grad = jax.jit(jax.value_and_grad(loss_fn))(x, f32(0.3))
    oracle.assert_close(loss, oracle.cross_entropy(x * f32(0.3), label).loss)
    assert np.isfinite(grad).all()


@pytest.mark.parametrize("implementation", ["log_softmax", "xla"])
def test_more_than_2_to_the_31_logits_are_never_flattened(implementation):
    row_count, class_count = 16384, 151936
    loss_fn = functools.partial(cross_entropy, implementation=implementation)
    lowered = jax.jit(jax.value_and_grad(loss_fn)).lower(
        jax.ShapeDtypeStruct((row_count, class_count), jnp.bfloat16),
        jax.ShapeDtypeStruct((row_count,), "int32"),
    )
    assert lowered.out_info[1].shape == (row_count, class_count)
    assert str(row_count * class_count) not in lowered.as_text()


@pytest.mark.unoptimized
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_infinite_weight_of_an_unused_class(ignore_index, implementation):
    # Inverse-frequency weights are infinite for a class that never occurs.
    def loss_fn(input):
        options = dict(ignore_index=ignore_index, implementation=implementation)
        return cross_entropy(input, [2, ignore_index], [inf, 2, 4], **options)

    loss, gradient = jax.value_and_grad(loss_fn)(X)
    expected = oracle.cross_entropy(X, [2, -100])
    oracle.assert_close(loss, expected.loss)
    oracle.assert_close(gradient, expected.grads["input"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("nonfinite", [nan, inf])
@pytest.mark.parametrize(
    "implementation, shape",
    [
        ("log_softmax", (24, 50257)),  # Its code does not depend on the shape.
        *itertools.product(
            ["xla", "mosaic_gpu"], [(3, 5), (500, 5), (24, 50257), (43, 100003), (4, 19, 128, 128)]
        ),
    ],
    indirect=["implementation"],
    ids=str,
)
def test_nonfinite_logit_in_an_unmasked_row_propagates(shape, nonfinite, dtype, implementation):
    input = draw_normal(*shape, dtype=jnp.dtype(dtype))
    input[0, 2] = nonfinite
    label = np.ones(np.delete(shape, 1), np.int32)
    step = jax.value_and_grad(cross_entropy)
    loss, gradient = step(input, label, axis=1, implementation=implementation)
    assert np.isnan(loss)
    assert np.isnan(f32(gradient[0])).all()
    assert np.isfinite(f32(gradient[1:])).all()


def test_nan_in_a_zero_weight_row_of_a_large_image_is_masked(assert_matches):
    input, sample_weight = draw_normal(4, 19, 128, 128), np.ones((4, 128, 128), np.float32)
    input[0, 2], sample_weight[0] = nan, 0
    label = np.ones(sample_weight.shape, np.int32)
    assert_matches(input=input, label=label, sample_weight=sample_weight, axis=1, wrt=["input"])


@interpreted
@pytest.mark.parametrize("target_mass", [0, 1e-30, 0.5])
def test_any_soft_target_on_a_masked_class_gives_inf(target_mass, implementation):
    input, label = draw_normal(2, 2048), draw_distributions(2, 2048)
    input[0, 7], label[0, 7] = -inf, target_mass
    options = dict(soft_label=True, reduction="none", implementation=implementation)
    losses = cross_entropy(input, label, **options)
    assert np.isfinite(losses[1]) and (losses[0] == inf if target_mass else np.isfinite(losses[0]))
