"""The weight gradient's sum over rows, with no large masked copy of `hidden`.

Rows that have no cotangent need a mask, as 0 times their NaN would not be 0.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _formulas
from jax_ce._rowwise import xla_cpu
from jax_ce._types import Job, LoweringContext, Rows, get_projection, has_static_shape

_MAX_BLOCK_COUNT = 16
_MAX_UNMASKED_CLASSES = 32
# These count the elements of `hidden`.
_MIN_CPU_BLOCK_SIZE, _MIN_ACCELERATOR_BLOCK_SIZE, _MIN_UNMASKED_SIZE = 2**19, 2**23, 2**17


def sum_row_products(
    multiply: Callable[[Array, Any, jnp.dtype], Array],
    operands: Any,
    job: Job,
    context: LoweringContext,
) -> Array:
    """Returns `multiply(mask, operands, dtype)`, where `mask` selects the rows with a cotangent."""
    rows, result_dtype = job.rows, context.gradient_dtype or job.rows.dtype
    has_gradient = _formulas.has_nonzero_cotangent(job.cotangents, -1)
    tries_unmasked = _prefers_unmasked_attempt(rows, context)
    block_count, axis = _get_block_count(rows, context, tries_unmasked), None
    if not context.is_unpartitioned and block_count > 1:
        block_count, axis = _find_stride(rows, block_count, context)

    def add_block(step: Array, total: Array) -> Array:
        arrays = has_gradient, operands
        mask, block = (
            _slice_block(arrays, step, block_count)
            if axis is None
            else _stride_block(arrays, step, block_count, axis)
        )
        return total + multiply(mask, block, rows.dtype)

    def multiply_masked() -> Array:
        if block_count == 1:
            return multiply(has_gradient, operands, result_dtype)
        shape = (len(rows.input), *get_projection(rows).weight_matrix.shape[1:])
        zeros = jnp.zeros(shape, rows.dtype)
        total = lax.fori_loop(jnp.int32(0), jnp.int32(block_count), add_block, zeros)
        return total.astype(result_dtype)

    if not tries_unmasked:
        return multiply_masked()
    product = multiply(jnp.ones_like(has_gradient), operands, result_dtype)
    return lax.cond(jnp.isfinite(product.sum()), lambda: product, multiply_masked)


def _slice_block(arrays: tuple[Array, Any], step: Array, count: int) -> tuple[Array, Any]:
    """Returns adjacent rows. The last blocks may overlap others, which their mask excludes."""
    row_count = arrays[0].shape[1]
    size = -(-row_count // count)
    start = jnp.minimum(step * size, row_count - size)
    mask, block = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size, 1), arrays)
    return mask & (lax.broadcasted_iota(jnp.int32, mask.shape, 1) >= step * size - start), block


def _stride_block(
    arrays: tuple[Array, Any], step: Array, count: int, axis: int
) -> tuple[Array, Any]:
    """Returns every `count`-th row along `axis`, so that no row changes device."""

    def select(array: Array) -> Array:
        array = array.reshape(*array.shape[:axis], -1, count, *array.shape[axis + 1 :])
        return lax.dynamic_index_in_dim(array, step, axis + 1, keepdims=False)

    return jax.tree.map(select, arrays)


def _find_stride(rows: Rows, max_count: int, context: LoweringContext) -> tuple[int, int]:
    """Returns the largest count that divides every possible shard of a row axis, and that axis."""
    return max(
        (count, axis)
        for axis, size in enumerate(rows.input.shape[1:-1], 1)
        for count in range(1, max_count + 1)
        if size // math.gcd(size, context.partition_count) % count == 0
    )


def _prefers_unmasked_attempt(rows: Rows, context: LoweringContext) -> bool:
    """Returns whether a masked copy of `hidden` would take much of a CPU's time."""
    return (
        xla_cpu.is_single_cpu(rows, context)
        and rows.column_count <= _MAX_UNMASKED_CLASSES
        and rows.input.size >= _MIN_UNMASKED_SIZE
        and rows.input.dtype != jnp.float16  # XLA copies that to float32 anyway.
    )


def _get_block_count(rows: Rows, context: LoweringContext, is_fallback: bool) -> int:
    """Returns more than 1 if a masked copy of all of `hidden` would be larger than the logits."""
    _, *row_shape, hidden_size = rows.input.shape
    if not (has_static_shape(rows) and hidden_size > rows.column_count):
        return 1
    max_count = min(math.prod(row_shape), _MAX_BLOCK_COUNT)
    if is_fallback:  # Its blocks rarely run, so they may be small.
        return max_count
    min_size = _MIN_CPU_BLOCK_SIZE if context.platform == "cpu" else _MIN_ACCELERATOR_BLOCK_SIZE
    return max(1, min(rows.input.size // context.partition_count // min_size, max_count))
