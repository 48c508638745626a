"""What follows from the labels alone: indices, validity, class weights and the ranked class."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _class_axis, _formulas
from jax_ce._fused_reduction import reduce_axis
from jax_ce._types import OptionalArray, Rows, ValidatedArguments, has_static_shape

# The gradient of `weight` has a partial sum for each class and each part of the labels.
_PART_SIZE, _MAX_PARTIAL_SUMS = 256, 2**20
_SYMBOLIC_PART_COUNT = 16


class Labels(NamedTuple):
    """A row has either `indices` or a `target`."""

    is_labelled: Array  # Per row; False if every index is `ignore_index`.
    indices: OptionalArray = None  # int32, and 0 where they are ignored or invalid.
    probabilities: OptionalArray = None  # Of each index, and 0 where it is ignored. None for 1.
    is_used: OptionalArray = None  # Per index; False for `ignore_index`.
    is_invalid: OptionalArray = None  # Per index.
    target: OptionalArray = None


def convert_labels(arguments: ValidatedArguments) -> Labels:
    label, ignore_index, axis = arguments.label, arguments.ignore_index, arguments.axis
    if arguments.is_soft_label:
        # Not `ones_like`, which inside `shard_map` would vary along the class axis.
        row_type = jax.typeof(lax.stop_gradient(label).sum(axis, keepdims=True))
        return Labels(
            jnp.ones(row_type.shape, bool, out_sharding=_get_explicit_sharding(row_type)),
            target=label,
        )
    is_float = jnp.issubdtype(label.dtype, jnp.floating)
    if label.dtype.itemsize < 4:
        label = label.astype(jnp.float32 if is_float else jnp.int32)
    is_valid = (label >= 0) & (label < jnp.asarray(arguments.class_count, label.dtype))
    if is_float:
        is_valid &= label == jnp.floor(label)
    # The cast may wrap, as -100 does into uint32; then no label equals the index.
    marker = ignore_index.astype(label.dtype)
    is_exact = (marker.astype(ignore_index.dtype) == ignore_index) & (
        (marker < 0) == (ignore_index < 0)
    )
    is_used = ~(is_exact & (label == marker))
    return Labels(
        is_labelled=is_used.any(axis, keepdims=True),
        indices=jnp.where(is_valid, label, 0).astype(jnp.int32),
        probabilities=jax.tree.map(
            lambda x: jnp.where(is_used, x, 0), arguments.label_probabilities
        ),
        is_used=is_used,
        is_invalid=is_used & ~is_valid,
    )


def _get_explicit_sharding(type: Any) -> Any:
    return type.sharding if type.sharding.mesh.explicit_axes else None


def has_target_outside_unit_interval(rows: Rows) -> Array:
    rows = _class_axis.localize_classes(rows)
    is_outside = ((rows.target < 0) | (rows.target > 1)).astype(jnp.int32)
    is_outside = reduce_axis(_class_axis.mask_padding(rows, is_outside, 0), rows.axis)
    return _class_axis.sum_over_shards(is_outside, rows.class_axis_name) > 0


def find_rank_index(rows: Rows, labels: Labels) -> Array:
    """Returns the first class with the largest target."""
    if labels.target is not None:
        return _class_axis.find_first_maximum(_class_axis.localize_classes(rows), labels.target)
    if labels.probabilities is None:
        return labels.indices
    targets = _class_axis.sum_repeated_indices(rows, lax.stop_gradient(labels.probabilities))
    largest = targets.max(rows.axis, keepdims=True)
    first = jnp.where(targets < largest, _formulas.NO_CLASS, labels.indices).min(
        rows.axis, keepdims=True
    )
    return jnp.where(largest > 0, first, 0)  # The classes that are not listed have a target of 0.


def compute_class_weights(
    rows: Rows, labels: Labels, weight: Array, smoothing: OptionalArray
) -> Array:
    """Returns `t . weight` for each row's smoothed target `t`."""
    rows = _class_axis.localize_classes(rows)
    weight = _class_axis.mask_padding_columns(rows, weight)
    if rows.target is None:
        weights = _gather_weights(weight, rows.indices)
        if labels.probabilities is not None:
            weights = _formulas.multiply_no_nan(labels.probabilities, weights).sum(
                rows.axis, keepdims=True
            )
    else:
        target = _class_axis.mask_padding(rows, rows.target.astype(weight.dtype), 0)
        weight = weight.reshape(_class_axis.get_class_index(rows).shape)
        # Otherwise XLA would merge this sum into the denominator's, and store the products.
        weights = lax.optimization_barrier(_dot(rows.axis, target, weight, rows.has_nonzero_weight))
    weights, weight_sum = _class_axis.sum_over_shards((weights, weight.sum()), rows.class_axis_name)
    if smoothing is None:
        return weights
    # A traced smoothing of 0 must not meet an infinite weight either.
    return (1 - smoothing) * weights + _formulas.multiply_no_nan(
        smoothing, weight_sum / rows.class_count
    )


def _gather(array: Array, *indices: Array) -> Array:
    out_sharding = _get_explicit_sharding(jax.typeof(indices[-1]))
    return array.at[indices].get(mode="fill", fill_value=0, out_sharding=out_sharding)


@jax.custom_jvp
def _gather_weights(weight: Array, indices: Array) -> Array:
    return _gather(weight, indices)


@_gather_weights.defjvp
def _gather_weights_jvp(primals: Any, tangents: Any) -> Any:
    """Transposed, this adds to several partial sums. One would round too often over many rows."""
    (weight, indices), tangent = primals, tangents[0]
    part_count = _SYMBOLIC_PART_COUNT
    if has_static_shape(primals):
        part_count = max(1, min(indices.size // _PART_SIZE, _MAX_PARTIAL_SUMS // weight.size))
    position = jnp.arange(indices.size, dtype=jnp.int32).reshape(indices.shape)
    part_index = jnp.zeros_like(indices) + position % part_count  # Sharded like `indices`.
    # This is always true, but under `vmap` it gives each example its own partial sums.
    copies = jnp.where((indices >= 0).all(), jnp.tile(tangent, (part_count, 1)), 0)
    return _gather_weights(weight, indices), _gather(copies, part_index, indices)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _dot(axis: int, target: Array, weight: Array, has_nonzero_weight: Array) -> Array:
    # A CPU would store the broadcast of each constant that this sum shares with a backend's.
    one = lax.optimization_barrier(jnp.ones((), weight.dtype))
    return -_formulas.multiply_by_target(target, -weight, one).sum(axis, keepdims=True)


@_dot.defjvp
def _dot_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    """Keeps the NaN of rows of weight 0 out. Only derivatives need that, and it costs a copy."""

    def compute_guarded(target: Array, weight: Array, has_nonzero_weight: Array) -> Array:
        target = _formulas.mask_nonfinite(target, has_nonzero_weight)
        return _formulas.multiply_no_nan(target, weight).sum(axis, keepdims=True)

    return jax.jvp(compute_guarded, primals, tangents)
