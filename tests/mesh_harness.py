"""Compares a call on several CPU devices with the oracle. Arguments are as in `harness`."""

import math

import jax
import numpy as np
from compiled_program import compile_function, find_collectives
from harness import (
    assert_grads_match,
    assert_output_matches,
    call_function,
    compute_grads,
    compute_reference,
    get_float_names,
    split_arrays,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

AXIS_TYPES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
CLASS_SHARD_COUNT = 4
_CLASS_ARRAYS = {"input", "kernel", "bias", "weight", "teacher_kernel", "teacher_bias"}


def create_mesh(axis_types, shape=(4, 2)):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, ("data", "model"), AXIS_TYPES[axis_types], devices=devices)


def _build_step(arguments, expected):
    """Returns the arrays, the names to differentiate, and the call as a function of the arrays."""
    arrays, static = split_arrays(arguments)
    return arrays, get_float_names(arguments, expected), lambda a: call_function(**a, **static)


def assert_sharded_matches(mesh, specs, *, stats_cotangents=None, **arguments):
    """Shards each array by `specs[name]`, or replicates it. Returns the compiled program."""
    expected = compute_reference(stats_cotangents=stats_cotangents, **arguments)
    arrays, wrt, call = _build_step(arguments, expected)
    shardings = {name: NamedSharding(mesh, specs.get(name, P())) for name in arrays}

    def step(arrays):
        return compute_grads(call, arrays, wrt, None, stats_cotangents)

    with jax.set_mesh(mesh):
        sharded_arrays = jax.device_put(arrays, shardings)
        compiled = compile_function(step, sharded_arrays)
        output, grads = compiled(sharded_arrays)

    assert_output_matches(jax.device_get(output), expected)
    assert_grads_match(jax.device_get(grads), expected)
    for name in {"input", "hidden"} & set(grads):
        sharding = grads[name].sharding
        assert sharding.is_equivalent_to(shardings[name], grads[name].ndim), (name, sharding)
    return compiled


def assert_class_parallel_matches(wrapper, *, cotangent=1.0, stats_cotangents=None, **arguments):
    """Splits the classes, which come last, in a mapped function. Returns its collectives.

    `wrapper` is "grad_of_shard_map", or a map with the gradient inside it: "shard_map",
    "unchecked_shard_map" (`check_vma=False`) or "pmap".
    """
    cotangents = cotangent, stats_cotangents or {}
    expected = compute_reference(
        cotangent=cotangent, stats_cotangents=stats_cotangents, **arguments
    )
    arrays, wrt, call = _build_step(arguments | {"class_axis_name": "model"}, expected)
    split_names = _CLASS_ARRAYS | ({"label"} if arguments.get("soft_label") else set())
    specs = {
        name: P(*[None] * (array.ndim - 1), "model") if name in split_names else P()
        for name, array in arrays.items()
    }
    mesh = create_mesh("auto", (1, CLASS_SHARD_COUNT))

    def compute_local_grads(arrays):
        if wrapper == "shard_map":
            return compute_grads(call, arrays, wrt, *cotangents)
        # Without replication tracking, the objective is the sum of all devices' outputs.
        scaled = jax.tree.map(lambda value: value / CLASS_SHARD_COUNT, cotangents)
        output, grads = compute_grads(call, arrays, wrt, *scaled)
        replicated = {name: grads[name] for name in wrt if name not in split_names}
        return output, grads | jax.lax.psum(replicated, "model")

    if wrapper == "grad_of_shard_map":
        # With `out_specs=P()`, JAX proves that every device has the same output.
        mapped = jax.shard_map(call, mesh=mesh, in_specs=(specs,), out_specs=P())
        step = jax.jit(lambda arrays: compute_grads(mapped, arrays, wrt, *cotangents))
    elif wrapper == "pmap":
        step = jax.pmap(compute_local_grads, "model", devices=list(mesh.devices.flat))
    else:
        step = jax.shard_map(
            lambda arrays: jax.tree.map(lambda leaf: leaf[None], compute_local_grads(arrays)),
            mesh=mesh,
            in_specs=(specs,),
            out_specs=P("model"),
            check_vma=wrapper == "shard_map",
        )
        step = jax.jit(step)

    if wrapper == "pmap":
        arrays = {
            name: np.stack(
                np.split(array, CLASS_SHARD_COUNT, -1)
                if name in split_names
                else [array] * CLASS_SHARD_COUNT
            )
            for name, array in arrays.items()
        }
    else:
        arrays = jax.device_put(arrays, {name: NamedSharding(mesh, specs[name]) for name in specs})
    compiled = step.lower(arrays).compile()
    output, grads = jax.device_get(compiled(arrays))

    if wrapper == "grad_of_shard_map":
        assert_output_matches(output, expected)
        assert_grads_match(grads, expected)
        return find_collectives(compiled)
    assert_grads_match({k: np.concatenate(grads[k], -1) for k in wrt if k in split_names}, expected)
    for index in range(CLASS_SHARD_COUNT):
        assert_output_matches(jax.tree.map(lambda leaf, i=index: leaf[i], output), expected)
        assert_grads_match({k: grads[k][index] for k in wrt if k not in split_names}, expected)
    return find_collectives(compiled)
