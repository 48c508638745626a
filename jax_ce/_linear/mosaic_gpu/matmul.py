"""A persistent Hopper matmul that passes its float32 accumulator to an epilogue.

One producer warpgroup fills a ring of shared-memory stages. Two consumer warpgroups take alternate
tiles, so that one runs its epilogue while the other multiplies. The two blocks of a cluster have
adjacent rows, and share each multicast load of the weight matrix.

Threads never read shared memory themselves, so `unsafe_no_auto_barriers` is within its contract.
A stage is refilled only after the consumers of both blocks have released it, and a block exits only
after all releases have arrived, so no access or arrival targets a block that has exited.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ce._types import OptionalArray

TILE_M, TILE_N, TILE_K = 128, 128, 64
SLICE_N = 64  # The epilogue takes a tile in slices, to bound its registers.
CLUSTER_SIZE = 2
STAGE_COUNT = 5
BAND_ROW_COUNT = 2048  # Tiles are visited in bands of this many rows, for reuse in L2.
_CONSUMER_COUNT = 2
_SWIZZLE = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


class Slice(NamedTuple):
    """`[TILE_M, SLICE_N]` logits in registers. Their classes are `start + lane_index`."""

    start: Array
    lane_index: Array
    logits: Array


# Takes the per-row values, a tile's slices, and a function that stores a slice of the bfloat16
# output. Returns a pytree of per-row results.
Epilogue = Callable[[Any, Sequence[Slice], Callable[[int, Array], None]], Any]


class Operands(NamedTuple):
    """Arrays, or inside the kernel their refs."""

    hidden: Any  # [R, H]
    weight_matrix: Any  # [C, H] if it is transposed, and otherwise [H, C].
    bias: OptionalArray  # [C] float32
    row_values: Any  # A pytree of [R] arrays.


def broadcast_rows(values: Array) -> Array:
    """Broadcasts per-row values in registers against a slice."""
    return plgpu.layout_cast(
        lax.broadcast_in_dim(values, (TILE_M, SLICE_N), (0,)), plgpu.Layout.WGMMA
    )


def get_multiprocessor_count() -> int:
    # Any count gives the right result. The default is for compiling an H100 program without a GPU.
    return getattr(jax.local_devices()[0], "core_count", 132)


def launch(
    operands: Operands,
    epilogue: Epilogue,
    result_dtypes: Any,
    is_transposed: bool,
    stores_output: bool,
) -> tuple[OptionalArray, Any]:
    """Returns the `[R, C]` output, and the epilogue's results as `[C // TILE_N, R]` arrays."""
    row_count, hidden_size = operands.hidden.shape
    class_count = operands.weight_matrix.size // hidden_size
    tile_grid = (row_count // (TILE_M * CLUSTER_SIZE), class_count // TILE_N)
    cluster_count = min(get_multiprocessor_count() // CLUSTER_SIZE, tile_grid[0] * tile_grid[1])
    output_types, output_tree = jax.tree.flatten(
        (
            jax.ShapeDtypeStruct((row_count, class_count), jnp.bfloat16) if stores_output else None,
            jax.tree.map(
                lambda dtype: jax.ShapeDtypeStruct((tile_grid[1], row_count), dtype), result_dtypes
            ),
        )
    )
    arrays, operand_tree = jax.tree.flatten(operands)

    def linear_cross_entropy(*refs: Any, **scratch: Any) -> None:
        output, results = jax.tree.unflatten(output_tree, refs[len(arrays) :])
        _Block(
            jax.tree.unflatten(operand_tree, refs[: len(arrays)]),
            output,
            results,
            epilogue=epilogue,
            is_transposed=is_transposed,
            tile_grid=tile_grid,
            cluster_count=cluster_count,
            **scratch,
        ).run()

    def allocate(*shape: int) -> Any:
        return plgpu.SMEM(shape, jnp.bfloat16, transforms=_SWIZZLE)

    kernel = plgpu.kernel(
        linear_cross_entropy,
        out_type=output_types,
        scratch_types={
            "hidden_stages": allocate(STAGE_COUNT, TILE_M, TILE_K),
            "weight_stages": allocate(
                STAGE_COUNT, *((TILE_N, TILE_K) if is_transposed else (TILE_K, TILE_N))
            ),
            "output_buffers": allocate(_CONSUMER_COUNT, TILE_N // SLICE_N, TILE_M, SLICE_N),
            "full_barriers": plgpu.Barrier(
                num_arrivals=2, num_barriers=_CONSUMER_COUNT * STAGE_COUNT
            ),
            "empty_barriers": plgpu.ClusterBarrier(
                collective_axes=("block",), num_barriers=STAGE_COUNT
            ),
        },
        grid=(cluster_count,),
        grid_names=("cluster",),
        cluster=(CLUSTER_SIZE,),
        cluster_names=("block",),
        num_threads=_CONSUMER_COUNT + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    with jax.enable_x64(False):  # Otherwise integer literals would be 64-bit.
        return jax.tree.unflatten(output_tree, kernel(*arrays))


@dataclasses.dataclass
class _Block:
    """One thread block. `tile` counts its own tiles, and `step` its loads."""

    operands: Operands
    output: Any
    results: Any
    epilogue: Epilogue
    is_transposed: bool
    tile_grid: tuple[int, int]
    cluster_count: int
    hidden_stages: Any
    weight_stages: Any
    output_buffers: Any
    full_barriers: Any
    empty_barriers: Any

    def __post_init__(self) -> None:
        self.warpgroup, self.cluster, self.block = map(
            lax.axis_index, ("warpgroup", "cluster", "block")
        )
        self.steps_per_tile = self.operands.hidden.shape[1] // TILE_K

    def run(self) -> None:
        remaining = self.tile_grid[0] * self.tile_grid[1] - self.cluster
        tile_count = lax.div(remaining + self.cluster_count - 1, self.cluster_count)

        @pl.when(self.warpgroup == _CONSUMER_COUNT)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            _repeat(tile_count, self._load_tile)
            used_count = jnp.minimum(tile_count * self.steps_per_tile, STAGE_COUNT)
            _repeat(used_count, lambda stage: plgpu.barrier_wait(self.empty_barriers.at[stage]))

        @pl.when(self.warpgroup < _CONSUMER_COUNT)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            own_count = lax.div(tile_count + _CONSUMER_COUNT - 1 - self.warpgroup, _CONSUMER_COUNT)
            _repeat(
                own_count,
                lambda index: self._compute_tile(_CONSUMER_COUNT * index + self.warpgroup),
            )
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _locate_tile(self, tile: Array) -> tuple[Any, Array]:
        """Returns the tile's rows, and its index along the classes."""
        width = min(BAND_ROW_COUNT // (TILE_M * CLUSTER_SIZE), self.tile_grid[0])
        m, n = plgpu.planar_snake(
            self.cluster + tile * self.cluster_count, self.tile_grid, 0, width
        )
        return pl.ds((m * CLUSTER_SIZE + self.block) * TILE_M, TILE_M), n

    def _get_full_barrier(self, tile: Array, stage: Array) -> Any:
        # Each consumer has its own, because a waiter must observe every phase of a barrier.
        return self.full_barriers.at[lax.rem(tile, _CONSUMER_COUNT) * STAGE_COUNT + stage]

    def _load_tile(self, tile: Array) -> None:
        rows, n = self._locate_tile(tile)

        def load_stage(k: Array) -> None:
            step = tile * self.steps_per_tile + k
            stage, depth, classes = (
                lax.rem(step, STAGE_COUNT),
                pl.ds(k * TILE_K, TILE_K),
                pl.ds(n * TILE_N, TILE_N),
            )
            pl.when(step >= STAGE_COUNT)(lambda: plgpu.barrier_wait(self.empty_barriers.at[stage]))
            barrier = self._get_full_barrier(tile, stage)
            plgpu.copy_gmem_to_smem(
                self.operands.hidden.at[rows, depth], self.hidden_stages.at[stage], barrier
            )
            weights = self.operands.weight_matrix.at[
                (classes, depth) if self.is_transposed else (depth, classes)
            ]
            plgpu.copy_gmem_to_smem(
                weights, self.weight_stages.at[stage], barrier, collective_axes="block"
            )

        _repeat(self.steps_per_tile, load_stage)

    def _multiply_tile(self, tile: Array) -> Array:
        def release_stage(step: Array) -> None:
            plgpu.barrier_arrive(self.empty_barriers.at[lax.rem(step, STAGE_COUNT)])

        def accumulate(accumulator: Any) -> Array:
            def multiply_stage(k: Array) -> None:
                step = tile * self.steps_per_tile + k
                stage = lax.rem(step, STAGE_COUNT)
                plgpu.barrier_wait(self._get_full_barrier(tile, stage))
                weights = self.weight_stages.at[stage]
                plgpu.wgmma(
                    accumulator,
                    self.hidden_stages.at[stage],
                    weights.transpose((1, 0)) if self.is_transposed else weights,
                )
                plgpu.wgmma_wait(1)
                pl.when(k > 0)(lambda: release_stage(step - 1))

            _repeat(self.steps_per_tile, multiply_stage)
            return accumulator[...]

        logits = pl.run_scoped(accumulate, plgpu.ACC((TILE_M, TILE_N), jnp.float32))
        release_stage((tile + 1) * self.steps_per_tile - 1)
        return logits

    def _compute_tile(self, tile: Array) -> None:
        rows, n = self._locate_tile(tile)
        row_values = jax.tree.map(
            lambda ref: _load_vector(ref.at[rows], reduced_axis=1), self.operands.row_values
        )
        logits = self._multiply_tile(tile)
        shape = (TILE_M, SLICE_N)
        lane_index = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=plgpu.Layout.WGMMA)

        def get_slice(offset: int) -> Slice:
            start, values = n * TILE_N + offset, logits[:, offset : offset + SLICE_N]
            if self.operands.bias is not None:
                bias = _load_vector(self.operands.bias.at[pl.ds(start, SLICE_N)], reduced_axis=0)
                values += plgpu.layout_cast(
                    lax.broadcast_in_dim(bias, shape, (1,)), plgpu.Layout.WGMMA
                )
            return Slice(start, lane_index, values)

        slices = [get_slice(offset) for offset in range(0, TILE_N, SLICE_N)]

        def store_slice(index: int, values: Array) -> None:
            buffer = self.output_buffers.at[self.warpgroup, index]
            plgpu.wait_smem_to_gmem(
                len(slices) - 1, wait_read_only=True
            )  # This buffer's last copy.
            buffer[...] = values.astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(
                buffer, self.output.at[rows, pl.ds(slices[index].start, SLICE_N)]
            )

        results = self.epilogue(row_values, slices, store_slice)
        for ref, value in zip(*map(jax.tree.leaves, (self.results, results)), strict=True):
            ref[n, rows] = value


def _load_vector(ref: Any, reduced_axis: int) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(reduced_axis), optimized=False)


def _repeat(count: Any, body: Callable[[Array], None]) -> None:
    pl.loop(0, count)(body)
