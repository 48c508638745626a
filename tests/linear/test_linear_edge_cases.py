"""`linear_cross_entropy` on the edge cases of the loss, and on those that chunks add."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from edge_case_tables import EDGE_CASES, INVALID_LABELS
from harness import (
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_uniform,
    evaluate_with_grads,
    f32,
)

from jax_ce import linear_cross_entropy

pytestmark = pytest.mark.unoptimized

ROW_COUNT, HIDDEN_SIZE, CLASS_COUNT = 13, 4, 9
OPERANDS = dict(
    hidden=draw_normal(ROW_COUNT, HIDDEN_SIZE),
    kernel=draw_normal(HIDDEN_SIZE, CLASS_COUNT, seed=1),
    bias=draw_normal(CLASS_COUNT, seed=2),
)
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT)

default_and_kernel = pytest.mark.parametrize("implementation", [None, "mosaic_gpu"], indirect=True)


@pytest.fixture
def assert_matches(implementation):
    return functools.partial(harness.assert_matches_reference, implementation=implementation)


def convert_to_projection(arguments):
    """Returns the call with `input` replaced by operands whose matmul gives the same logits."""
    arguments = dict(arguments)
    input = arguments.pop("input")
    if len(input) == 1:  # Only a bias can mask a class: in the kernel, 0 * -inf is NaN.
        operands = dict(hidden=f32([[1, 2]]), kernel=np.zeros((2, input.size), input.dtype))
        return arguments | operands | {"bias": input[0]}
    return arguments | dict(hidden=input, kernel=np.eye(input.shape[1], dtype=input.dtype))


@default_and_kernel
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (arguments, *_) in EDGE_CASES.items()
        if not {"axis", "use_softmax"} & set(arguments)
    ],
)
def test_table(name, assert_matches):
    arguments, expected, _ = EDGE_CASES[name]
    loss, _ = assert_matches(chunk_size=1, **convert_to_projection(arguments))
    np.testing.assert_allclose(loss, expected, rtol=0, atol=1e-6)


@default_and_kernel
@pytest.mark.parametrize("name, reduction", [("fraction", "none"), ("weighted", "mean")])
def test_invalid_label(name, reduction, implementation):
    arguments = convert_to_projection(INVALID_LABELS[name]) | dict(
        reduction=reduction, implementation=implementation
    )
    with pytest.raises(ValueError, match="label"):
        linear_cross_entropy(**arguments)

    *losses, grads = jax.device_get(evaluate_with_grads(wrt=["hidden", "kernel"], **arguments))
    assert all(np.isnan(loss.flat[-1]) for loss in losses)
    assert np.isnan(grads["hidden"][1]).all()
    assert np.isnan(grads["kernel"]).all()


@pytest.mark.parametrize(
    "masking, reduction", [("ignore_index", "mean"), ("mask", "none"), ("soft_mask", "sum")]
)
def test_nonfinite_values_in_ignored_rows(masking, reduction, assert_matches):
    row_mask = np.arange(ROW_COUNT) % 3 == 1
    hidden = OPERANDS["hidden"].copy()
    hidden[0::3], hidden[2::3] = np.nan, np.inf
    options = {
        "ignore_index": dict(label=np.where(row_mask, LABEL, -100)),
        "mask": dict(label=np.where(row_mask, LABEL, 999), sample_weight=row_mask),
        "soft_mask": dict(
            label=np.where(row_mask[:, None], draw_distributions(ROW_COUNT, CLASS_COUNT), np.nan),
            sample_weight=row_mask,
        ),
    }[masking]
    options |= dict(weight=draw_uniform(CLASS_COUNT), label_smoothing=f32(0.1), softcap=f32(3))
    _, grads = assert_matches(
        **OPERANDS | {"hidden": hidden},
        reduction=reduction,
        chunk_size=3,
        return_stats=True,
        **options,
    )
    np.testing.assert_array_equal(grads["hidden"][~row_mask], 0)


@pytest.mark.parametrize(
    "class_count, dtype", [(5, np.float32), (5, jnp.bfloat16), (40, np.float32)]
)
def test_nan_in_ignored_rows_of_a_large_layer_with_few_classes(class_count, dtype):
    # On a CPU, the weight gradient is summed over blocks of rows, and the last overlaps.
    operands = harness.draw_projection(3101, hidden_size=512, class_count=class_count, dtype=dtype)
    label = draw_labels(3101, class_count=class_count, ignored=0.2)
    label[-1] = 3
    masked = np.where(label[:, None] < 0, dtype(np.nan), operands["hidden"])
    for hidden in (operands["hidden"], masked):
        harness.assert_matches_reference(
            **operands | {"hidden": hidden}, label=label, grad_rtol=2 * oracle.get_tolerance(dtype)
        )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_ignored_rows_of_a_single_chunk(reduction):
    # The chunk has a quarter or half of the rows, sorted, or all of them in their order.
    operands = harness.draw_projection(520, hidden_size=256, class_count=4500)
    for ignored in (0.9, 0.6, 0.2):
        label = draw_labels(520, class_count=4500, ignored=ignored)
        hidden = np.where(label[:, None] < 0, np.nan, operands["hidden"])
        harness.assert_matches_reference(
            **operands | {"hidden": hidden}, label=label, reduction=reduction
        )


@default_and_kernel
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_rows_of_weight_zero(reduction, assert_matches):
    row_mask = np.arange(ROW_COUNT) % 3 == 1
    assert_matches(
        **OPERANDS | {"hidden": np.where(row_mask[:, None], OPERANDS["hidden"], np.nan)},
        label=np.where(row_mask, LABEL, 999),
        sample_weight=f32(row_mask),
        reduction=reduction,
        chunk_size=3,
        wrt=list(OPERANDS),
    )


@default_and_kernel
@pytest.mark.parametrize("reduction", [pytest.param("mean", marks=pytest.mark.interpreted), "none"])
def test_one_program_handles_any_count_of_ignored_rows(reduction, implementation):
    cotangent = draw_normal(ROW_COUNT, seed=3) if reduction == "none" else f32(2)
    options = dict(reduction=reduction, chunk_size=4, implementation=implementation)

    def step(operands, label):
        def loss_fn(operands):
            return linear_cross_entropy(label=label, return_stats=True, **operands, **options)

        loss, pullback, stats = jax.vjp(loss_fn, operands, has_aux=True)
        return loss, stats, *pullback(cotangent)

    compiled = jax.jit(step).lower(OPERANDS, LABEL).compile()
    for unmasked_count in (0, 1, 3, 4, 5, 8, 12, 13):  # Around the chunk boundaries.
        label = np.where(
            np.random.default_rng(unmasked_count).permutation(ROW_COUNT) < unmasked_count,
            LABEL,
            -100,
        )
        expected = harness.compute_reference(
            **OPERANDS, label=label, cotangent=cotangent, **options
        )
        loss, stats, grads = compiled(OPERANDS, label)
        oracle.assert_close(loss, expected.loss)
        harness.assert_stats_match(stats, expected)
        for name, grad in grads.items():
            oracle.assert_close(
                grad, expected.grads[name], name=f"{name} with {unmasked_count} rows"
            )


@default_and_kernel
@pytest.mark.parametrize("leading", [(), (1,), (2, 0), (2, 1, 3, 2)], ids=str)
def test_leading_shapes(leading, assert_matches):
    operands = OPERANDS | {"hidden": draw_normal(*leading, HIDDEN_SIZE)}
    label = draw_labels(*leading, class_count=CLASS_COUNT)
    assert_matches(**operands, label=label, reduction="none", chunk_size=5, return_stats=True)


@default_and_kernel
def test_default_chunks_on_a_long_batch(assert_matches):
    label = draw_labels(9001, class_count=CLASS_COUNT, ignored=0.3)
    assert_matches(**OPERANDS | {"hidden": draw_normal(9001, HIDDEN_SIZE)}, label=label)


def test_eager_call():
    harness.assert_matches_reference(**OPERANDS, label=LABEL, chunk_size=5, jit=False)


def test_nested_lists():
    loss = linear_cross_entropy(
        label=LABEL.tolist(), **{k: v.tolist() for k, v in OPERANDS.items()}
    )
    oracle.assert_close(loss, harness.compute_reference(**OPERANDS, label=LABEL).loss)


@default_and_kernel
def test_tied_embedding_gets_both_gradients(implementation):
    embedding, tokens = (
        OPERANDS["kernel"].T,
        draw_labels(ROW_COUNT, class_count=CLASS_COUNT, seed=1),
    )

    def loss_fn(embedding):
        options = dict(chunk_size=5, implementation=implementation)
        return linear_cross_entropy(embedding[tokens], embedding.T, LABEL, **options)

    grads = oracle.linear_cross_entropy(embedding[tokens], embedding.T, LABEL).grads
    expected = grads["kernel"].T + np.eye(CLASS_COUNT)[tokens].T @ grads["hidden"]
    oracle.assert_close(jax.jit(jax.grad(loss_fn))(embedding), expected)


def test_name_becomes_a_scope():
    loss_fn = functools.partial(linear_cross_entropy, label=LABEL, name="caption_loss")
    assert "caption_loss" in jax.jit(loss_fn).lower(**OPERANDS).as_text(debug_info=True)
