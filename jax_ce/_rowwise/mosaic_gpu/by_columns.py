"""The kernel for `[outer, classes, inner]`, as in segmentation.

Each thread has a few adjacent rows to itself, and iterates over their classes. A tile is one class
of all the block's rows.

No barrier is needed, although the cache is both written and read: the two use the same layout, so
each address is accessed by a single CUDA thread, in program order.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ce import _formulas
from jax_ce._mosaic_math import MOSAIC_MATH
from jax_ce._rowwise.mosaic_gpu import program, row_layout
from jax_ce._rowwise.mosaic_gpu.program import THREAD_COUNT, Tile
from jax_ce._types import Job, Outputs, RowSums

MAX_VECTOR_SIZE = 4  # 16 bytes of the float32 per-row arrays.
BATCH_SIZE = 8  # Classes per loop iteration.


def launch(job: Job, gradient_dtype: jnp.dtype) -> Outputs:
    outer, class_count, inner = job.rows.input.shape
    arrays = program.get_class_arrays(job.rows)
    class_bytes = THREAD_COUNT * sum(array.dtype.itemsize for array in arrays)
    limit = inner // THREAD_COUNT
    if job.needs_gradients:
        limit = min(limit, max(1, row_layout.PREFERRED_CACHE_BYTES // (class_bytes * class_count)))
    # The vector size must divide `inner`, or the addresses would not be aligned.
    vector_size = math.gcd(inner, MAX_VECTOR_SIZE, 2 ** (limit.bit_length() - 1))
    width = vector_size * THREAD_COUNT
    cached_count = min(class_count, row_layout.MAX_CACHE_BYTES // (vector_size * class_bytes))
    cache = [plgpu.SMEM((cached_count, width), array.dtype) for array in arrays]
    return program.launch_kernel(
        functools.partial(_run_block, vector_size),
        job,
        gradient_dtype,
        grid=(outer * pl.cdiv(inner, width),),
        grid_names=("block",),
        scratch_types={"cache": cache} if job.needs_gradients and cached_count else {},
    )


def _run_block(vector_size: int, refs: Job, outputs: Outputs, cache: Sequence[Any] = ()) -> None:
    sources = program.get_class_arrays(refs.rows)
    _, class_count, inner = sources[0].shape
    width, cached_count = vector_size * THREAD_COUNT, cache[0].shape[0] if cache else 0
    block, block_count = lax.axis_index("block"), jnp.int32(pl.cdiv(inner, width))
    outer = lax.div(block, block_count)
    # The last block moves back to fit. It runs the same code on the rows that it repeats.
    columns = pl.ds(jnp.minimum(lax.rem(block, block_count) * width, inner - width), width)
    job = program.load_row_values(
        refs, lambda ref: program.load_values(ref.at[outer, 0, columns], (width,))
    )
    rows = job.rows

    def load_tiles(indices: list[Array], is_cached: bool = False) -> list[Tile]:
        def get_refs(index: Array) -> list[Any]:
            if is_cached:
                return [ref.at[index] for ref in cache]
            return [ref.at[outer, index, columns] for ref in sources]

        zero = jnp.int32(0)
        return [
            Tile(
                zero, index, None, *(program.load_values(ref, (width,)) for ref in get_refs(index))
            )
            for index in indices
        ]

    def add_batch(fills_cache: bool, indices: list[Array], sums: RowSums) -> RowSums:
        tiles = load_tiles(indices)
        for tile in tiles if fills_cache else ():
            for ref, value in zip(cache, (tile.logits, tile.target), strict=False):
                ref[tile.lane_index] = value
        return program.accumulate_tiles(rows, tiles, sums)

    def iterate_classes(visit: Any, carry: Any) -> Any:
        for start, stop, is_cached in (cached_count, class_count, False), (0, cached_count, True):
            carry = program.iterate_batches(
                start, stop, BATCH_SIZE, functools.partial(visit, is_cached), carry
            )
        return carry

    sums = program.create_empty_sums(_formulas.get_required_sums(job), (width,))
    sums = iterate_classes(add_batch, sums)
    program.store_row_values(rows, sums, outputs, (outer, 0, columns))
    if (gradient_ref := outputs.gradients.input) is None:
        return
    coefficients = _formulas.compute_coefficients(rows, job.cotangents, sums, None, MOSAIC_MATH)
    has_gradient = _formulas.has_nonzero_cotangent(job.cotangents)

    def write_batch(is_cached: bool, indices: list[Array], _: None) -> None:
        for tile in load_tiles(indices, is_cached):
            gradient = program.compute_tile_gradient(rows, coefficients, sums.shift, tile)
            gradient = jnp.where(has_gradient, gradient, 0.0).astype(gradient_ref.dtype)
            gradient_ref[outer, tile.lane_index, columns] = gradient

    iterate_classes(write_batch, None)
