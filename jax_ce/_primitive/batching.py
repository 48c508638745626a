"""`vmap`: the examples become a leading axis of the rows."""

from collections.abc import Callable, Sequence

import jax

from jax_ce import _class_axis
from jax_ce._jax_internals import BatchAxis
from jax_ce._primitive import reference
from jax_ce._types import Implementation, Job, Outputs, get_projections, replace_projections


def batch(
    compute: Callable[[Job, Implementation | None], Outputs],
    axis: BatchAxis,
    dimensions: Sequence[int | None],
    job: Job,
    implementation: Implementation | None,
) -> Outputs:
    if axis.name in _class_axis.get_axis_names(job.rows.class_axis_name):
        # The mapped axis shards the classes, and only plain collectives can run along it.
        in_axes = jax.tree.unflatten(jax.tree.structure(job), dimensions)
        return jax.vmap(reference.evaluate, (in_axes,), axis_name=axis.name, axis_size=axis.size)(
            job
        )
    return compute(stack_examples(axis, dimensions, job), implementation)


def stack_examples(axis: BatchAxis, dimensions: Sequence[int | None], job: Job) -> Job:
    """Returns the job with the mapped axis first in every array that needs it."""
    arrays, tree = jax.tree.flatten(job)
    # Unlike a broadcast, this gives the new axis the sharding of the mapped one.
    stacked = jax.tree.unflatten(
        tree, jax.vmap(lambda *arrays: arrays, tuple(dimensions), axis_size=axis.size)(*arrays)
    )
    projections = get_projections(job)
    is_batched = get_projections(
        jax.tree.unflatten(tree, [dimension is not None for dimension in dimensions])
    )
    gradients = job.requested.gradients
    if (
        gradients.weight_matrix
        or gradients.bias
        or any(projection.example_rank for projection in projections)
        or any(jax.tree.leaves(is_batched))
    ):
        projections = jax.tree.map(
            lambda flag, batched, shared: batched if flag else shared[None],
            is_batched,
            get_projections(stacked),
            projections,
        )
    # Otherwise the examples share the projections, and are just more rows.
    return replace_projections(stacked, projections)
