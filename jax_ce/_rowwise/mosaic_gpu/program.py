"""The arithmetic of both kernels, whatever their layout.

The first pass reduces the classes with an online maximum. If the gradient is requested, a second
pass writes it, from a copy of the logits in shared memory. `job` holds per-row values in registers.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ce import _formulas, _jax_internals
from jax_ce._formulas import NO_CLASS, ClassValues, GradientCoefficients
from jax_ce._mosaic_math import MOSAIC_MATH
from jax_ce._types import (
    Gradients,
    Job,
    OptionalArray,
    Outputs,
    Rows,
    RowSums,
    get_flags,
    map_arrays,
)

THREAD_COUNT = 128  # One warpgroup.
FLOAT32 = jnp.dtype("float32")
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Tile(NamedTuple):
    """Some logits in registers. Their class indices are `start + lane_index`."""

    start: Array
    lane_index: Array
    is_owned: OptionalArray  # False where another tile sums the same classes.
    logits: Array
    target: OptionalArray = None


def get_tile_layout(shape: tuple[int, ...]) -> Any:
    """Returns the register layout of a tile, which gives each thread consecutive values.

    The shape is `[THREAD_COUNT, vector_size]` if a thread's values are classes of one row, and
    `[THREAD_COUNT * vector_size]` if they belong to different rows.
    """
    if len(shape) == 1:
        return plgpu.Layout.WG_STRIDED(shape, vec_size=shape[0] // THREAD_COUNT)
    tiling = plgpu.Tiling((shape, (32, shape[1])))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2,), vector_dim=-1)


def load_values(ref: Any, shape: tuple[int, ...]) -> Array:
    view = ref if ref.shape == shape else ref.reshape(shape)
    return plgpu.load(view, layout=get_tile_layout(shape), optimized=False)


def store_values(ref: Any, values: Array) -> None:
    _jax_internals.store_unoptimized(ref.reshape(values.shape), values.astype(ref.dtype))


def create_empty_sums(required: RowSums, tile_shape: tuple[int, ...]) -> RowSums:
    """Returns the identities of the reductions, one for each row of each thread."""
    layout = get_tile_layout(tile_shape)
    layout = layout.reduce(1) if len(tile_shape) == 2 else layout
    identities = RowSums(*[0] * len(required))._replace(
        row_max=-math.inf, shift=_LOWEST, prediction=NO_CLASS
    )
    return RowSums._make(
        None
        if dtype is None
        else plgpu.layout_cast(jnp.full(tile_shape[:1], identity, dtype), layout)
        for identity, dtype in zip(
            identities, _formulas.get_field_dtypes(required, FLOAT32), strict=True
        )
    )


def merge_sums(rows: Rows, parts: Sequence[RowSums]) -> RowSums:
    """Reduces parts of one row to scalars. A part holds one value per lane, or is a scalar."""

    def over_lanes(reduce: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda value: reduce(value) if value.ndim else value

    row_max = functools.reduce(jnp.maximum, (over_lanes(jnp.max)(part.row_max) for part in parts))
    shift = _formulas.compute_shift(row_max, rows.transform, MOSAIC_MATH)
    parts = [
        _formulas.rebase_sums(part, row_max, shift, rows.transform.scale, MOSAIC_MATH)
        for part in parts
    ]
    return _formulas.combine_sums(parts, over_lanes(jnp.sum), over_lanes(jnp.min))


def _get_valid_mask(rows: Rows, tile: Tile) -> OptionalArray:
    return None if rows.class_limit is None else tile.lane_index < rows.class_limit - tile.start


def _compute_values(
    rows: Rows, tile: Tile, shift: Array, is_valid: OptionalArray
) -> tuple[ClassValues, OptionalArray]:
    """Returns the tile's elementwise values and tanh's derivative."""
    logits, target = jax.tree.map(lambda x: x.astype(jnp.float32), (tile.logits, tile.target))
    squashed, derivative = _formulas.apply_tanh(logits, rows.transform, MOSAIC_MATH)
    shifted = squashed - shift
    exps = MOSAIC_MATH.exp(shifted, rows.transform.scale)
    # The subtraction is on the per-row side, so it is not repeated for each lane.
    is_label = None if rows.indices is None else tile.lane_index == rows.indices - tile.start
    class_index = tile.lane_index + tile.start
    return ClassValues(logits, shifted, exps, target, class_index, is_label, is_valid), derivative


def accumulate_tiles(rows: Rows, tiles: Sequence[Tile], sums: RowSums) -> RowSums:
    """Adds tiles to each lane's sums. The cost of a new maximum is shared by all the tiles."""
    masks = []
    for tile in tiles:
        present = [
            mask for mask in (tile.is_owned, _get_valid_mask(rows, tile)) if mask is not None
        ]
        masks.append(functools.reduce(operator.and_, present) if present else None)
    # In the logits' own dtype, one instruction compares two 16-bit values.
    tile_max = functools.reduce(
        jnp.maximum,
        (
            tile.logits if mask is None else jnp.where(mask, tile.logits, -jnp.inf)
            for tile, mask in zip(tiles, masks, strict=True)
        ),
    )
    shape = tile_max.shape

    def over_vector(reduce: Callable[..., Array]) -> Callable[[Array], Array]:
        return lambda value: reduce(value, axis=1) if len(shape) == 2 else value

    def broadcast(value: Array) -> Array:
        if value.shape == shape:
            return value
        return plgpu.layout_cast(lax.broadcast_in_dim(value, shape, (0,)), get_tile_layout(shape))

    row_max = jnp.maximum(sums.row_max, over_vector(jnp.max)(tile_max.astype(jnp.float32)))
    shift = _formulas.compute_shift(row_max, rows.transform, MOSAIC_MATH)
    required = get_flags(sums)
    lane_shift, lane_max = broadcast(shift), broadcast(row_max)
    addends = _formulas.combine_sums(
        [
            _formulas.compute_addends(
                rows, _compute_values(rows, tile, lane_shift, mask)[0], lane_max, required
            )
            for tile, mask in zip(tiles, masks, strict=True)
        ]
    )
    if addends.uniform_mass is not None:  # It may be a constant, which has no layout to reduce.
        addends = addends._replace(
            uniform_mass=plgpu.layout_cast(addends.uniform_mass, get_tile_layout(shape))
        )
    # The tiles are summed first, so that the rounding error grows with the count of batches.
    addends = _formulas.combine_sums([addends], over_vector(jnp.sum), over_vector(jnp.min))
    sums = _formulas.rebase_sums(sums, row_max, shift, rows.transform.scale, MOSAIC_MATH)
    return _formulas.combine_sums([sums, addends])


def compute_tile_gradient(
    rows: Rows, coefficients: GradientCoefficients, shift: Array, tile: Tile
) -> Array:
    values, derivative = _compute_values(rows, tile, shift, _get_valid_mask(rows, tile))
    gradient = _formulas.multiply_optional(
        _formulas.compute_gradient(coefficients, values), derivative
    )
    return gradient if values.is_valid is None else jnp.where(values.is_valid, gradient, 0.0)


def iterate_batches[Carry](
    start: int,
    stop: int,
    batch_size: int,
    visit: Callable[[list[Any], Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `visit` on lists of tile indices. The loads of one list are in flight together."""
    batch_count, remainder = divmod(stop - start, batch_size)

    def visit_batch(step: Array, carry: Carry) -> Carry:
        return visit([start + step * batch_size + index for index in range(batch_size)], carry)

    if batch_count:
        carry = lax.fori_loop(jnp.int32(0), jnp.int32(batch_count), visit_batch, carry)
    return visit(list(map(jnp.int32, range(stop - remainder, stop))), carry) if remainder else carry


def get_class_arrays(rows: Rows) -> list[Any]:
    """Returns the arrays that have a class axis."""
    return jax.tree.leaves((rows.input, rows.target))


def load_row_values(refs: Job, load: Callable[[Any], Array]) -> Job:
    """Loads the per-row refs into registers, and drops the others."""
    return map_arrays(refs.replace_rows(input=None, target=None), load)


def store_row_values(rows: Rows, sums: RowSums, outputs: Outputs, index: Any) -> None:
    terms = _formulas.compute_terms(sums, rows.transform, MOSAIC_MATH)
    for ref, value in zip((*outputs.terms, *outputs.sums), (*terms, *sums), strict=True):
        if ref is not None:
            ref[index] = value


def launch_kernel(
    body: Callable[..., None], job: Job, gradient_dtype: jnp.dtype, **options: Any
) -> Outputs:
    """Runs `body(job, outputs, **scratch)`, where the leaves of `job` and `outputs` are refs."""
    rows = job.rows
    job = job.replace(
        rows=rows.replace(row_mask=rows.row_mask.astype(jnp.int8), has_nonzero_weight=None)
    )
    arrays, job_tree = jax.tree.flatten(job)

    def get_row_types(requested: Any) -> Any:
        dtypes = _formulas.get_field_dtypes(requested, rows.dtype)
        return jax.tree.map(lambda dtype: jax.ShapeDtypeStruct(rows.row_mask.shape, dtype), dtypes)

    gradient_type = jax.ShapeDtypeStruct(rows.input.shape, gradient_dtype)
    output_types, output_tree = jax.tree.flatten(
        Outputs(
            get_row_types(job.requested.terms),
            get_row_types(job.requested.sums),
            Gradients(job.requested.gradients.input and gradient_type),
        )
    )

    def cross_entropy(*refs: Any, **scratch: Any) -> None:
        body(
            jax.tree.unflatten(job_tree, refs[: len(arrays)]),
            jax.tree.unflatten(output_tree, refs[len(arrays) :]),
            **scratch,
        )

    parameters = plgpu.CompilerParams(
        approx_math=True,
        # Automatic barriers would surround every store. Each kernel's docstring gives its ordering.
        unsafe_no_auto_barriers=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    kernel = plgpu.kernel(
        cross_entropy, out_type=output_types, compiler_params=parameters, **options
    )
    with jax.enable_x64(False):  # Otherwise integer sums and literals would be 64-bit.
        return jax.tree.unflatten(output_tree, kernel(*arrays))
