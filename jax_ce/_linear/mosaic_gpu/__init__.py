"""One chunk of the output layer on a Hopper GPU, with no pass over the logits.

The logits exist only in the matmul's accumulator, where its epilogue reduces each tile.

- A forward pass stores only those sums.
- A backward pass has the residuals, so it stores the logits' gradient for the other two matmuls.
- A fused pass cannot know a row's sum yet. It stores `exp(logits - shift)` in bfloat16, which has
  float32's range, with the label's logit as the shift. That is the gradient up to one factor per
  row, which the other two matmuls apply on their small side.

Labels' logits come from a gather and a dot product, and their gradients are scattered afterwards.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _class_axis, _formulas
from jax_ce._formulas import XLA_MATH, ClassValues
from jax_ce._linear import xla as linear_xla
from jax_ce._linear.mosaic_gpu import epilogue, matmul
from jax_ce._linear.mosaic_gpu.epilogue import RowValues
from jax_ce._rowwise import xla
from jax_ce._types import (
    Gradients,
    Job,
    LoweringContext,
    OptionalArray,
    Outputs,
    Rows,
    RowSums,
    get_projection,
    map_arrays,
)

# If a row's maximum is further above its shift, the fused pass repeats with the maxima as shifts.
# This leaves room in float32's range for the sum over classes and for the row factor.
_MAX_EXPONENT = 32.0
_MIN_ROW_FACTOR = 2.0**-30  # Relative to the labels' gradient, which is divided by it.


def compute(job: Job, context: LoweringContext) -> Outputs:
    """Takes one group of rows, with the shapes of `jax_ce._linear.xla`."""
    row_count = job.rows.input.shape[1]
    padding = ((0, 0), (0, -row_count % (matmul.TILE_M * matmul.CLUSTER_SIZE)), (0, 0))
    job = map_arrays(job, lambda array: jnp.pad(array, padding))
    job = job.replace(rows=_class_axis.localize_classes(job.rows))
    label_logits = _compute_logits_at(job.rows, job.rows.indices)

    if job.has_residuals:
        outputs = Outputs(gradients=_run_backward(job, context, label_logits))
    else:
        outputs = _run_forward(job, context, label_logits)
    gradients = outputs.gradients
    terms, sums, of_hidden = jax.tree.map(
        lambda x: x[:, :row_count], (outputs.terms, outputs.sums, gradients.input)
    )
    return Outputs(terms, sums, gradients._replace(input=of_hidden))


def _compute_logits_at(rows: Rows, indices: Array) -> Array:
    """Returns the logits at local `indices`, and 0 for a class on another device."""
    projection = get_projection(rows)
    matrix = projection.weight_matrix[0]
    if projection.is_transposed:
        weights = jnp.take(matrix, indices, axis=0, mode="clip")
    else:
        weights = jnp.moveaxis(jnp.take(matrix, indices, axis=1, mode="clip"), 0, -1)
    logits = (rows.input[:, :, None].astype(jnp.float32) * weights.astype(jnp.float32)).sum(-1)
    if projection.bias is not None:
        logits += jnp.take(projection.bias[0], indices, mode="clip").astype(jnp.float32)
    return jnp.where(indices < rows.column_count, logits, 0)


def _launch(rows: Rows, required: RowSums, **row_values: Any) -> tuple[OptionalArray, RowSums]:
    """Returns the stored matrix `[1, R, C]`, and each tile's sums `[tiles, R, 1]`."""
    projection = get_projection(rows)
    unused = dict.fromkeys(
        ("input", "projection", "indices", "rank_index", "row_mask", "has_nonzero_weight")
    )
    values = jax.tree.map(jnp.ravel, RowValues(rows.replace(**unused), **row_values))
    bias = None if projection.bias is None else projection.bias[0].astype(jnp.float32)
    output, sums = matmul.launch(
        matmul.Operands(rows.input[0], projection.weight_matrix[0], bias, values),
        functools.partial(epilogue.compute_tile, required),
        _formulas.get_field_dtypes(required, jnp.dtype("float32")),
        projection.is_transposed,
        stores_output=values.store_limit is not None,
    )
    return None if output is None else output[None], jax.tree.map(lambda x: x[..., None], sums)


def _get_store_limit(job: Job) -> Array:
    rows = job.rows
    limit = rows.column_count if rows.class_limit is None else rows.class_limit
    return jnp.where(_formulas.has_nonzero_cotangent(job.cotangents, -1), limit, 0).astype(
        jnp.int32
    )


def _run_backward(job: Job, context: LoweringContext, label_logits: Array) -> Gradients:
    coefficients, shift, _ = xla.compute_masked_coefficients(job)
    gradient, _ = _launch(
        job.rows,
        RowSums(),
        shift=shift,
        store_limit=_get_store_limit(job),
        coefficients=coefficients._replace(label=None),
    )
    if coefficients.label is not None:
        gradient = _class_axis.set_classes(
            job.rows, gradient, xla.compute_label_gradients(job, label_logits)
        )
    return linear_xla.project_gradient(job, context, Gradients(gradient))


def _run_forward(job: Job, context: LoweringContext, label_logits: Array) -> Outputs:
    rows, axis_name = job.rows, job.rows.class_axis_name
    required = _formulas.get_required_sums(job)._replace(shift=None, label_logits=None)
    # One class is summed outside the kernel, so that its logit has a single value everywhere.
    index, logit = rows.indices[..., :1], label_logits[..., :1]
    if required.label_rank:
        index, logit = rows.rank_index, _compute_logits_at(rows, rows.rank_index)
    is_local, logit = index < rows.column_count, _class_axis.sum_over_shards(logit, axis_name)
    rows = rows.replace(rank_logit=required.label_rank and logit)
    launch = functools.partial(_launch, rows, required, excluded_index=index)

    def get_row_max(tile_sums: RowSums) -> Array:
        row_max = jnp.maximum(tile_sums.row_max.max(0, keepdims=True), logit)
        return _class_axis.maximize_over_shards(row_max, axis_name)

    def get_shift(logits: Array) -> Array:
        return _formulas.compute_shift(logits, rows.transform)

    if job.needs_gradients:
        launch = functools.partial(launch, store_limit=_get_store_limit(job))
        exps, tile_sums = launch(shift=get_shift(logit))
        row_max = get_row_max(tile_sums)

        def may_overflow(state: tuple[Array, Array, RowSums]) -> Array:
            exponent = _formulas.multiply_optional(
                get_shift(row_max) - state[0], rows.transform.scale
            )
            return (
                rows.row_mask & (exponent > _MAX_EXPONENT) & (state[0] != get_shift(row_max))
            ).any()

        # Unlike `cond`, a loop that runs at most once reuses the stored matrix's buffer.
        shift, exps, tile_sums = lax.while_loop(
            may_overflow,
            lambda _: (get_shift(row_max), *launch(shift=get_shift(row_max))),
            (get_shift(logit), exps, tile_sums),
        )
    else:
        exps, tile_sums = launch()
        row_max, shift = get_row_max(tile_sums), get_shift(tile_sums.row_max)

    row_shift = get_shift(row_max)
    tile_sums = _formulas.rebase_sums(
        tile_sums._replace(shift=shift), row_max, row_shift, rows.transform.scale
    )
    shifted = _formulas.subtract_shift(_formulas.apply_tanh(logit, rows.transform)[0], row_shift)
    excluded = ClassValues(
        logit,
        shifted,
        XLA_MATH.exp(shifted, rows.transform.scale),
        class_index=index,
        is_valid=is_local,
    )
    sums = _formulas.combine_sums(
        [tile_sums, _formulas.compute_addends(rows, excluded, row_max, required)],
        lambda x: x.sum(0, x.dtype, keepdims=True),
        lambda x: x.min(0, keepdims=True),
    )
    sums = _class_axis.all_reduce_sums(rows, sums._replace(label_logits=label_logits))
    outputs = Outputs(_formulas.compute_terms(sums, rows.transform), sums)
    if not job.needs_gradients:
        return outputs
    rescale = XLA_MATH.exp(shift - row_shift, rows.transform.scale)
    return outputs._replace(
        gradients=_project_exps(job.replace(residuals=sums), context, exps, rescale, label_logits)
    )


def _project_exps(
    job: Job, context: LoweringContext, exps: Array, rescale: Array, label_logits: Array
) -> Gradients:
    """Returns the gradients. `exps * rescale` are relative to the row maximum."""
    rows = job.rows
    coefficients, _, has_gradient = xla.compute_masked_coefficients(job)
    floor = (
        _MIN_ROW_FACTOR * jnp.abs(coefficients.label).sum(-1, keepdims=True) / job.residuals.exp_sum
    )
    row_factor = jnp.where(jnp.abs(coefficients.exps) < floor, floor, coefficients.exps) * rescale
    row_factor = jnp.where(has_gradient, row_factor, 0)
    constant = coefficients.constant
    of_labels = xla.compute_label_gradients(job, label_logits) - (
        0 if constant is None else constant
    )
    exps = _class_axis.set_classes(
        rows, exps, jnp.where(row_factor == 0, 0, of_labels / row_factor)
    )
    gradients = linear_xla.project_gradient(job, context, Gradients(exps), row_factor)
    if constant is None:
        return gradients

    # Smoothing adds the same constant to every class of a row: a rank-one term in each gradient.
    mask = functools.partial(_class_axis.mask_padding_columns, rows)
    projection = get_projection(rows)

    def orient(matrix: Array) -> Array:
        return matrix.mT if projection.is_transposed else matrix

    matrix = orient(projection.weight_matrix)
    hidden_sum = (constant * jnp.where(has_gradient, rows.input, 0).astype(jnp.float32)).sum(1)
    corrections = Gradients(
        input=constant * mask(matrix).sum(-1, jnp.float32)[:, None],
        weight_matrix=orient(mask(jnp.broadcast_to(hidden_sum[..., None], matrix.shape))),
        bias=mask(jnp.broadcast_to(constant.sum(), (1, 1, rows.column_count))),
    )
    return Gradients._make(
        None
        if gradient is None
        else (gradient.astype(jnp.float32) + correction).astype(gradient.dtype)
        for gradient, correction in zip(gradients, corrections, strict=True)
    )
