"""What the portable backend does differently on a CPU, apart from its reductions."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _formulas, _jax_internals
from jax_ce._formulas import XLA_MATH, MathFunctions
from jax_ce._rowwise import views
from jax_ce._rowwise.cpu_math import CPU_MATH, FLAT_MATH
from jax_ce._types import (
    Backend,
    Job,
    LoweringContext,
    Outputs,
    Rows,
    has_static_shape,
    map_arrays,
    select_fields,
)

_MAX_STORED_SIZE = 2**22  # In logits.
_MAX_UNROLLED_AXIS = VECTOR_SIZE = 8
_MIN_FLAT_MATH_ROWS, _MAX_FLAT_MATH_CLASSES = 2**12, 128
_MAX_FLAT_MATH_INDICES = 2**20  # `FLAT_MATH` stores two numbers for each.
MIN_VECTOR_AXIS = 16
_MIN_SHARED_AXIS, _MIN_FACTORED_AXIS = 8, 128  # The sizes of a loop's first and last axis.
_MIN_SHARED_SIZE = 2**17  # XLA gives a smaller loop one thread.
_MIN_LABEL_SHIFT_SIZE = 2**22
_MIN_LABEL_SHIFT_CLASSES = 256  # With fewer, the second attempt's per-row arrays are not small.


def is_single_cpu(rows: Rows, context: LoweringContext) -> bool:
    return context.platform == "cpu" and context.is_unpartitioned and has_static_shape(rows)


def is_small(rows: Rows) -> bool:
    """Returns whether a float32 copy of the logits may be made to save time."""
    return rows.input.size <= _MAX_STORED_SIZE


def merge_row_axes(backend: Backend, job: Job, context: LoweringContext) -> Outputs:
    """Runs `backend`, on a CPU with at most one axis on each side of the classes.

    XLA splits the first axis among threads and vectorizes along the last, so both must be long.
    """
    shape, axis = job.rows.input.shape, job.rows.axis
    before, after = shape[:axis], shape[axis:][1:]
    if not is_single_cpu(job.rows, context) or max(len(before), len(after)) < 2:
        return backend(job, context)
    outer, inner = ([math.prod(sizes)] if sizes else [] for sizes in (before, after))
    merged_axis = -1 - len(inner)
    merged = map_arrays(job, lambda array: array.reshape(*outer, array.shape[axis], *inner))
    outputs = select_fields(job.requested, backend(merged.replace_rows(axis=merged_axis), context))
    return jax.tree.map(
        lambda array: split_row_axes(
            array, (*before, array.shape[merged_axis], *after), axis, context
        ),
        outputs,
    )


def split_row_axes(
    array: Array, shape: tuple[int, ...], axis: int, context: LoweringContext
) -> Array:
    """Reshapes a result. With a row axis of size 1, a CPU may pick another layout and copy it."""
    array = array.reshape(shape)
    is_local = context.platform == "cpu" and context.is_unpartitioned and not context.is_exported
    may_be_copied = is_local and 1 in shape and shape[axis] != 1
    return _jax_internals.constrain_row_major(array) if may_be_copied else array


def materialize[Tree](arrays: Tree, context: LoweringContext) -> Tree:
    """On a CPU, stops XLA from fusing the producers of `arrays`. Unused ones remain dead code."""
    return jax.tree.map(lax.optimization_barrier, arrays) if context.platform == "cpu" else arrays


def materialize_logits(rows: Rows, context: LoweringContext) -> Rows:
    """Materializes the arrays of the logits' size."""
    input, target = materialize((rows.input, rows.target), context)
    teacher = rows.teacher and rows.teacher.replace(input=materialize(rows.teacher.input, context))
    return rows.replace(input=input, target=target, teacher=teacher)


def store_elementwise(
    array: Array, dtype: jnp.dtype, rows: Rows, context: LoweringContext
) -> Array:
    """Casts an elementwise function of the logits. A CPU stores it, in the fastest loop's shape."""
    shape = array.shape
    if is_single_cpu(rows, context):
        if has_long_inner_axis(rows) or (_is_uneven(shape[0]) and array.size >= _MIN_SHARED_SIZE):
            array = array.reshape(get_loop_shape(shape))
        elif jnp.dtype(dtype).itemsize == 2 and 4 < shape[-1] < MIN_VECTOR_AXIS and is_small(rows):
            array = materialize(array.ravel(), context)  # Or the rounding would be scalar code.
    return materialize(array.astype(dtype), context).reshape(shape)


def get_loop_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns two axes for a loop: one that threads share equally, and a long one for vectors.

    If two threads had to share an odd last axis, its bounds check would make the loop scalar code.
    """
    first, last = math.prod(shape[:-1]), shape[-1]
    factors = range(_MIN_SHARED_AXIS, last // _MIN_FACTORED_AXIS + 1) if _is_uneven(first) else ()
    factor = next((factor for factor in factors if last % factor == 0), 1)
    return first * factor, last // factor


def _is_uneven(size: int) -> bool:
    """Returns whether two threads would get very different parts of a first axis of this size."""
    return size % 2 == 1 and size < _MIN_SHARED_AXIS


def has_long_inner_axis(rows: Rows) -> bool:
    """Returns whether vectors can run along the axes after the class axis."""
    return views.RowSizes.from_rows(rows).inner >= MIN_VECTOR_AXIS


def has_scalar_class_loops(rows: Rows, context: LoweringContext) -> bool:
    """Returns whether LLVM neither unrolls nor vectorizes a long formula over the classes."""
    return (
        is_single_cpu(rows, context)
        and rows.axis == -1
        and _MAX_UNROLLED_AXIS < rows.column_count < MIN_VECTOR_AXIS
    )


def create_aliases[Tree](arrays: Tree, count: int, context: LoweringContext) -> list[Tree]:
    """On a CPU, returns aliases that XLA cannot equate, or it would store their shared results."""
    aliases = [arrays] * count
    return lax.optimization_barrier(aliases) if context.platform == "cpu" else aliases


def prefers_stored_tanh(rows: Rows, context: LoweringContext) -> bool:
    """Returns whether to store a soft cap's tanh: if it is small, or fusion fails or is slow."""
    if context.platform != "cpu" or rows.transform.tanh_scale is None:
        return False
    return (
        not is_single_cpu(rows, context) or is_small(rows) or has_scalar_class_loops(rows, context)
    )


def _requests_only_terms(job: Job) -> bool:
    """Returns whether no gradient or residual reads the sums, so that they may take any form."""
    return job.requested == Outputs(job.requested.terms)


def prefers_label_shift(job: Job, context: LoweringContext) -> bool:
    """Returns whether to try the label's logit in place of the row maximum.

    Gradients and residuals need the true maximum. A small job would not repay the compilation of
    the second attempt.
    """
    terms = job.requested.terms
    return bool(
        is_single_cpu(job.rows, context)
        and job.rows.input.size >= _MIN_LABEL_SHIFT_SIZE
        and job.rows.column_count >= _MIN_LABEL_SHIFT_CLASSES
        and _requests_only_terms(job)
        and terms.log_probs
        and not (terms.prediction or terms.entropy)
    )


def prefers_direct_target_sum(job: Job, context: LoweringContext) -> bool:
    """Returns whether to sum `target * log_probs`, which needs no pass for the target's mass."""
    return bool(
        is_single_cpu(job.rows, context)
        and _requests_only_terms(job)
        and job.requested.terms.target_log_prob
        and not jax.tree.leaves(job.rows.transform)  # A scale before the sum might overflow.
        and not has_long_inner_axis(job.rows)  # There, the pass for the mass is cheap.
    )


def get_math(rows: Rows, context: LoweringContext) -> MathFunctions:
    return CPU_MATH if is_single_cpu(rows, context) else XLA_MATH


def get_row_math(rows: Rows, context: LoweringContext) -> MathFunctions:
    """Returns the functions for per-row values, which take much of the time if rows are short."""
    if not is_single_cpu(rows, context):
        return XLA_MATH
    outer, inner = views.RowSizes.from_rows(rows)
    is_irregular = (outer if inner == 1 else inner) % VECTOR_SIZE != 0
    if rows.use_softmax:
        is_slow = is_irregular and rows.column_count <= _MAX_FLAT_MATH_CLASSES
    else:  # Each index has a logarithm, and there may be no pass over the classes.
        is_slow = is_irregular or _formulas.has_several_indices(rows)
        is_slow &= rows.indices.size <= _MAX_FLAT_MATH_INDICES
    return FLAT_MATH if is_slow and outer * inner >= _MIN_FLAT_MATH_ROWS else XLA_MATH
