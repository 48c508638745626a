"""The containers, dtypes and spellings that `cross_entropy` accepts."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_matches_reference,
    compute_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_uniform,
    evaluate_with_grads,
    f32,
)

from jax_ce import cross_entropy

pytestmark = pytest.mark.unoptimized

X = draw_normal(6, 5, scale=2)
Y = draw_labels(6, class_count=5)


def test_positional_arguments_are_paddles():
    parameters = inspect.signature(cross_entropy).parameters.values()
    positional = [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == [
        ("input", inspect.Parameter.empty),
        ("label", inspect.Parameter.empty),
        ("weight", None),
        ("ignore_index", -100),
        ("reduction", "mean"),
        ("soft_label", False),
        ("axis", -1),
        ("use_softmax", True),
        ("label_smoothing", 0.0),
        ("name", None),
    ]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist])
def test_containers(convert):
    arrays = dict(input=X, label=Y, weight=draw_uniform(5), sample_weight=draw_uniform(6))
    loss = cross_entropy(**{name: convert(array) for name, array in arrays.items()})
    assert isinstance(loss, jax.Array)
    oracle.assert_close(loss, compute_reference(**arrays).loss)


def test_logits_written_as_whole_numbers():
    input, label = [[2, 1, 0], [0, 1, 3]], [0, 2]
    oracle.assert_close(cross_entropy(input, label), oracle.cross_entropy(input, label).loss)


def test_one_row_with_a_python_label():
    oracle.assert_close(cross_entropy(X[0], 3), oracle.cross_entropy(X[0], 3).loss)


def test_float64_numpy_without_x64():
    loss = cross_entropy(
        X.astype(np.float64), Y.astype(np.int64), draw_uniform(5, dtype=np.float64)
    )
    assert loss.dtype == np.float32
    oracle.assert_close(loss, oracle.cross_entropy(X, Y, draw_uniform(5)).loss)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "uint32", "float16", "bfloat16"]
)
def test_narrow_labels_with_a_class_count_beyond_their_range(dtype):
    label = np.array([0, 44, 127]).astype(jnp.dtype(dtype))
    assert_matches_reference(input=draw_normal(3, 300), label=label, weight=draw_uniform(300))


def test_uint8_mask_with_255_ignored(implementation):
    label = np.uint8([0, 255, 4, 1, 255, 2])
    assert_matches_reference(input=X, label=label, ignore_index=255, implementation=implementation)


def test_unsigned_label_is_not_a_negative_ignore_index():
    # 156 has the bits of -100.
    assert_matches_reference(input=draw_normal(2, 200), label=np.uint8([156, 3]))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64"])
def test_wide_labels_do_not_promote_float32(dtype, implementation):
    arguments = dict(input=X, label=Y.astype(dtype), weight=draw_uniform(5, dtype=np.float64))
    with jax.enable_x64(True):
        loss, _, grads = evaluate_with_grads(
            wrt=["input"], implementation=implementation, **arguments
        )
    assert loss.dtype == grads["input"].dtype == np.float32
    oracle.assert_close(loss, compute_reference(**arguments).loss)
    oracle.assert_close(grads["input"], compute_reference(**arguments).grads["input"])


def test_float_hard_labels_have_zero_gradient(implementation):
    _, _, grads = evaluate_with_grads(
        wrt=["label"], input=X, label=f32(Y), implementation=implementation
    )
    np.testing.assert_array_equal(grads["label"], np.zeros(6))


@pytest.mark.parametrize(
    "input, label", [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "bfloat16")]
)
def test_soft_labels_of_another_dtype(input, label, implementation):
    soft = draw_distributions(6, 5, dtype=jnp.dtype(label))
    input = X.astype(jnp.dtype(input))
    assert_matches_reference(
        input=input, label=soft, soft_label=True, implementation=implementation
    )


def test_integer_one_hot_labels(implementation):
    one_hot = np.eye(5, dtype=np.int32)[Y]
    assert_matches_reference(input=X, label=one_hot, soft_label=True, implementation=implementation)


def test_integer_options():
    weights = dict(weight=np.int32([1, 2, 3, 4, 5]), sample_weight=np.int32([1, 0, 2, 1, 1, 3]))
    assert_matches_reference(
        input=X, label=Y, normalizer=np.int32(7), softcap=3, label_smoothing=1, **weights
    )


def test_bfloat16_options():
    half = {"dtype": jnp.bfloat16}
    weights = dict(weight=draw_uniform(5, **half), sample_weight=draw_uniform(6, **half))
    scalars = {
        name: draw_uniform(high=1, **half) for name in ("label_smoothing", "z_loss", "softcap")
    }
    assert_matches_reference(input=X.astype(jnp.bfloat16), label=Y, **weights, **scalars)


def test_traced_ignore_index(implementation):
    assert_matches_reference(input=X, label=Y, ignore_index=Y[0], implementation=implementation)


@pytest.mark.parametrize("soft_label", [False, True])
@pytest.mark.parametrize(
    "label", [Y, Y[:, None], draw_distributions(6, 5)], ids=lambda y: str(y.shape)
)
def test_with_smoothing_the_shape_selects_the_label_form(label, soft_label):
    assert_matches_reference(
        input=X, label=label, soft_label=soft_label, label_smoothing=0.2, reduction="none"
    )


def test_traced_zero_smoothing_takes_either_label_form():
    soft, options = draw_distributions(6, 5), dict(input=X, label_smoothing=f32(0), wrt=[])
    loss, *_ = evaluate_with_grads(label=soft, **options)
    oracle.assert_close(loss, oracle.cross_entropy(X, soft, soft_label=True).loss)
    loss, *_ = evaluate_with_grads(label=Y, soft_label=True, **options)
    oracle.assert_close(loss, oracle.cross_entropy(X, Y).loss)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -2, -3])
def test_axis_of_a_cube(axis):
    # All sizes are equal, so a wrong axis does not raise a shape error.
    row_arrays = dict(label=draw_labels(4, 4, class_count=4), sample_weight=draw_uniform(4, 4))
    assert_matches_reference(
        input=draw_normal(4, 4, 4),
        weight=draw_uniform(4),
        axis=axis,
        reduction="none",
        **row_arrays,
    )


@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (1, 1)], ids=str)
def test_broadcast_mask_counts_every_row_it_covers(shape):
    mask = np.arange(np.prod(shape)).reshape(shape) != 1
    assert_matches_reference(input=X.reshape(2, 3, 5), label=Y.reshape(2, 3), sample_weight=mask)


def test_name_becomes_a_scope():
    lowered = jax.jit(lambda x: cross_entropy(x, Y, name="caption_loss")).lower(X)
    assert "caption_loss" in lowered.as_text(debug_info=True)
