"""Reductions over the class axis that, on a CPU too, store nothing of the logits' size."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ce import _class_axis
from jax_ce._fused_reduction import MAXIMUM, SUM, Reducer, reduce_axis
from jax_ce._rowwise import xla_cpu
from jax_ce._types import LoweringContext, Rows

# A loop adds in sequence, so a long float sum is split into parts to bound its rounding error.
_MIN_PART_SIZE, _MAX_PART_SIZE = 128, 512
_MAX_LIBRARY_MAXIMUM_SIZE = 4096  # In classes.
_MAX_UNROLLED_MAXIMUM_SIZE = 79  # LLVM unrolls so short a row, and with AVX-512 gathers each class.
_SPLIT_CLASS_COUNTS, _SPLIT_16_BIT_CLASS_COUNTS = (*range(21, 24), *range(28, 32)), range(11, 16)
_UNROLLED_SLICE_COUNT = 8  # More would compile slowly.
_MAX_SLICES_PER_STEP = 4  # Each step of a loop reads and writes the total once.
_MAX_STEP_COUNT, _MIN_STEP_SIZE = 64, 2**19  # XLA gives a step with fewer logits one thread.

_SliceFunction = Callable[[Array | int, int], Array]  # Of the first class and the class count.


def reduce_classes(
    compute: Callable[[Rows], Array], rows: Rows, context: LoweringContext, reducer: Reducer = SUM
) -> Array:
    """Returns the reduction of `compute(rows)` over this device's columns, as a per-row array.

    `compute` must be elementwise, as it may be called on slices of the classes.
    """
    axis = rows.axis
    if not xla_cpu.is_single_cpu(rows, context):
        # Fused with the sum over rows, this would store its operands on a CPU.
        return xla_cpu.materialize(_reduce(compute(rows), axis, reducer), context)
    if _is_tiny(rows):
        return _reduce(compute(rows), axis, reducer)
    class_count = rows.column_count
    if rows.class_limit is not None and not rows.class_axis_name:  # A slice is faster than a mask.
        rows, class_count = rows.replace(class_limit=None), rows.class_count

    def compute_slice(start: Array | int, size: int) -> Array:
        return compute(_class_axis.slice_classes(rows, start, size))

    if xla_cpu.has_long_inner_axis(rows):
        needs_loop = class_count > _UNROLLED_SLICE_COUNT and not xla_cpu.is_small(rows)
        combine = _combine_in_loop if needs_loop else _combine_unrolled
        combined = combine(compute_slice, class_count, rows, reducer)
        combined = xla_cpu.store_elementwise(combined, combined.dtype, rows, context)
        return lax.optimization_barrier(_reduce(combined, axis, reducer))
    if reducer != MAXIMUM and _prefers_separate_remainder(rows, class_count):
        split = class_count - class_count % xla_cpu.VECTOR_SIZE
        first, second = compute_slice(0, split), compute_slice(split, class_count - split)
        return reducer.combine(
            reduce_axis(first, axis, reducer), reduce_axis(second, axis, reducer)
        )
    if class_count <= _MAX_PART_SIZE or reducer != SUM:
        return reduce_axis(compute_slice(0, class_count), axis, reducer)
    sizes = range(_MAX_PART_SIZE, _MIN_PART_SIZE - 1, -1)
    part_size = next((size for size in sizes if class_count % size == 0), _MAX_PART_SIZE)
    part_count, remainder = divmod(class_count, part_size)
    values = compute_slice(0, class_count - remainder)
    shape = (*values.shape[:axis], part_count, part_size, *values.shape[axis:][1:])
    parts = reduce_axis(values.reshape(shape), axis, SUM).squeeze(axis)
    total = lax.optimization_barrier(_reduce(parts, axis, SUM))
    if remainder:
        total += reduce_axis(compute_slice(class_count - remainder, remainder), axis, SUM)
    return total


def sum_valid_classes(
    compute: Callable[[Rows], Array], rows: Rows, context: LoweringContext
) -> Array:
    """Returns the sum of `compute(rows)` over the columns of all devices, without the padding."""
    total = reduce_classes(
        lambda rows: _class_axis.mask_padding(rows, compute(rows), 0), rows, context
    )
    return _class_axis.sum_over_shards(total, rows.class_axis_name)


def find_maximum(rows: Rows, context: LoweringContext) -> Array:
    """Returns the largest input of each row on this device, outside the padding."""
    is_ordinary = not xla_cpu.is_single_cpu(rows, context) or _has_fast_library_maximum(rows)
    if rows.class_limit is None and is_ordinary:
        return rows.input.max(rows.axis, keepdims=True).astype(rows.dtype)  # Needs no wide copy.

    # Without a factor, LLVM would narrow an unrolled maximum back to scalar float16 code.
    factor = 2 if rows.input.dtype == jnp.float16 else 1

    def compute(rows: Rows) -> Array:
        return _class_axis.mask_padding(rows, rows.input.astype(rows.dtype) * factor, -jnp.inf)

    return reduce_classes(compute, rows, context, MAXIMUM) / factor


def _has_fast_library_maximum(rows: Rows) -> bool:
    """Returns whether XLA's CPU library, which compiles nothing, is as fast as a fused loop."""
    max_count = _MAX_LIBRARY_MAXIMUM_SIZE if xla_cpu.is_small(rows) else _MAX_UNROLLED_MAXIMUM_SIZE
    return (
        rows.input.dtype == jnp.float32
        and rows.axis == -1
        and xla_cpu.MIN_VECTOR_AXIS <= rows.column_count <= max_count
    )


def _prefers_separate_remainder(rows: Rows, class_count: int) -> bool:
    """Returns whether one loop would leave many classes to scalar code, where two vectorize."""
    if class_count in _SPLIT_16_BIT_CLASS_COUNTS:
        return rows.input.dtype.itemsize == 2
    return class_count in _SPLIT_CLASS_COUNTS and rows.target is None  # A target's sums would lose.


def _is_tiny(rows: Rows) -> bool:
    """Returns whether XLA fuses an ordinary reduction, and with its consumers too."""
    return rows.column_count <= 32 and rows.input.size < 4096


def _reduce(values: Array, axis: int, reducer: Reducer) -> Array:
    identity = np.array(reducer.identity, values.dtype)
    return jnp.expand_dims(
        lax.reduce(values, identity, reducer.combine, [axis % values.ndim]), axis
    )


def _combine_unrolled(
    compute_slice: _SliceFunction, class_count: int, rows: Rows, reducer: Reducer
) -> Array:
    """Combines slices of the classes elementwise, which vectorizes along the inner axes."""
    size = -(-class_count // _UNROLLED_SLICE_COUNT)
    last_start, overlap = class_count - size, -class_count % size
    last = compute_slice(last_start, size)
    return functools.reduce(
        functools.partial(_combine_pair, reducer),
        (compute_slice(start, size) for start in range(0, last_start, size)),
        _mask_overlap(last, overlap, rows.axis, reducer) if overlap else last,
    )


def _combine_in_loop(
    compute_slice: _SliceFunction, class_count: int, rows: Rows, reducer: Reducer
) -> Array:
    """Like `_combine_unrolled`, with more slices, which need less memory."""
    max_step_count = min(rows.input.size // _MIN_STEP_SIZE, _MAX_STEP_COUNT)
    size = math.ceil(class_count / (max_step_count * _MAX_SLICES_PER_STEP))
    step_count = math.ceil(class_count / (size * _MAX_SLICES_PER_STEP))
    slices_per_step = math.ceil(class_count / (size * step_count))

    @functools.partial(jax.jit, inline=True)  # Traced once.
    def compute_at(index: Array) -> Array:
        start = jnp.minimum(index * size, class_count - size)
        values = compute_slice(start, size)
        if step_count * slices_per_step * size == class_count:
            return values
        return _mask_overlap(values, index * size - start, rows.axis, reducer)

    def add_step(step: Array, total: Array) -> Array:
        for offset in range(slices_per_step):
            values = compute_at(step * slices_per_step + offset)
            total = _combine_pair(reducer, total, values.reshape(total.shape))
        return total

    result = compute_at.eval_shape(jnp.int32(0))
    shape = xla_cpu.get_loop_shape(result.shape)
    total = jnp.full(shape, reducer.identity, result.dtype)
    return lax.fori_loop(jnp.int32(0), jnp.int32(step_count), add_step, total).reshape(result.shape)


def _mask_overlap(values: Array, overlap: Array | int, axis: int, reducer: Reducer) -> Array:
    """Replaces the first classes of a slice, which the slice before it also has."""
    index = lax.broadcasted_iota(jnp.int32, values.shape, axis % values.ndim)
    return jnp.where(index < overlap, np.array(reducer.identity, values.dtype), values)


def _combine_pair(reducer: Reducer, left: Array, right: Array) -> Array:
    if reducer == MAXIMUM:  # LLVM would narrow `lax.max` of float16 values to scalar code.
        return jnp.where(left > right, left, right)
    return reducer.combine(left, right)
