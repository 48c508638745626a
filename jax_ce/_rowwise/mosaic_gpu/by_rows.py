"""The kernel for `[rows, classes]`. For a gradient, a cluster of thread blocks holds one row.

Why no automatic barriers are needed:

- The cache is written only by bulk copies, once, and read after their barrier has completed.
- Each block stores its sums into every block's shared memory, and reads only its own copy, after
  a cluster barrier with release and acquire semantics. Every block starts before any store, by
  Mosaic's initial cluster barrier. None exits before the stores to it, as it waits on the same
  barrier. After that barrier no block accesses another, so each may exit at any time.
- Blocks write disjoint parts of the gradient. Within a block, a barrier follows each write that a
  later one overlaps, so the result does not depend on timing.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ce import _formulas, _jax_internals
from jax_ce._mosaic_math import MOSAIC_MATH
from jax_ce._rowwise.mosaic_gpu import program
from jax_ce._rowwise.mosaic_gpu.program import THREAD_COUNT, Tile
from jax_ce._rowwise.mosaic_gpu.row_layout import RowLayout
from jax_ce._types import Job, Outputs, Rows, RowSums, map_arrays

# Tiles per loop iteration. Larger batches need more registers, so fewer blocks fit on an SM.
BATCH_SIZE = 8
SOFTCAP_BATCH_SIZE = 4


def launch(job: Job, gradient_dtype: jnp.dtype) -> Outputs:
    row_count, column_count = job.rows.input.shape
    dtypes = [array.dtype for array in program.get_class_arrays(job.rows)]
    layout = RowLayout.create(
        column_count, [dtype.itemsize for dtype in dtypes], job.needs_gradients
    )
    batch_size = BATCH_SIZE if job.rows.transform.tanh_scale is None else SOFTCAP_BATCH_SIZE
    scratch: dict[str, Any] = {}
    cluster = {}
    if layout.cache_size:
        batch_count = pl.cdiv(layout.cache_size, batch_size * layout.tile_size)
        scratch["cache"] = [plgpu.SMEM((layout.cache_size,), dtype) for dtype in dtypes]
        scratch["load_barriers"] = plgpu.Barrier(num_arrivals=len(dtypes), num_barriers=batch_count)
        scratch["block_barrier"] = plgpu.Barrier()
    if layout.block_count > 1:
        cluster = {"cluster": (layout.block_count,), "cluster_names": ("block",)}
        scratch["cluster_sums"] = jax.tree.map(
            lambda dtype: plgpu.SMEM((layout.block_count,), dtype),
            _formulas.get_field_dtypes(_get_reduced_fields(job), program.FLOAT32),
        )
    outputs = program.launch_kernel(
        functools.partial(_run_block, layout, batch_size),
        map_arrays(job, jnp.ravel),
        gradient_dtype,
        grid=(row_count,),
        grid_names=("row",),
        scratch_types=scratch,
        **cluster,
    )
    return jax.tree.map(lambda array: array.reshape(row_count, -1), outputs)


def _get_reduced_fields(job: Job) -> RowSums:
    return _formulas.get_required_sums(job)._replace(label_logits=None)  # That is one load.


def _run_block(
    layout: RowLayout, batch_size: int, refs: Job, outputs: Outputs, **scratch: Any
) -> None:
    row = lax.axis_index("row")
    job = program.load_row_values(refs, lambda ref: ref[row])
    rows, gradient_ref = job.rows, outputs.gradients.input
    block = _Block(layout, batch_size, row, program.get_class_arrays(refs.rows), **scratch)
    # Both conditions are the same in all blocks of a cluster.
    has_gradient = is_computed = rows.row_mask != 0
    if gradient_ref is not None:
        has_gradient &= _formulas.has_nonzero_cotangent(job.cotangents)
        pl.when(~has_gradient)(lambda: block.write_zeros(gradient_ref))

    @pl.when(is_computed)
    def _() -> None:
        block.start_loads()
        label_logit = None if rows.indices is None else block.load_logit(rows.indices)
        partial_tiles = block.load_partial_tiles()
        sums = block.reduce(rows, _get_reduced_fields(job), partial_tiles)
        sums = sums._replace(label_logits=label_logit)
        if gradient_ref is not None:
            coefficients = _formulas.compute_coefficients(
                rows, job.cotangents, sums, None, MOSAIC_MATH
            )
            compute = functools.partial(
                program.compute_tile_gradient, rows, coefficients, sums.shift
            )
            pl.when(has_gradient)(lambda: block.write(gradient_ref, compute, partial_tiles))
        pl.when(block.index == 0)(lambda: program.store_row_values(rows, sums, outputs, row))


class _PartialRange(NamedTuple):
    """A tile that overlaps others: the head, the tail or the body's last."""

    start: Array
    vector_size: int
    get_owned_mask: Callable[[Array], Array]  # Of the lane indices.


class _Block:
    """One thread block's accesses to its part of a row."""

    def __init__(
        self,
        layout: RowLayout,
        batch_size: int,
        row: Array,
        sources: Sequence[Any],
        cache: Sequence[Any] = (),
        load_barriers: Any = None,
        block_barrier: Any = None,
        cluster_sums: RowSums | None = None,
    ) -> None:
        self.layout, self.batch_size, self.row, self.sources = layout, batch_size, row, sources
        self.cache, self.cluster_sums = cache, cluster_sums
        self.load_barriers, self.block_barrier = load_barriers, block_barrier
        self.index = lax.axis_index("block") if layout.block_count > 1 else jnp.int32(0)
        self.part = layout.get_part(row, self.index)
        self.tile_count = layout.body_size // layout.tile_size
        self.cached_tile_count = layout.cache_size // layout.tile_size

    def start_loads(self) -> None:
        """Starts to fill the whole cache, with one barrier for each batch of tiles."""
        size = self.batch_size * self.layout.tile_size
        for batch, start in enumerate(range(0, self.layout.cache_size, size)):
            count = min(size, self.layout.cache_size - start)
            for source, cache in zip(self.sources, self.cache, strict=True):
                plgpu.copy_gmem_to_smem(
                    source.at[self._get_slice(self.part.body_start + start, count)],
                    cache.at[pl.ds(start, count)],
                    self.load_barriers.at[batch],
                    oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )

    def load_logit(self, index: Array) -> Array:
        """Returns 0 for a class on another device."""
        column_count = self.layout.column_count
        logit = self.sources[0][self._get_flat_index(jnp.minimum(index, column_count - 1))]
        return jnp.where(index < column_count, logit.astype(jnp.float32), 0.0)

    def load_partial_tiles(self) -> list[Tile]:
        tiles = []
        for start, vector_size, get_owned_mask in self._get_partial_ranges():
            tile = self._load_tile(start, vector_size)
            tiles.append(tile._replace(is_owned=get_owned_mask(tile.lane_index)))
        return tiles

    def reduce(self, rows: Rows, required: RowSums, partial_tiles: Sequence[Tile]) -> RowSums:
        """Returns the sums of the whole row."""

        def add_uncached(indices: list[Array], sums: RowSums) -> RowSums:
            return program.accumulate_tiles(rows, list(map(self._load_body_tile, indices)), sums)

        def add_cached(indices: list[Array], sums: RowSums) -> RowSums:
            plgpu.barrier_wait(
                self.load_barriers.at[lax.div(indices[0], jnp.int32(self.batch_size))]
            )
            return program.accumulate_tiles(rows, list(map(self._load_cached_tile, indices)), sums)

        sums = program.create_empty_sums(required, (THREAD_COUNT, self.layout.vector_size))
        sums = program.iterate_batches(
            self.cached_tile_count, self.tile_count, self.batch_size, add_uncached, sums
        )
        sums = program.iterate_batches(0, self.cached_tile_count, self.batch_size, add_cached, sums)
        for _, tiles in itertools.groupby(partial_tiles, lambda tile: tile.logits.shape):
            sums = program.accumulate_tiles(rows, list(tiles), sums)
        return self._reduce_over_cluster(rows, program.merge_sums(rows, [sums]))

    def write(
        self, ref: Any, compute: Callable[[Tile], Array], partial_tiles: Sequence[Tile]
    ) -> None:
        def write_tile(tile: Tile) -> None:
            program.store_values(
                ref.at[self._get_slice(tile.start, tile.logits.size)], compute(tile)
            )

        def write_range(start: int, stop: int, load: Callable[[Array], Tile]) -> None:
            def write_batch(indices: list[Array], _: None) -> None:
                for tile in list(map(load, indices)):
                    write_tile(tile)

            program.iterate_batches(start, stop, self.batch_size // 2, write_batch, None)

        for tile in partial_tiles:
            write_tile(tile)
            plgpu.barrier_arrive(self.block_barrier)
            plgpu.barrier_wait(self.block_barrier)
        write_range(self.cached_tile_count, self.tile_count, self._load_body_tile)
        write_range(0, self.cached_tile_count, self._load_cached_tile)

    def write_zeros(self, ref: Any) -> None:
        def write_tile(start: Array, vector_size: int) -> None:
            shape = (THREAD_COUNT, vector_size)
            zeros = plgpu.layout_cast(jnp.zeros(shape, ref.dtype), program.get_tile_layout(shape))
            program.store_values(ref.at[self._get_slice(start, zeros.size)], zeros)

        @pl.loop(jnp.int32(0), jnp.int32(self.tile_count))
        def _(index: Array) -> None:
            write_tile(
                self.part.body_start + index * self.layout.tile_size, self.layout.vector_size
            )

        for partial in self._get_partial_ranges():
            write_tile(partial.start, partial.vector_size)

    def _reduce_over_cluster(self, rows: Rows, sums: RowSums) -> RowSums:
        """Every block merges in the same order, and so gets the same bits."""
        if self.cluster_sums is None:
            return sums
        blocks = range(self.layout.block_count)
        for ref, value in zip(*map(jax.tree.leaves, (self.cluster_sums, sums)), strict=True):
            for block in blocks:
                plgpu.cluster_ref(ref, {"block": jnp.int32(block)})[self.index] = value
        _jax_internals.synchronize_cluster()
        parts = [jax.tree.map(operator.itemgetter(block), self.cluster_sums) for block in blocks]
        return program.merge_sums(rows, parts)

    def _get_partial_ranges(self) -> list[_PartialRange]:
        layout, part = self.layout, self.part
        body_stop, tail_start = part.body_start + layout.body_size, part.stop - THREAD_COUNT
        ranges = []
        if overlap := -layout.body_size % layout.tile_size:
            ranges.append(
                _PartialRange(
                    body_stop - layout.tile_size, layout.vector_size, lambda lane: lane >= overlap
                )
            )
        if layout.has_edges:
            ranges.append(
                _PartialRange(part.start, 1, lambda lane: lane < part.body_start - part.start)
            )
            ranges.append(_PartialRange(tail_start, 1, lambda lane: lane >= body_stop - tail_start))
        return ranges

    def _load_tile(self, start: Array, vector_size: int) -> Tile:
        index = self._get_slice(start, THREAD_COUNT * vector_size)
        return _create_tile(start, [ref.at[index] for ref in self.sources])

    def _load_body_tile(self, index: Array) -> Tile:
        start = self.part.body_start + index * self.layout.tile_size
        return self._load_tile(start, self.layout.vector_size)

    def _load_cached_tile(self, index: Array) -> Tile:
        offset, size = index * self.layout.tile_size, self.layout.tile_size
        return _create_tile(
            self.part.body_start + offset, [ref.at[pl.ds(offset, size)] for ref in self.cache]
        )

    def _get_flat_index(self, index: Array) -> Array:
        with jax.enable_x64():  # There may be more than 2**31 logits.
            return jnp.int64(self.row) * self.layout.column_count + jnp.int64(index)

    def _get_slice(self, start: Array, size: int) -> Any:
        with jax.enable_x64():
            return pl.ds(self._get_flat_index(start), size)


def _create_tile(start: Array, refs: Sequence[Any]) -> Tile:
    shape = (THREAD_COUNT, refs[0].shape[0] // THREAD_COUNT)
    thread, element = (
        plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=program.get_tile_layout(shape))
        for axis in range(2)
    )
    arrays = (program.load_values(ref, shape) for ref in refs)
    return Tile(start, thread * shape[1] + element, None, *arrays)
