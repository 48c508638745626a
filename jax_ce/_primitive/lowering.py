"""Lowering: runs the selected backend on each device's own rows and classes.

A sharding that shows in the arrays' types, on an `Explicit` mesh, becomes a `shard_map`. Any other
is left to XLA's partitioner.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ce import _class_axis, _selection, _sharding
from jax_ce._primitive import types
from jax_ce._types import (
    Implementation,
    Job,
    LoweringContext,
    OptionalArray,
    Outputs,
    get_differentiable_arrays,
    select_fields,
)


def lower(context: LoweringContext, job: Job, implementation: Implementation | None) -> Outputs:
    output_types = types.get_output_types(jax.tree.map(jax.typeof, job))
    mesh = _sharding.get_explicit_mesh(job)
    if mesh is None:
        outputs = _compute_locally(job, implementation, context)
    else:
        outputs = _compute_on_each_device(mesh, job, implementation, context)
    gradients = outputs.gradients
    of_matrix, of_bias = jax.tree.map(_sum_partials, (gradients.weight_matrix, gradients.bias))
    gradients = gradients._replace(weight_matrix=of_matrix, bias=of_bias)
    projection = job.rows.projection
    if projection and not projection.example_rank and not context.is_unpartitioned:
        operands = select_fields(job.requested.gradients, get_differentiable_arrays(job.rows))
        # Otherwise XLA would gather the partial gradients to sum them.
        gradients = gradients._replace(
            weight_matrix=jax.tree.map(
                functools.partial(_sharding.replicate_hidden_axis, projection), of_matrix
            )
        )
        gradients = jax.tree.map(_sharding.shard_like, gradients, operands)
    if gradients.input is not None and not (job.rows.use_softmax or context.is_unpartitioned):
        # This gradient may be built from the labels alone, which hides its sharding from XLA.
        gradients = gradients._replace(input=_sharding.shard_like(gradients.input, job.rows.input))
    outputs = outputs._replace(gradients=gradients)
    return jax.tree.map(lambda array, type: array.astype(type.dtype), outputs, output_types)


def _sum_partials(partials: Array) -> Array:
    return partials.sum(0, partials.dtype)


def _compute_locally(
    job: Job, implementation: Implementation | None, context: LoweringContext
) -> Outputs:
    outputs = _selection.select_backend(job, implementation, context)(job, context)
    terms, sums, gradients = select_fields(job.requested, outputs)
    terms, sums = jax.tree.map(lambda array: jnp.where(job.rows.row_mask, array, 0), (terms, sums))
    return Outputs(terms, sums, gradients)


def _compute_on_each_device(
    mesh: Any, job: Job, implementation: Implementation | None, context: LoweringContext
) -> Outputs:
    rows = job.rows
    partitioning = _sharding.Partitioning.infer(rows.input, rows.projection, rows.axis)
    class_axes = tuple(
        axis for axis in _sharding.get_mesh_axes(partitioning.class_entry) if mesh.shape[axis] > 1
    )
    example_rank = rows.projection.example_rank if rows.projection else 0
    row_axes = _sharding.get_mesh_axes(partitioning.row_entries[example_rank:])
    context = context._replace(
        partition_count=math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    )

    in_specs = partitioning.get_row_array_specs(job).replace(
        rows=partitioning.get_operand_specs(rows)
    )
    out_specs = partitioning.get_output_specs(rows, job.requested, partial_sum_axes=row_axes)

    @functools.partial(
        jax.shard_map,
        in_specs=(in_specs,),
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    def compute(job: Job) -> Outputs:
        class_axis_name = _class_axis.get_axis_names(rows.class_axis_name) + class_axes
        outputs = _compute_locally(
            job.replace_rows(class_axis_name=class_axis_name or None), implementation, context
        )

        def all_reduce(gradient: OptionalArray) -> OptionalArray:
            return _class_axis.sum_over_shards(gradient, class_axes or None)

        gradients = outputs.gradients
        return outputs._replace(
            gradients=gradients._replace(
                input=all_reduce(gradients.input) if rows.projection else gradients.input,
                scale=all_reduce(gradients.scale),
                tanh_scale=all_reduce(gradients.tanh_scale),
                inverse_temperature=all_reduce(gradients.inverse_temperature),
                beta=all_reduce(gradients.beta),
            )
        )

    with jax.sharding.use_abstract_mesh(mesh):
        return compute(job)
