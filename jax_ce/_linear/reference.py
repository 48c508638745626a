"""The plain formula of the output layer, one chunk at a time. It gives the second derivatives."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _sharding
from jax_ce._rowwise import reference
from jax_ce._types import (
    Rows,
    RowTerms,
    get_projections,
    has_static_shape,
    map_arrays,
    replace_projections,
)

_CHUNK_SIZE = 512


def compute_terms(rows: Rows, requested: RowTerms) -> RowTerms:
    projection = rows.projection
    if projection is None or not has_static_shape(rows):
        return reference.compute_terms(rows, requested)
    # The loop's transpose sums the gradients of the chunks in the operand's dtype.
    rows = map_arrays(
        rows, on_projection=functools.partial(jax.tree.map, lambda x: x.astype(rows.dtype))
    )
    if projection.example_rank:
        return _map_examples(rows, requested)

    mesh_sizes = jax.typeof(rows.input).sharding.mesh.shape
    entries = _sharding.get_spec(rows.input)[:-1]
    shard_counts = [
        math.prod(mesh_sizes[axis] for axis in _sharding.get_mesh_axes(entry)) for entry in entries
    ]
    local_sizes = [
        size // count for size, count in zip(rows.input.shape, shard_counts, strict=False)
    ]
    step_count = math.ceil(math.prod(local_sizes) / (projection.chunk_size or _CHUNK_SIZE))
    if step_count <= 1:
        return reference.compute_terms(rows, requested)
    axis = local_sizes.index(max(local_sizes))
    size, step_count = rows.input.shape[axis], min(step_count, local_sizes[axis])
    while shard_counts[axis] > 1 and local_sizes[axis] % step_count:  # Padding would move rows.
        step_count += 1

    def split(array: Array) -> Array:
        """Strided, so that each device has rows in each chunk. Padded rows are ignored."""
        if size % step_count:
            array = jnp.pad(
                array, [(0, -size % step_count * (i == axis)) for i in range(array.ndim)]
            )
        shape = (
            *array.shape[:axis],
            array.shape[axis] // step_count,
            step_count,
            *array.shape[axis + 1 :],
        )
        return jnp.moveaxis(array.reshape(shape), axis + 1, 0)

    def join(array: Array) -> Array:
        array = jnp.moveaxis(array, 0, axis + 1)
        array = array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])
        return lax.slice_in_dim(array, 0, size, axis=axis) if size % step_count else array

    projections = get_projections(rows)
    chunks = map_arrays(rows, split, lambda projection: jax.tree.map(lambda _: None, projection))

    @jax.checkpoint
    def compute_chunk(chunk: Rows) -> RowTerms:
        return reference.compute_terms(replace_projections(chunk, projections), requested)

    return jax.tree.map(join, lax.map(compute_chunk, chunks))


def _map_examples(rows: Rows, requested: RowTerms) -> RowTerms:
    """Maps over the first example axis."""

    def is_shared(array: Array) -> bool:
        return len(array) == 1

    in_axes = jax.tree.map(lambda array: None if is_shared(array) else 0, rows)
    squeezed = jax.tree.map(lambda array: array[0] if is_shared(array) else array, rows)
    compute = functools.partial(compute_terms, requested=requested)
    return jax.vmap(compute, (in_axes,), axis_size=len(rows.input))(squeezed)
