"""`SparseLabel` in `cross_entropy`, `linear_cross_entropy` and `CrossEntropyLoss`."""

import jax
import numpy as np
import oracle
import pytest
from compiled_program import (
    count_bytes,
    make_spec,
    measure_temporary_bytes,
)
from harness import (
    OPTIONS,
    assert_matches_reference,
    build_options,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_uniform,
    evaluate_with_grads,
    f32,
)
from jax.sharding import PartitionSpec as P
from mesh_harness import assert_class_parallel_matches, assert_sharded_matches, create_mesh
from transformation_harness import TRANSFORMATIONS, assert_transformed_matches

from jax_ce import CrossEntropyLoss, SparseLabel, cross_entropy

pytestmark = pytest.mark.unoptimized

ROW_SHAPE, CLASS_COUNT = (4, 5), 12


def draw_operands(function, class_count=CLASS_COUNT):
    if function == "logits":
        return {"input": draw_normal(*ROW_SHAPE, class_count, scale=2)}
    return draw_projection(*ROW_SHAPE, hidden_size=3, class_count=class_count) | {"chunk_size": 3}


OPERANDS = {function: draw_operands(function) for function in ("logits", "linear")}
INDICES = draw_labels(*ROW_SHAPE, 3, class_count=CLASS_COUNT, ignored=0.3)
INDICES[0, :2] = [-100, -100, -100], [7, 2, 7]
PROBABILITIES = draw_uniform(*ROW_SHAPE, 3, low=0.1, high=0.5)
PROBABILITIES[0, 1] = 0.3, 0.4, 0.3  # Class 7 has the largest target only after the addition.
LABEL = dict(label=INDICES, label_probabilities=PROBABILITIES)
ALL_OPTIONS = {name: levels[-1] for name, levels in OPTIONS.items()} | {"label": "sparse"}


# The gradient compares a few classes with each index, and scatters into many.
CLASS_COUNTS = [CLASS_COUNT, 1032]


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
@pytest.mark.parametrize("function, reduction", [("logits", "none"), ("linear", "mean")])
def test_all_options(function, reduction, class_count, implementation):
    case = ALL_OPTIONS | {"reduction": reduction, "ignore_index": "ignore_default"}
    if function == "logits":
        shape = 4, class_count, 16  # A CPU reduces such an axis in slices of the classes.
        arguments = build_options(case, shape, 1) | dict(input=draw_normal(*shape), axis=1)
    else:
        arguments = build_options(case, (*ROW_SHAPE, class_count)) | draw_operands(
            function, class_count
        )
    assert_matches_reference(implementation=implementation, **arguments)


@pytest.mark.interpreted
@pytest.mark.parametrize("class_count", CLASS_COUNTS)
@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_repeated_indices_add_and_ignored_entries_may_hold_nan(dtype, class_count, implementation):
    input = draw_operands("logits", class_count)["input"].astype(dtype)
    input[0, 0] = np.nan
    _, grads = assert_matches_reference(
        input=input,
        label=INDICES,
        label_probabilities=np.where(INDICES == -100, np.nan, PROBABILITIES),
        return_stats=True,
        implementation=implementation,
    )
    np.testing.assert_array_equal(grads["label_probabilities"][INDICES == -100], 0)


@pytest.mark.parametrize("class_count", [10, 50])  # Fewer classes than pairs of indices, and more.
def test_many_repeated_indices_with_a_16_bit_gradient(class_count):
    assert_sharded_matches(
        create_mesh("explicit"),
        dict(input=P("data", None, "model")),
        input=draw_normal(*ROW_SHAPE, class_count, dtype=jax.numpy.bfloat16),
        label=draw_labels(*ROW_SHAPE, 5, class_count=4) * 3,
        label_probabilities=draw_uniform(*ROW_SHAPE, 5, low=0.1, high=0.3),
        return_stats=True,
    )


def test_zero_probability_on_a_masked_class_is_finite(implementation):
    loss, _ = assert_matches_reference(
        input=f32([[-np.inf, 1, 0]]),
        label=np.int32([[0, 1]]),
        label_probabilities=f32([[0, 1]]),
        wrt=["input"],
        implementation=implementation,
    )
    np.testing.assert_allclose(loss, 0.313262, rtol=0, atol=1e-6)


def test_probabilities_as_input():
    input = draw_uniform(*ROW_SHAPE, CLASS_COUNT, low=0.1, high=1)
    assert_matches_reference(input=input, use_softmax=False, return_stats=True, **LABEL)


def test_probabilities_as_input_with_many_repeated_indices():
    assert_matches_reference(
        input=draw_uniform(2, 6, low=0.1, high=1),
        label=np.int32([[0, 5, 5, 2, -100, 0, 1], [3, 3, 3, 3, 4, 1, 0]]),
        label_probabilities=draw_uniform(2, 7, low=0.1, high=1),
        use_softmax=False,
        label_smoothing=0.1,
    )


def test_loss_module_equals_the_dense_soft_label():
    input, weight = f32([[2, 1, 0], [0, 1, 3]]), f32([1, 2, 4])
    label = SparseLabel([[0, 1], [2, 1]], [[0.5, 0.5], [0.75, 0.25]])
    oracle.assert_close(CrossEntropyLoss(weight)(input, label), 0.741174)


def test_invalid_index_raises_when_concrete_and_gives_nan_when_traced():
    input, indices, probabilities = draw_normal(2, 3), np.int32([[0, 1], [2, 3]]), f32([[1, 1]] * 2)
    with pytest.raises(ValueError, match="label"):
        cross_entropy(input, SparseLabel(indices, probabilities))
    *losses, grads = evaluate_with_grads(
        wrt=["input"],
        input=input,
        label=indices,
        label_probabilities=probabilities,
        reduction="none",
    )
    np.testing.assert_array_equal(np.isnan(losses), [[False, True]] * 2)
    np.testing.assert_array_equal(np.isnan(grads["input"]), [[False] * 3, [True] * 3])


# `test_log_probs.py` transforms an output layer with several indices in every way.
@pytest.mark.parametrize(
    "function, transformation",
    [*(("logits", name) for name in TRANSFORMATIONS), ("linear", "vmap_of_grad")],
)
def test_transformations(function, transformation):
    assert_transformed_matches(
        transformation,
        reduction="none",
        cotangent=draw_normal(*ROW_SHAPE),
        **OPERANDS[function] | LABEL,
    )


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize("function", OPERANDS)
@pytest.mark.parametrize("class_count", CLASS_COUNTS)
def test_sharded_rows_and_classes(function, class_count, axis_types):
    specs = dict.fromkeys(["hidden", *LABEL], P("data"))
    specs |= dict(input=P("data", None, "model"), kernel=P(None, "model"), bias=P("model"))
    assert_sharded_matches(
        create_mesh(axis_types), specs, **draw_operands(function, class_count) | LABEL
    )


@pytest.mark.parametrize("function, wrapper", [("logits", "pmap"), ("linear", "grad_of_shard_map")])
def test_class_axis_name(function, wrapper):
    options = dict(weight=draw_uniform(CLASS_COUNT), label_smoothing=0.1, return_stats=True)
    assert_class_parallel_matches(wrapper, **OPERANDS[function] | LABEL | options)


@pytest.mark.parametrize("entry_count", [2, 64])
def test_no_dense_target_is_materialized(entry_count):
    input = make_spec(512, 50257)
    label = SparseLabel(make_spec(512, entry_count, dtype="int32"), make_spec(512, entry_count))
    step = jax.value_and_grad(cross_entropy)
    assert measure_temporary_bytes(step, input, label) < 0.05 * count_bytes(input)


def test_memory_does_not_grow_with_the_pairs_of_indices():
    input = make_spec(64, 32000, dtype="bfloat16")
    label = SparseLabel(make_spec(64, 1024, dtype="int32"), make_spec(64, 1024))
    step = jax.value_and_grad(cross_entropy, has_aux=True)
    temporary_bytes = measure_temporary_bytes(
        lambda *operands: step(*operands, return_stats=True), input, label
    )
    assert temporary_bytes < 3 * count_bytes(make_spec(*input.shape))
