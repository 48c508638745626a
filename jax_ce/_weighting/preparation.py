"""Compiles a call, and brings its arrays into the shapes, dtypes and shardings of the rows."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jax_ce import _primitive, _sharding
from jax_ce._linear import chunked
from jax_ce._types import ValidatedArguments, get_accumulation_dtype, has_static_shape


def compile_objective[Result](
    function: Callable[[ValidatedArguments, tuple[int, ...]], Result],
) -> Callable[[ValidatedArguments], Result]:
    """Calls `function` on the prepared arguments and the shape of a per-row result."""

    def evaluate(arguments: ValidatedArguments) -> Result:
        _assert_shapes(arguments)
        result_shape = list(arguments.label.shape)
        if arguments.is_soft_label or arguments.has_index_axis:
            del result_shape[arguments.axis]

        def compute(arguments: ValidatedArguments) -> Result:
            return function(_shard_arrays(_convert_arrays(arguments)), tuple(result_shape))

        with jax.named_scope(arguments.name) if arguments.name else contextlib.nullcontext():
            if not (axes := _get_contracted_mesh_axes(arguments)):
                return compute(arguments)
            # Only the types are used. `eval_shape` would omit their shardings on a mixed mesh.
            shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, compute(arguments))
            return jax.sharding.auto_axes(compute, axes=axes, out_sharding=shardings)(arguments)

    # One compiled program makes eager calls fast, and hides masked NaNs from `jax.debug_nans`.
    jitted = jax.jit(evaluate, inline=True)
    rematerialized = jax.checkpoint(jitted, prevent_cse=False, policy=_primitive.is_backend_call)

    def evaluate_compiled(arguments: ValidatedArguments) -> Result:
        is_in_loop = arguments.projection and arguments.projection.saves_residuals_per_step
        # On a mesh, a loop would save the resharded weight matrix at each step.
        if is_in_loop and _sharding.has_mesh(arguments):
            return rematerialized(arguments)
        return jitted(arguments)

    return evaluate_compiled


def _get_contracted_mesh_axes(arguments: ValidatedArguments) -> tuple[str, ...]:
    """Returns the `Explicit` axes along H, if summing the logits costs less than gathering H.

    XLA's partitioner does that on `Auto` axes. A kernel cannot run on those, and `auto_axes` fails
    inside `shard_map`.
    """
    is_manual = jax.typeof(arguments.input).sharding.mesh.manual_axes
    if arguments.projection is None or arguments.implementation == "mosaic_gpu" or is_manual:
        return ()
    axes = _sharding.get_mesh_axes(_sharding.get_spec(arguments.input)[-1])
    is_static = has_static_shape((arguments.input, arguments.projection))
    return axes if is_static and chunked.has_narrow_logits(arguments) else ()


def _assert_shapes(arguments: ValidatedArguments) -> None:
    """Runs once per trace. A user's error never gets here: `chex.disable_asserts` would hide it."""
    shape = list(arguments.input.shape)
    if arguments.projection is not None:
        shape[-1] = arguments.projection.column_count
    if arguments.is_soft_label:
        chex.assert_shape(arguments.label, shape)
    else:
        chex.assert_rank(arguments.label, {len(shape) - 1, len(shape)})
    shape[arguments.axis] = 1
    chex.assert_is_broadcastable(arguments.sample_weight_shape, shape)


def _convert_arrays(arguments: ValidatedArguments) -> ValidatedArguments:
    """Casts the float options, and gives the per-row arrays a class axis."""
    dtype = get_accumulation_dtype((arguments.input, arguments.projection))
    row_shape = list(arguments.input.shape)
    row_shape[arguments.axis] = 1
    if not (arguments.is_soft_label or arguments.has_index_axis):
        arguments = arguments.replace(label=arguments.label.reshape(row_shape))
    if arguments.sample_weight is not None:
        sample_weight = arguments.sample_weight.reshape(arguments.sample_weight_shape)
        arguments = arguments.replace(sample_weight=jnp.broadcast_to(sample_weight, row_shape))

    def cast(holder: Any, *names: str) -> Any:
        values = {name: getattr(holder, name) for name in names}
        return dataclasses.replace(holder, **jax.tree.map(lambda x: x.astype(dtype), values))

    if (distillation := arguments.distillation) is not None:
        names = ("teacher_logit_scale", "teacher_softcap", "beta", "label_weight")
        arguments = arguments.replace(distillation=cast(distillation, *names))
    scalars = ("normalizer", "label_smoothing", "z_loss", "logit_scale", "softcap", "temperature")
    return cast(arguments, "weight", "label_probabilities", *scalars)


def _shard_arrays(arguments: ValidatedArguments) -> ValidatedArguments:
    """On an `Explicit` mesh, shards all arrays alike. Transposed, this restores each gradient's."""
    if (mesh := _sharding.get_explicit_mesh(arguments)) is None:
        return arguments
    projection, axis = arguments.projection, arguments.axis
    partitioning = _sharding.Partitioning.infer(arguments.input, projection, axis)
    if not any(partitioning.row_entries):  # Then the rows follow the labels.
        row_entries = _sharding.Partitioning.infer(arguments.label, None, axis).row_entries
        partitioning = partitioning._replace(row_entries=row_entries).remove_conflicts()

    def reshard(holder: Any, spec: Any, *names: str) -> Any:
        """A `spec` of None stands for those of per-row arrays and projections."""
        arrays = {name: getattr(holder, name) for name in names}
        specs = (
            partitioning.get_row_array_specs(arrays)
            if spec is None
            else jax.tree.map(lambda _: spec, arrays)
        )
        return dataclasses.replace(
            holder,
            **jax.tree.map(
                lambda x, spec: jax.reshard(x, jax.NamedSharding(mesh, spec)), arrays, specs
            ),
        )

    logits_spec, is_soft = partitioning.logits_spec, arguments.is_soft_label
    arguments = reshard(arguments, None, "projection", "sample_weight", "label_probabilities")
    arguments = reshard(arguments, None if projection else logits_spec, "input")
    arguments = reshard(arguments, logits_spec if is_soft else None, "label")
    arguments = reshard(arguments, jax.P(partitioning.class_entry if is_soft else None), "weight")
    distillation = arguments.distillation
    return arguments.replace(
        distillation=distillation
        and reshard(distillation, None, "teacher_hidden", "teacher_projection")
    )
