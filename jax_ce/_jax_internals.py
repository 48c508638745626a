"""Every use of a JAX interface that is not stable.

`tests/test_jax_internals.py` checks each, and `tests/test_h100_compilation.py` those for kernels.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config, core
from jax._src.interpreters.ad import JVPTrace, JVPTracer, LinearizeTrace, LinearizeTracer
from jax._src.interpreters.batching import BatchTracer
from jax._src.interpreters.partial_eval import DynamicJaxprTrace, DynamicJaxprTracer
from jax.experimental.layout import Layout, with_layout_constraint

# Not deferred: this import adds to the key of jit's cache, so a later one would force a retrace.
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_ce._types import LoweringContext, select_fields


class BatchAxis(NamedTuple):
    """The axis that `vmap` maps over."""

    name: Any
    size: int


class PrimitiveRules(NamedTuple):
    """The rules of a primitive on pytrees.

    Each takes `(operands, requested, implementation)` last. `requested` has the structure of the
    outputs, with True for each output to compute. A rule may return more than that.
    """

    get_types: Callable[..., Any]  # Here the leaves of `operands` are abstract values.
    lower: Callable[..., Any]  # Also takes a `LoweringContext`.
    evaluate_jvp: Callable[..., Any]  # JAX differentiates this function in place of the primitive.
    batch: Callable[..., Any]  # Also takes a `BatchAxis` and the batch dimensions. Results have 0.
    keeps_primal: bool  # Under `jvp`, the primitive itself still computes the values.


def define_primitive(name: str, rules: PrimitiveRules) -> Callable[[Any, Any, Any], Any]:
    """Returns the function `(operands, requested, implementation) -> outputs` of a new primitive.

    Dead-code elimination removes unused outputs from `requested`.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    def bind(operands: Any, requested: Any, implementation: Any) -> Any:
        arrays, operand_tree = jax.tree.flatten(operands)
        output_tree = jax.tree.structure(requested)
        parameters = _Parameters(operand_tree, output_tree, implementation)
        return jax.tree.unflatten(output_tree, primitive.bind(*arrays, parameters=parameters))

    jitted_bind = jax.jit(primitive.bind, static_argnames="parameters")

    @primitive.def_impl
    def evaluate(*arrays: Any, parameters: _Parameters) -> Any:
        with jax.disable_jit(False), enable_x64_for(arrays):
            return jitted_bind(*arrays, parameters=parameters)

    @primitive.def_abstract_eval
    def get_types(*types: Any, parameters: _Parameters) -> Any:
        return parameters.apply(rules.get_types, *types)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, parameters: _Parameters) -> Any:
        nonzero = {
            i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)
        }

        def evaluate(perturbed: dict[int, Any]) -> Any:
            return parameters.apply(
                rules.evaluate_jvp, *(dict(enumerate(primals)) | perturbed).values()
            )

        with enable_x64_for(primals):
            outputs, output_tangents = jax.jvp(
                evaluate, ({i: primals[i] for i in nonzero},), (nonzero,)
            )
        return primitive.bind(
            *primals, parameters=parameters
        ) if rules.keeps_primal else outputs, output_tangents

    def batch(axis: Any, arrays: Any, dimensions: Any, *, parameters: _Parameters) -> Any:
        output_count = parameters.output_tree.num_leaves
        if all(dimension is None for dimension in dimensions):
            return primitive.bind(*arrays, parameters=parameters), [None] * output_count
        rule = functools.partial(rules.batch, BatchAxis(axis.name, axis.size), dimensions)
        with enable_x64_for(arrays):
            return parameters.apply(rule, *arrays), [0] * output_count

    def eliminate_dead_outputs(is_used: Sequence[bool], *arguments: Any) -> Any:
        equation = arguments[-1]  # JAX 0.12 passes one more argument before it.
        if not any(is_used):
            return [False] * len(equation.invars), None
        parameters = equation.params["parameters"]
        requested = jax.tree.unflatten(parameters.output_tree, [flag or None for flag in is_used])
        return [True] * len(equation.invars), equation.replace(
            params={"parameters": parameters._replace(output_tree=jax.tree.structure(requested))},
            outvars=[
                variable for variable, flag in zip(equation.outvars, is_used, strict=True) if flag
            ],
        )

    def lower(rule_context: Any, *values: Any, parameters: _Parameters) -> Any:
        module_context = rule_context.module_context
        platforms = rule_context.platforms or module_context.platforms
        context = LoweringContext(
            platforms[0] if len(platforms) == 1 else None,
            _get_partition_count(module_context.axis_context),
            module_context.lowering_parameters.for_export,
        )
        program = functools.partial(parameters.apply, functools.partial(rules.lower, context))
        # Lowering has no use for `shard_map`'s record of what varies between devices.
        types = [update_type(type, varying=frozenset()) for type in rule_context.avals_in]
        with enable_x64_for(types), config._check_vma(False):
            return mlir.lower_fun(program, multiple_results=True)(
                rule_context.replace(avals_in=types), *values
            )

    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = batch
    partial_eval.dce_rules[primitive] = eliminate_dead_outputs
    mlir.register_lowering(primitive, lower)
    return bind


class _Parameters(NamedTuple):
    operand_tree: Any
    output_tree: Any
    implementation: Any

    def apply(self, rule: Callable[..., Any], *leaves: Any) -> list[Any]:
        """Calls a rule on flat operands, and returns its requested outputs, flat."""
        requested = jax.tree.unflatten(self.output_tree, [True] * self.output_tree.num_leaves)
        outputs = rule(
            jax.tree.unflatten(self.operand_tree, leaves), requested, self.implementation
        )
        return jax.tree.leaves(select_fields(requested, outputs))


def enable_x64_for(arrays: Any) -> Any:
    """Returns a context that keeps 64-bit arrays wide. The caller's own may have ended by now."""
    has_64_bits = any(array.dtype.itemsize == 8 for array in jax.tree.leaves(arrays))
    return jax.enable_x64(has_64_bits or jax.config.jax_enable_x64)


def get_varying_axes(array: Any) -> frozenset[str]:
    """Returns the `shard_map` axes along which the array may differ between devices."""
    return jax.typeof(array).mat.varying


def update_type(
    type: Any, varying: frozenset[str] | None = None, spec: Any = None, **fields: Any
) -> Any:
    """Returns a copy of an abstract value with another shape, dtype, partition spec or variance."""
    if varying is not None:
        fields["manual_axis_type"] = type.mat.update(varying=varying)
    if spec is not None:
        fields["sharding"] = type.sharding.update(spec=spec)
    return type.update(**fields)


def constrain_row_major(array: Any) -> Any:
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))


def _get_partition_count(axis_context: Any) -> int:
    """Returns over how many devices XLA may shard the program that is being lowered."""
    if isinstance(axis_context, mlir.SPMDAxisContext):
        sizes = axis_context.mesh.shape
        return math.prod(sizes[axis] for axis in sizes if axis not in axis_context.manual_axes)
    return axis_context.num_devices


def undo_transpose(matrix: Any) -> Any:
    """Returns `matrix.T` if that is how XLA stores it, or None. A wrong answer costs one copy."""
    equation = _get_equation(matrix)
    is_transpose = equation is not None and equation.primitive is jax.lax.transpose_p
    if is_transpose and equation.params["permutation"] == (1, 0):
        return equation.in_tracers[0]
    return matrix.T if _is_transpose_result(matrix) else None


def _get_equation(array: Any) -> Any:
    return array.parent if isinstance(array, DynamicJaxprTracer) else None


def _is_transpose_result(array: Any) -> bool:
    """Returns whether the array is a unary function of a transpose in the same computation."""
    if isinstance(array, JVPTracer | LinearizeTracer):
        return _is_transpose_result(array.primal)
    if isinstance(array, BatchTracer):
        return _is_transpose_result(array.val)
    equation = _get_equation(array)
    if equation is None or len(equation.in_tracers) != 1:
        return False
    if equation.primitive is not jax.lax.transpose_p:
        return _is_transpose_result(*equation.in_tracers)
    staging_traces = (trace for trace in _iterate_traces() if isinstance(trace, DynamicJaxprTrace))
    return array._trace is next(staging_traces, None)


def _iterate_traces() -> Iterator[Any]:
    """Yields the traces that enclose the caller, innermost first."""
    trace = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def saves_residuals_per_step() -> bool:
    """Returns whether the caller is in a loop, with no `grad` or `checkpoint` inside that loop."""
    for trace in _iterate_traces():
        debug_info = trace.frame.debug_info if isinstance(trace, DynamicJaxprTrace) else None
        name = debug_info and debug_info.traced_for
        if name == "checkpoint / remat" or isinstance(trace, JVPTrace | LinearizeTrace):
            return False
        if name in ("scan", "fori_loop"):
            return True
    return False


def synchronize_cluster() -> None:
    """In a kernel, waits for every thread of the cluster, with release and acquire semantics.

    Pallas's `ClusterBarrier` arrives at block scope, which in the PTX memory model does not order
    accesses to another block's shared memory.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jaxlib.mlir.dialects import nvvm

    @plgpu.inline_mgpu()
    def emit_barrier(_: Any) -> None:
        nvvm.cluster_arrive()
        nvvm.cluster_wait()

    emit_barrier()


def store_unoptimized(ref: Any, values: Any) -> None:
    """In a kernel, stores to global memory at any vector width. JAX 0.11 never checks the width."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
