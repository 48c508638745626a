"""One chunk of the output layer: XLA's matmuls around a backend on given logits.

Shapes: G groups, one or more axes of rows, H hidden size, C classes. The projection has one example
axis, G or 1.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ce import _formulas
from jax_ce._linear import row_products
from jax_ce._rowwise import distillation, driver, xla_cpu
from jax_ce._types import (
    Backend,
    Gradients,
    Job,
    LoweringContext,
    Outputs,
    Projection,
    Rows,
    RowTerms,
    Teacher,
    get_projection,
)


def compute(rowwise_backend: Backend, job: Job, context: LoweringContext) -> Outputs:
    operand_dtype = get_projection(job.rows).weight_matrix.dtype
    # With one cast for all matmuls, XLA sees that two passes compute the same logits.
    job = job.replace_rows(input=job.rows.input.astype(operand_dtype))
    rows, requested = job.rows, job.requested.gradients
    needs_matmuls = requested.input or requested.weight_matrix or requested.bias
    gain = (
        _compute_float16_gain(job) if operand_dtype == jnp.float16 and job.needs_gradients else None
    )

    def project[Model: (Rows, Teacher)](model: Model) -> Model:
        assert model.projection is not None
        logits = _compute_logits(model.input, model.projection, rows, context)
        return model.replace(input=logits, projection=None)

    logits_job = job.replace(
        rows=project(rows).replace(teacher=rows.teacher and project(rows.teacher)),
        requested=job.requested._replace(
            gradients=requested._replace(input=needs_matmuls, weight_matrix=None, bias=None)
        ),
        cotangents=jax.tree.map(lambda x: _formulas.multiply_optional(x, gain), job.cotangents),
    )
    compute_rowwise = driver.compute if rows.teacher is None else distillation.compute
    outputs = xla_cpu.merge_row_axes(
        functools.partial(compute_rowwise, rowwise_backend),
        logits_job,
        context._replace(gradient_dtype=operand_dtype),
    )
    gradients = outputs.gradients
    if needs_matmuls:
        gradients = project_gradient(job, context, gradients)
    if gain is not None:
        gradients = jax.tree.map(
            lambda x: x.astype(rows.dtype) / gain.reshape(-1, *[1] * (x.ndim - 1)), gradients
        )
    return outputs._replace(gradients=gradients)


def project_gradient(
    job: Job, context: LoweringContext, gradients: Gradients, row_factor: Array | None = None
) -> Gradients:
    """Replaces the logits' gradient, `row_factor * gradients.input`, by those of the operands."""
    rows, projection = job.rows, get_projection(job.rows)
    # A CPU would compute a copy for each shape in which a matmul or the bias's sum reads it.
    of_logits, dtype = xla_cpu.materialize(gradients.input, context), projection.weight_matrix.dtype

    subscripts, matrix = _formulas.get_matrix_subscripts(projection), projection.weight_matrix

    def multiply(formula: str, left: Array, right: Array, result_dtype: jnp.dtype) -> Array:
        operands = left.astype(dtype), right.astype(dtype)
        return jnp.einsum(
            formula, *operands, precision=projection.precision, preferred_element_type=result_dtype
        )

    requested = job.requested.gradients
    gradients = gradients._replace(input=None)
    if requested.input:
        # float16 would underflow before a loss scale arrives.
        result_dtype = dtype if row_factor is None and dtype != jnp.float16 else rows.dtype
        of_hidden = multiply(f"g...c,g{subscripts}->g...h", of_logits, matrix, result_dtype)
        gradients = gradients._replace(input=_formulas.multiply_optional(of_hidden, row_factor))
    if requested.weight_matrix:
        formula = f"g...{subscripts[0]},g...{subscripts[1]}->g{subscripts}"

        def multiply_rows(mask: Array, operands: Any, result_dtype: jnp.dtype) -> Array:
            hidden, row_factor, of_logits = operands
            hidden = hidden if row_factor is None else hidden.astype(rows.dtype) * row_factor
            hidden = jnp.where(mask, hidden, 0)
            return multiply(formula, *projection.order_axes(hidden, of_logits), result_dtype)

        of_matrix = row_products.sum_row_products(
            multiply_rows, (rows.input, row_factor, of_logits), job, context
        )
        gradients = gradients._replace(weight_matrix=of_matrix)
    if requested.bias:
        of_bias = _formulas.multiply_optional(of_logits.astype(rows.dtype), row_factor)
        gradients = gradients._replace(bias=of_bias.sum(range(1, of_bias.ndim - 1))[:, None])
    return gradients


def _compute_logits(
    hidden: Array, projection: Projection, rows: Rows, context: LoweringContext
) -> Array:
    """On a CPU, uses the shapes of XLA's matmul. A loop that reshapes cannot run in place."""
    row_shape, is_single_cpu = hidden.shape[:-1], xla_cpu.is_single_cpu(rows, context)
    if is_single_cpu and all(len(array) == 1 for array in jax.tree.leaves(projection)):
        hidden = jax.lax.collapse(hidden, 0, -1)
        projection = jax.tree.map(lambda x: x[0], projection)
    if is_single_cpu and hidden.dtype == jnp.float16 and hidden.shape[-1] > rows.column_count:
        # A CPU multiplies a float32 copy. Left to XLA, two passes would each make their own.
        hidden = jax.lax.collapse(hidden, 0, -1).astype(rows.dtype).reshape(hidden.shape)
    logits = _formulas.compute_logits(hidden, projection, rows.dtype)
    if projection.bias is not None:  # Or a CPU would keep the logits both with and without it.
        logits = xla_cpu.materialize(logits, context)
    return logits.reshape(*row_shape, projection.column_count)


def _compute_float16_gain(job: Job) -> Array:
    """Returns a power of two that scales the logits' gradient to about 256, far from underflow."""
    rows = job.rows
    # Bounds on the size of each term's derivative, where that is not 1.
    bounds = RowTerms(
        squared_logsumexp=512.0, entropy=4.0, divergence=4.0
    )  # For a logsumexp of up to 65504.
    if rows.target is not None:
        bounds = bounds._replace(
            target_log_prob=jnp.abs(rows.target.astype(rows.dtype)).sum(-1, keepdims=True)
        )
    size = sum(
        _formulas.multiply_optional(jnp.abs(cotangent).sum(-1, keepdims=True), bound)
        for cotangent, bound in zip(job.cotangents, bounds, strict=True)
        if cotangent is not None
    )
    size = _formulas.multiply_optional(size, _formulas.multiply_optional(*rows.transform))
    largest = jnp.where(jnp.isfinite(size), size, 0).max(
        range(1, size.ndim), keepdims=True, initial=0
    )
    return jnp.ldexp(jnp.ones((), rows.dtype), jnp.minimum(8 - jnp.frexp(largest)[1], 100))
