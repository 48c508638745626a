"""Runs a backend of the output layer on one chunk of rows at a time.

The rows that are not ignored come first, and the loop stops after them. Rows are sorted within
groups: one for each example of a `vmap`, or else for each device over which XLA may shard them. So
no row changes device, and the weight gradient is summed across devices once.

Shapes: G groups, R rows in a group or chunk, H hidden size, C classes. In a layer that is never
chunked, R may be several axes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _formulas, _jax_internals, _sharding
from jax_ce._rowwise import xla_cpu
from jax_ce._types import (
    Backend,
    Gradients,
    Job,
    LoweringContext,
    OptionalArray,
    Outputs,
    Projection,
    Rows,
    ValidatedArguments,
    get_accumulation_dtype,
    get_projection,
    get_projections,
    get_teacher_rows,
    has_static_shape,
    map_arrays,
    replace_projections,
    select_fields,
)

_MIN_ROW_WORK = 2**14  # In multiplications of one matmul.
_HIDDEN_COPY_COUNT = 4  # That sorting makes of a chunk's hidden states and their gradient.
_MIN_WIDENED_REUSE = 32  # The multiplications that each element of an operand enters.


class ChunkTuning(NamedTuple):
    """How to chunk for one backend on one kind of device."""

    logit_count: int  # The default chunk holds this many logits,
    min_row_count: int  # but enough rows to amortize adding to the weight gradient.
    min_multiplication_count: int  # Of one matmul. Below this, sorting rows does not pay.
    row_alignment: int
    class_alignment: int = 1
    hidden_alignment: int = 1
    stores_logits: bool = True  # As well as their gradient.
    unchunked_logit_count: int = 0  # Up to this many, a loop costs time and saves little memory.
    widens_half_precision: bool = False  # Whether float32 matmuls are faster.

    def get_chunk_size(self, row_width: int) -> int:
        """Returns the default rows per chunk, where each row counts as `row_width` logits."""
        return max(self.min_row_count, self.logit_count // row_width)

    def prefers_widening(self, row_count: int, hidden_size: int, class_count: int) -> bool:
        """Returns whether float32 matmuls repay the copies of their 16-bit operands."""
        # The matrix's copy must be small, or comparable with the logits.
        max_copy_size = max(self.unchunked_logit_count, 2 * row_count * class_count)
        return (
            self.widens_half_precision
            and hidden_size * class_count <= max_copy_size
            and min(row_count, class_count) >= _MIN_WIDENED_REUSE
        )


def compute(backend: Backend, tuning: ChunkTuning, job: Job, context: LoweringContext) -> Outputs:
    """The gradients of the projection get a leading axis of partial sums, for the caller to add."""
    rows, projection = job.rows, get_projection(job.rows)
    *leading, hidden_size = rows.input.shape
    example_shape = tuple(leading[: projection.example_rank])
    partial_count, row_shape = 1, leading[len(example_shape) :]
    is_partitioned = has_static_shape(job) and not context.is_unpartitioned
    # Narrow logits need no chunks, so XLA may partition their row axes as it finds them.
    if not (is_partitioned and has_narrow_logits(rows) and row_shape):
        if is_partitioned and not example_shape:
            partial_count = math.gcd(math.prod(leading), context.partition_count)
        row_shape = [math.prod(row_shape) // partial_count]
    group_count = partial_count * math.prod(example_shape)

    grouped = map_arrays(
        job,
        lambda array: array.reshape(group_count, *row_shape, array.shape[-1]),
        lambda projection: _flatten_examples(projection, example_shape),
    )
    grouped = _prepare_operands(grouped, tuning)

    def shard[Tree](tree: Tree) -> Tree:
        column_counts = (rows.column_count, grouped.rows.column_count)
        return (
            tree
            if partial_count == 1
            else _sharding.shard_groups_like_rows(tree, rows.row_mask, column_counts)
        )

    if example_shape:
        outputs = _compute_examples(backend, tuning, grouped, context)
    else:
        outputs = _compute_groups(backend, tuning, shard(grouped), context, partial_count > 1)

    def unflatten(gradient: Array) -> Array:
        return gradient.reshape(partial_count, *example_shape, *gradient.shape[1:])

    summed, outputs = _split_projection_gradients(outputs)
    if summed.weight_matrix is not None:
        height, width = projection.weight_matrix.shape[-2:]
        of_matrix = projection.replace(weight_matrix=summed.weight_matrix[:, :height, :width])
        summed = summed._replace(weight_matrix=unflatten(shard(of_matrix).weight_matrix))
    if summed.bias is not None:
        summed = summed._replace(bias=unflatten(summed.bias[:, 0, : rows.column_count]))
    outputs = jax.tree.map(
        lambda array: xla_cpu.split_row_axes(array, (*leading, array.shape[-1]), -1, context),
        shard(outputs),
    )
    gradients = outputs.gradients._replace(weight_matrix=summed.weight_matrix, bias=summed.bias)
    if gradients.input is not None:
        gradients = gradients._replace(input=gradients.input[..., :hidden_size])
    if gradients.target is not None:
        gradients = gradients._replace(target=gradients.target[..., : rows.column_count])
    return outputs._replace(gradients=gradients)


def _get_sizes(rows: Rows) -> tuple[int, int, int]:
    """Returns G, R and H."""
    group_count, *row_shape, hidden_size = rows.input.shape
    return group_count, math.prod(row_shape), hidden_size


def _flatten_examples(projection: Projection, example_shape: tuple[int, ...]) -> Projection:
    """Returns the projection with one example axis."""

    def flatten(array: Array) -> Array:
        sizes, shape = array.shape[: len(example_shape)], array.shape[len(example_shape) :]
        if math.prod(sizes) == 1:
            return array.reshape(1, *shape)
        return jnp.broadcast_to(array, (*example_shape, *shape)).reshape(
            math.prod(example_shape), *shape
        )

    return jax.tree.map(flatten, projection)


def _prepare_operands(job: Job, tuning: ChunkTuning) -> Job:
    """Casts the weight matrices, and pads them so that the matmuls are aligned."""
    rows, is_static = job.rows, has_static_shape(get_projections(job))
    class_padding = -rows.column_count % tuning.class_alignment if is_static else 0

    def pad(array: OptionalArray, *sizes: int) -> OptionalArray:
        if array is None or not any(sizes):
            return array
        return jnp.pad(array, [(0, 0)] * (array.ndim - len(sizes)) + [(0, size) for size in sizes])

    def prepare(model: Rows) -> dict[str, Any]:
        projection = get_projection(model)
        dtype = _formulas.get_operand_dtype(model.input, projection)
        if dtype.itemsize == 2 and _prefers_widening(job, model, tuning):
            dtype = rows.dtype
        matrix = projection.weight_matrix.astype(dtype)
        hidden_padding = -model.input.shape[-1] % tuning.hidden_alignment if is_static else 0
        projection = projection.replace(
            weight_matrix=pad(matrix, *projection.order_axes(hidden_padding, class_padding)),
            bias=pad(projection.bias, class_padding),
        )
        return {"input": pad(model.input, hidden_padding), "projection": projection}

    return job.replace_rows(
        **prepare(rows),
        teacher=rows.teacher and rows.teacher.replace(**prepare(get_teacher_rows(rows))),
        target=pad(rows.target, class_padding),
        alignment_padding=class_padding,
    )


def _prefers_widening(job: Job, model: Rows, tuning: ChunkTuning) -> bool:
    """Returns whether to multiply the 16-bit operands of the student or the teacher in float32."""
    if not has_static_shape(job):
        return False
    group_count, row_count, hidden_size = _get_sizes(model)
    is_hidden_large = hidden_size > model.column_count and model.input.size > 2 * tuning.logit_count
    if is_hidden_large and _prefers_unsorted(job, tuning):  # With no chunks, all of it is copied.
        return False
    row_count *= group_count if len(get_projection(model).weight_matrix) == 1 else 1
    return tuning.prefers_widening(row_count, hidden_size, model.column_count)


def _split_projection_gradients(outputs: Outputs) -> tuple[Gradients, Outputs]:
    """Returns the outputs that are sums over rows, and those that have rows."""
    gradients = outputs.gradients
    summed = Gradients(weight_matrix=gradients.weight_matrix, bias=gradients.bias)
    return summed, outputs._replace(gradients=gradients._replace(weight_matrix=None, bias=None))


def _get_default_chunk_size(job: Job, tuning: ChunkTuning) -> int:
    if not has_static_shape(get_projections(job)):
        return tuning.min_row_count
    return tuning.get_chunk_size(_get_row_width(job))


def _get_row_width(job: Job) -> int:
    """Returns the class count, or the size of a row's copies of `hidden` if that is larger."""
    hidden_size = max(projection.hidden_size for projection in get_projections(job))
    return max(job.rows.column_count, _HIDDEN_COPY_COUNT * hidden_size)


def has_narrow_logits(rows: Rows | ValidatedArguments) -> bool:
    """Returns whether copying a row of `hidden` would take more memory than its logits do."""
    assert rows.projection is not None
    dtype = get_accumulation_dtype((rows.input, rows.projection))
    logit_bytes = 2 * rows.projection.column_count * dtype.itemsize  # With their gradient.
    return logit_bytes <= rows.input.shape[-1] * rows.input.itemsize


def _compute_examples(
    backend: Backend, tuning: ChunkTuning, job: Job, context: LoweringContext
) -> Outputs:
    """Runs as many examples at a time as fit in a chunk, or one at a time in several chunks."""
    example_count, row_count, _ = _get_sizes(job.rows)
    if not has_static_shape(job) or example_count * row_count == 0 or has_narrow_logits(job.rows):
        return _compute_groups(backend, tuning, job, context)
    chunk_size = get_projection(job.rows).chunk_size or max(
        _get_default_chunk_size(job, tuning), tuning.unchunked_logit_count // _get_row_width(job)
    )
    shard_count = math.gcd(example_count, context.partition_count)
    per_shard = example_count // shard_count
    limit = min(per_shard, max(1, chunk_size // row_count))
    step_count = per_shard // next(size for size in range(limit, 0, -1) if per_shard % size == 0)
    if step_count == 1:
        return _compute_groups(backend, tuning, job, context)

    def compute_step(step: Array) -> Outputs:
        def select(array: Array) -> Array:
            """Strided, so that each device has examples in each step."""
            if len(array) == 1:
                return array
            return lax.dynamic_index_in_dim(
                array.reshape(-1, step_count, *array.shape[1:]), step, 1, keepdims=False
            )

        return _compute_groups(backend, tuning, jax.tree.map(select, job), context)

    compute_step = jax.jit(compute_step, inline=True)  # Traced once, for its types and the loop.

    def store_step(step: Array, results: Outputs) -> Outputs:
        return jax.tree.map(
            lambda *pair: lax.dynamic_update_index_in_dim(*pair, step, 1),
            results,
            compute_step(step),
        )

    types = compute_step.eval_shape(jnp.int32(0))
    results = jax.tree.map(
        lambda x: jnp.zeros((x.shape[0], step_count, *x.shape[1:]), x.dtype), types
    )
    results = lax.fori_loop(jnp.int32(0), jnp.int32(step_count), store_step, results)
    return jax.tree.map(lambda array: array.reshape(example_count, *array.shape[2:]), results)


def _compute_groups(
    backend: Backend,
    tuning: ChunkTuning,
    job: Job,
    context: LoweringContext,
    sums_groups: bool = False,
) -> Outputs:
    rows, projection = job.rows, get_projection(job.rows)
    chunk_size = _get_chunk_size(job, tuning)
    is_one_chunk = chunk_size is None or (
        has_static_shape(job) and rows.input.shape[1] <= chunk_size
    )
    if is_one_chunk and not sums_groups and projection.weight_matrix.dtype == jnp.bfloat16:
        # Nothing is added to the weight gradient, so the matmul may round it.
        context = context._replace(gradient_dtype=projection.weight_matrix.dtype)

    def pin_layout(projection: Projection) -> Projection:
        """On a GPU, XLA would transpose a conditional's operand to suit one of its matmuls."""
        if context.platform != "cuda" or context.is_exported or not context.is_unpartitioned:
            return projection
        return projection.replace(
            weight_matrix=_jax_internals.constrain_row_major(projection.weight_matrix)
        )

    def compute_chunk(chunk: Job) -> Outputs:
        chunk = replace_projections(chunk, map(pin_layout, get_projections(job)))
        outputs = select_fields(job.requested, backend(chunk, context))
        if outputs.gradients.input is not None:
            of_hidden = outputs.gradients.input.astype(_formulas.get_gradient_dtypes(rows).input)
            outputs = outputs._replace(gradients=outputs.gradients._replace(input=of_hidden))
        return outputs

    if chunk_size is None:
        return compute_chunk(job)
    return _iterate_chunks(compute_chunk, job, chunk_size, tuning)


def _get_chunk_size(job: Job, tuning: ChunkTuning) -> int | None:
    """Returns the maximum rows per chunk, or None to disable sorting and chunking."""
    rows, projection = job.rows, get_projection(job.rows)
    group_count, row_count, hidden_size = _get_sizes(rows)
    chunk_size = projection.chunk_size or _get_default_chunk_size(job, tuning)
    if not has_static_shape(job):
        return chunk_size
    if _prefers_unsorted(job, tuning):
        return None
    if projection.chunk_size:
        return chunk_size
    if group_count * row_count * _get_row_width(job) <= tuning.unchunked_logit_count:
        return row_count
    # One chunk needs no float32 accumulator of the weight gradient, so it may have more rows.
    logit_bytes = projection.weight_matrix.itemsize + tuning.stores_logits * rows.dtype.itemsize
    if (
        job.requested.gradients.weight_matrix
        and row_count <= chunk_size + hidden_size * rows.dtype.itemsize // logit_bytes
    ):
        return row_count
    return chunk_size


def _prefers_unsorted(job: Job, tuning: ChunkTuning) -> bool:
    """Returns whether to compute all rows at once, the ignored ones too, without moving them."""
    rows, chunk_size = job.rows, get_projection(job.rows).chunk_size
    group_count, row_count, hidden_size = _get_sizes(rows)
    if group_count * row_count == 0 or has_narrow_logits(rows):
        return True
    row_work = max(1, hidden_size * rows.column_count)
    min_sorted_count = max(tuning.row_alignment, tuning.min_multiplication_count // row_work)
    if chunk_size:
        return row_count <= min(chunk_size, min_sorted_count)
    chunk_size = tuning.get_chunk_size(rows.column_count)
    if row_count <= min(chunk_size, min_sorted_count):
        return True
    if row_work < _MIN_ROW_WORK and row_count <= 4 * chunk_size:
        return True  # Moving the rows would cost more than their matmuls.
    # Sorting needs a conditional. Without one, XLA reuses the forward pass's logits in the backward
    # pass, and writes each example's weight gradient in place.
    has_two_passes = job.has_residuals or any(job.requested.sums) or rows.teacher is not None
    return (
        (has_two_passes or group_count > 1)
        and row_count <= 4 * min_sorted_count
        and group_count * row_count * rows.column_count <= tuning.unchunked_logit_count
    )


def _iterate_chunks(
    compute_chunk: Callable[[Job], Outputs], job: Job, max_size: int, tuning: ChunkTuning
) -> Outputs:
    group_count, row_count, _ = job.rows.input.shape
    is_static, alignment = has_static_shape(job), tuning.row_alignment

    def align(size: float) -> int:
        return min(
            math.ceil(size / alignment) * alignment, max_size, row_count if is_static else max_size
        )

    full_size = align(row_count / math.ceil(row_count / max_size)) if is_static else max_size
    # `order` lists the rows that are not ignored, and then indices past the end.
    row_mask = job.rows.row_mask[..., 0]
    ranks = jnp.cumsum(row_mask, 1, jnp.int32)
    needed_count, order_size = ranks[:, -1].max(), row_count + full_size
    row_index = lax.broadcasted_iota(jnp.int32, ranks.shape, 1)
    order = jax.vmap(_put_rows)(
        lax.broadcasted_iota(jnp.int32, (group_count, order_size), 1) + jnp.int32(row_count),
        jnp.where(row_mask, ranks - 1, row_index + jnp.int32(order_size)),
        row_index,
    )

    @functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for each size.
    def compute_at(size: int, start: Array) -> tuple[Array, Outputs]:
        index = lax.dynamic_slice_in_dim(order, start, size, axis=1)
        return index, compute_chunk(
            map_arrays(job, lambda array: jax.vmap(_take_rows)(array, index))
        )

    def create_totals(types: Outputs) -> tuple[Gradients, Outputs]:
        summed, per_row = _split_projection_gradients(types)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), summed), jax.tree.map(
            lambda x: jnp.zeros((group_count, row_count, x.shape[-1]), x.dtype), per_row
        )

    def add_chunk(
        size: int, start: Array, totals: tuple[Gradients, Outputs] | None
    ) -> tuple[Gradients, Outputs]:
        index, outputs = compute_at(size, start)
        summed, per_row = _split_projection_gradients(outputs)
        if totals is not None:
            summed = jax.tree.map(jnp.add, totals[0], summed)
        previous = (totals or create_totals(outputs))[1]
        return summed, jax.tree.map(
            lambda total, value: jax.vmap(_put_rows)(total, index, value), previous, per_row
        )

    def add_chunks(size: int, stop: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        return lax.while_loop(
            lambda state: state[0] < stop,
            lambda state: (state[0] + size, add_chunk(size, *state)),
            state,
        )

    start = jnp.int32(0)
    if is_static and full_size == row_count:  # Take the smallest size that is enough.
        sizes = sorted({align(row_count / 4), align(row_count * 33 / 64)} - {row_count})
        branches: tuple[Callable[[], tuple[Gradients, Outputs]], ...] = (
            *(functools.partial(add_chunk, size, start, None) for size in sizes),
            lambda: _split_projection_gradients(compute_chunk(job)),  # Moves no rows.
        )
        summed, outputs = lax.switch((needed_count > jnp.array(sizes, jnp.int32)).sum(), branches)
    else:
        state = (start, create_totals(compute_at.eval_shape(full_size, start)[1]))
        # Small chunks finish with little padding. They are less efficient, so a full one takes any
        # large remainder.
        # A second loop repays its compilation only for large chunks.
        work = full_size * job.rows.input.shape[-1] * job.rows.column_count
        is_small = isinstance(work, int) and work < tuning.min_multiplication_count
        tail_size = full_size if is_small else align(full_size / 8)
        if tail_size < full_size:
            state = add_chunks(full_size, needed_count - full_size * 5 // 8, state)
        summed, outputs = add_chunks(tail_size, needed_count, state)[1]
    return outputs._replace(
        gradients=outputs.gradients._replace(weight_matrix=summed.weight_matrix, bias=summed.bias)
    )


def _take_rows(array: Array, index: Array) -> Array:
    """Rows past the end are zeros, and so are ignored."""
    return array.at[index].get(mode="fill", fill_value=0)


def _put_rows(array: Array, index: Array, values: Array) -> Array:
    return array.at[index].set(values, mode="drop", unique_indices=True)
