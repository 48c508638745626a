"""The primitive as the plain formula, which JAX can differentiate to any order."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ce import _formulas
from jax_ce._linear import reference as linear_reference
from jax_ce._rowwise import reference
from jax_ce._types import (
    Implementation,
    Job,
    Outputs,
    get_differentiable_arrays,
    replace_differentiable_arrays,
    select_fields,
)


def evaluate(job: Job, _: Implementation | None = None) -> Outputs:
    rows = job.rows
    arrays = select_fields(job.requested.gradients, get_differentiable_arrays(rows))
    if rows.projection is not None and (rank := rows.projection.example_rank):
        matrix, bias = jax.tree.map(
            lambda array: _broadcast_examples(array, rows.input, rank),
            (arrays.weight_matrix, arrays.bias),
        )
        arrays = arrays._replace(weight_matrix=matrix, bias=bias)
    dtypes = select_fields(job.requested.gradients, _formulas.get_gradient_dtypes(rows))
    rows = replace_differentiable_arrays(rows, jax.tree.map(jnp.astype, arrays, dtypes))
    outputs = reference.compute_outputs(job.replace(rows=rows), linear_reference.compute_terms)
    # The formula recomputes the sums instead of reading them, so their derivatives go unused.
    sums = jax.tree.map(lambda _: jnp.zeros_like(rows.row_mask, rows.dtype), job.requested.sums)
    return outputs._replace(sums=sums)


def _broadcast_examples(array: Array, hidden: Array, rank: int) -> Array:
    """Gives each example its own copy of a shared array, and so its own gradient."""
    zeros = jnp.zeros_like(hidden, array.dtype).sum(range(rank, hidden.ndim))
    return array + jnp.expand_dims(zeros, range(rank, array.ndim))
