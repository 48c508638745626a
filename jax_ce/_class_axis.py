"""Indexing and reductions along a class axis that may be padded or sharded."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _formulas
from jax_ce._fused_reduction import MAXIMUM, MINIMUM_INDEX, reduce_axis
from jax_ce._types import AxisName, LoweringContext, OptionalArray, Rows, RowSums, has_static_shape

_MAX_COMPARED_INDICES = 4  # Up to this many indices per row, a comparison with each is cheap.
_MAX_COMPARED_CLASSES = 256  # Comparing an index with more costs a CPU more than scattering it.


def get_axis_names(axis_name: AxisName | None) -> tuple[str, ...]:
    return tuple(jax.tree.leaves(axis_name))


def get_shard_count(axis_name: AxisName | None) -> int:
    return math.prod(map(lax.axis_size, get_axis_names(axis_name)))


def get_class_offset(axis_name: AxisName | None, shard_size: int) -> Array | int:
    """Returns the global index of this device's first class."""
    return 0 if axis_name is None else lax.axis_index(axis_name) * shard_size


def sum_over_shards[Tree](tree: Tree, axis_name: AxisName | None) -> Tree:
    return tree if axis_name is None else lax.psum(tree, axis_name)


def maximize_over_shards(array: Array, axis_name: AxisName | None) -> Array:
    return array if axis_name is None else lax.pmax(array, axis_name)


def sum_classes(rows: Rows, values: Array) -> Array:
    """Returns each row's sum over the columns of all devices, padding included."""
    total = values.sum(rows.axis, values.dtype, keepdims=True)
    return sum_over_shards(total, rows.class_axis_name)


def sum_valid_classes(rows: Rows, values: Array) -> Array:
    """Returns each row's sum over the columns of all devices, without the padding."""
    return sum_classes(rows, mask_padding(rows, values, 0))


def _get_shard_size(rows: Rows) -> int:
    return rows.column_count - rows.alignment_padding


def get_class_limit(rows: Rows) -> OptionalArray:
    """Returns the local index at which padding starts, or None if no device has padding."""
    if rows.column_count * get_shard_count(rows.class_axis_name) == rows.class_count:
        return None
    offset = get_class_offset(rows.class_axis_name, _get_shard_size(rows))
    return jnp.clip(jnp.asarray(rows.class_count - offset, jnp.int32), 0, _get_shard_size(rows))


def mask_padding_columns(rows: Rows, array: Array) -> Array:
    """Zeroes the padding along the last axis of a per-class array. 0 * NaN would spread."""
    if (limit := get_class_limit(rows)) is None:
        return array
    return jnp.where(lax.broadcasted_iota(jnp.int32, array.shape, array.ndim - 1) < limit, array, 0)


def localize_classes(rows: Rows) -> Rows:
    """Makes the indices relative to this device's classes, and sets `class_limit` if needed.

    The index of a class on another device becomes `column_count`, which matches no column.
    """
    shard_size = _get_shard_size(rows)
    offset = get_class_offset(rows.class_axis_name, shard_size)
    if (limit := get_class_limit(rows)) is not None:
        rows = rows.replace(class_limit=jnp.zeros_like(rows.row_mask, jnp.int32) + limit)
    if rows.class_axis_name is None:
        return rows

    def localize(index: Array) -> Array:
        is_local = (index >= offset) & (index < offset + shard_size)
        return jnp.where(is_local, index - offset, rows.column_count)

    indices, rank_index = jax.tree.map(localize, (rows.indices, rows.rank_index))
    return rows.replace(indices=indices, rank_index=rank_index)


def get_class_index(rows: Rows) -> Array:
    """Returns each column's local index, in a shape that broadcasts against the logits."""
    shape = [rows.column_count if axis == rows.axis else 1 for axis in range(-rows.input.ndim, 0)]
    index = lax.broadcasted_iota(jnp.int32, shape, len(shape) + rows.axis)
    return _formulas.add_optional(index, rows.first_column)


def slice_classes(rows: Rows, start: Array | int, size: int) -> Rows:
    """Returns the rows with only `size` columns, which keep their indices."""

    def select(array: Array) -> Array:
        if isinstance(start, int):
            return lax.slice_in_dim(array, start, start + size, axis=rows.axis)
        axis = rows.axis % array.ndim
        return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)

    input, target = jax.tree.map(select, (rows.input, rows.target))
    teacher = rows.teacher and rows.teacher.replace(input=select(rows.teacher.input))
    return rows.replace(input=input, target=target, teacher=teacher, first_column=jnp.int32(start))


def get_valid_mask(rows: Rows) -> OptionalArray:
    """Returns False in padding, or None if there is none."""
    return None if rows.class_limit is None else get_class_index(rows) < rows.class_limit


def mask_padding(rows: Rows, values: Array, fill_value: float) -> Array:
    is_valid = get_valid_mask(rows)
    return values if is_valid is None else jnp.where(is_valid, values, fill_value)


def mask_gradient(rows: Rows, has_gradient: Array, gradient: Array) -> Array:
    """Zeroes the padding, and the rows in which `has_gradient` is False."""
    return mask_padding(rows, jnp.where(has_gradient, gradient, 0), 0)


def gather_classes(rows: Rows, values: Array, indices: Array, context: LoweringContext) -> Array:
    """Returns `values` at local `indices`, and 0 for a class on another device."""
    axis, index_count = rows.axis, indices.shape[rows.axis]
    prefers_gather = context.platform in ("cpu", "cuda") and context.is_unpartitioned
    if prefers_gather and has_static_shape(values) and 0 < values.size < 2**31:
        # Flat indices are faster than `take_along_axis`, which builds an index for each axis.
        inner = math.prod(values.shape[axis:][1:])
        clipped = jnp.minimum(indices, rows.column_count - 1).reshape(-1, index_count, inner)
        outer_index, _, inner_index = jnp.indices(clipped.shape, jnp.int32, sparse=True)
        flat_index = (outer_index * rows.column_count + clipped) * inner + inner_index
        gathered = (
            values.ravel()
            .at[flat_index]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
            .reshape(indices.shape)
        )
        return jnp.where(indices < rows.column_count, gathered, 0)
    is_sharded = any(jax.typeof(values).sharding.spec)
    if (prefers_gather or index_count > _MAX_COMPARED_INDICES) and not is_sharded:
        return jnp.take_along_axis(values, indices, axis, mode="fill", fill_value=0)
    # A masked sum reads the whole row, but stays on the devices that hold it.
    is_selected = jnp.expand_dims(get_class_index(rows), axis) == jnp.expand_dims(indices, axis - 1)
    return jnp.where(is_selected, jnp.expand_dims(values, axis), 0).sum(axis - 1)


def gather_over_shards(
    rows: Rows, values: Array, indices: Array, context: LoweringContext
) -> Array:
    """Returns `values` at local `indices`, from whichever device holds each class."""
    return sum_over_shards(gather_classes(rows, values, indices, context), rows.class_axis_name)


def has_many_indices(rows: Rows) -> bool:
    """Returns whether comparing all pairs of a row's indices costs more than a pass over it."""
    pair_count = rows.indices.shape[rows.axis] ** 2
    return isinstance(rows.column_count, int) and pair_count > rows.column_count


def prefers_comparing_indices(rows: Rows) -> bool:
    """Returns whether comparing every class with each index is faster than a scatter."""
    is_short = isinstance(rows.column_count, int) and rows.column_count <= _MAX_COMPARED_CLASSES
    return is_short and rows.indices.shape[rows.axis] <= _MAX_COMPARED_INDICES


def sum_matching_values(rows: Rows, values: Array, classes: Array) -> Array:
    """Returns, for each of `classes`, the sum of the `values` that `rows.indices` assigns to it."""
    count = rows.indices.shape[rows.axis]
    pairs = zip(*(jnp.split(x, count, rows.axis) for x in (rows.indices, values)), strict=True)
    matches = (jnp.where(classes == index, value, 0) for index, value in pairs)
    return _formulas.add_optional(*matches)


def sum_repeated_indices(rows: Rows, values: Array) -> Array:
    """Returns, for each of `rows.indices`, the sum of the `values` that have the same index."""
    axis, index_count = rows.axis, rows.indices.shape[rows.axis]
    if index_count <= _MAX_COMPARED_INDICES:  # Unlike a reduction, this fuses on a CPU.
        return sum_matching_values(rows, values, rows.indices)

    # A CPU vectorizes the comparisons only along the last axis of stored arrays.
    indices, values = lax.optimization_barrier(
        [jnp.moveaxis(x, axis, -1) for x in (rows.indices, values)]
    )
    matches = jnp.where(indices[..., None] == indices[..., None, :], values[..., None, :], 0)
    return jnp.moveaxis(reduce_axis(matches, -1)[..., 0], -1, axis)


def _scatter(scatter: Callable[..., Array], rows: Rows, array: Array, values: Array) -> Array:
    """With the row axes as batch dimensions, XLA keeps each row's updates on its device."""
    class_axis = rows.axis % array.ndim
    row_axes = tuple(axis for axis in range(array.ndim) if axis != class_axis)
    dimensions = lax.ScatterDimensionNumbers((), (class_axis,), (class_axis,), row_axes, row_axes)
    return scatter(
        array, rows.indices[..., None], values.astype(array.dtype), dimensions, mode="drop"
    )


def set_classes(rows: Rows, array: Array, values: Array) -> Array:
    """Overwrites `array` at the local `rows.indices`. Repeated indices must have equal values."""
    return _scatter(lax.scatter, rows, array, values)


def add_to_classes(rows: Rows, array: Array, values: Array) -> Array:
    if not _formulas.has_several_indices(rows) or prefers_comparing_indices(rows):
        # Unlike a scatter, this fuses.
        return array + sum_matching_values(rows, values, get_class_index(rows))
    return _scatter(lax.scatter_add, rows, array, values)


def find_first_maximum(rows: Rows, values: Array) -> Array:
    """Returns the global index of each row's first maximum, outside the padding."""
    values = mask_padding(rows, lax.stop_gradient(values).astype(rows.dtype), -jnp.inf)
    row_max = maximize_over_shards(reduce_axis(values, rows.axis, MAXIMUM), rows.class_axis_name)
    # Two reductions are several times as fast as `jnp.argmax` on a CPU.
    index = jnp.where(values < row_max, _formulas.NO_CLASS, get_class_index(rows))
    return _globalize_prediction(rows, reduce_axis(index, rows.axis, MINIMUM_INDEX))


def _globalize_prediction(rows: Rows, prediction: Array) -> Array:
    if rows.class_axis_name is None:
        return prediction
    offset = get_class_offset(rows.class_axis_name, _get_shard_size(rows))
    prediction = jnp.where(prediction == _formulas.NO_CLASS, prediction, prediction + offset)
    return lax.pmin(prediction, rows.class_axis_name)


def all_reduce_sums(rows: Rows, sums: RowSums) -> RowSums:
    """Combines each device's sums into those of the whole row."""
    if rows.class_axis_name is None:
        return sums
    row_max = lax.pmax(sums.row_max, rows.class_axis_name)
    shift = _formulas.compute_shift(row_max, rows.transform)
    sums = sums._replace(shift=_formulas.compute_shift(sums.row_max, rows.transform))
    sums = _formulas.rebase_sums(sums, row_max, shift, rows.transform.scale)
    prediction = jax.tree.map(functools.partial(_globalize_prediction, rows), sums.prediction)
    totals = lax.psum(
        sums._replace(row_max=None, shift=None, prediction=None), rows.class_axis_name
    )
    return totals._replace(row_max=row_max, shift=shift, prediction=prediction)
