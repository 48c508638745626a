"""Each unstable JAX interface that the package uses, in isolation from the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jax_ce import _jax_internals

pytestmark = pytest.mark.unoptimized
VALUES = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture
def lowerings():
    return []


@pytest.fixture
def compute_powers(lowerings):
    """A primitive that returns the square and the cube of an array, and records its lowerings."""

    def evaluate(array, _requested, _implementation):
        return array**2, array**3

    def lower(context, array, requested, implementation):
        lowerings.append((context, requested))
        return evaluate(array, requested, implementation)

    def batch(_axis, dimensions, array, requested, implementation):
        return bind(jnp.moveaxis(array, dimensions[0], 0), requested, implementation)

    rules = _jax_internals.PrimitiveRules(
        get_types=lambda type, *_: (type, type),
        lower=lower,
        evaluate_jvp=evaluate,
        batch=batch,
        keeps_primal=True,
    )
    bind = _jax_internals.define_primitive("powers", rules)
    return functools.partial(bind, requested=(True, True), implementation=None)


def test_primitive_evaluates_batches_and_differentiates(compute_powers):
    np.testing.assert_array_equal(jax.vmap(compute_powers, 1)(VALUES)[1], VALUES.T**3)
    gradient = jax.grad(lambda x: compute_powers(x)[1].sum())(VALUES)
    np.testing.assert_array_equal(gradient, 3 * VALUES**2)


def test_unused_outputs_leave_the_request(compute_powers, lowerings):
    np.testing.assert_array_equal(jax.jit(lambda x: compute_powers(x)[1])(VALUES), VALUES**3)
    assert [requested for *_, requested in lowerings] == [(None, True)]


@pytest.mark.parametrize("transform", [jax.checkpoint, jax.grad, jax.jacfwd, jax.vmap])
@pytest.mark.parametrize(
    "prepare, expected",
    [(jnp.sin, False), (jnp.transpose, True), (lambda x: x.T.astype(jnp.bfloat16), True)],
)
def test_transposed_operand_is_detected(prepare, expected, transform):
    results = []

    def record(array):
        results.append(_jax_internals.undo_transpose(prepare(array)) is not None)
        return array.sum()

    jax.jit(transform(record)).trace(np.ones((2, 3, 4), np.float32))
    assert results == [expected]


def scan(function):
    return lambda array: jax.lax.map(function, array).sum()


@pytest.mark.parametrize(
    "outer, inner, expected",
    [
        (scan, jax.jit, True),
        (scan, jax.checkpoint, False),
        (scan, jax.grad, False),
        (jax.grad, jax.jit, False),
    ],
)
def test_loop_is_detected_unless_it_differentiates_each_step(outer, inner, expected):
    results = []

    def record(array):
        results.append(_jax_internals.saves_residuals_per_step())
        return array.sum()

    jax.jit(outer(inner(record))).trace(VALUES)
    assert results == [expected]


def test_lowering_context_names_the_platform_and_the_export(compute_powers, lowerings):
    jax.jit(compute_powers).trace(VALUES).lower(lowering_platforms=("tpu",))
    jax.export.export(jax.jit(compute_powers), platforms=("cpu", "cuda"))(VALUES)
    contexts = [(context.platform, context.is_exported) for context, *_ in lowerings]
    assert contexts == [("tpu", False), (None, True)]


def test_lowering_context_counts_the_devices_that_are_not_manual(compute_powers, lowerings):
    mesh = jax.make_mesh((2, 4), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    varying_axes = []

    def compute_shard(array):
        varying_axes.append(_jax_internals.get_varying_axes(array))
        return compute_powers(array)

    mapped = jax.shard_map(
        compute_shard, in_specs=jax.P("a"), out_specs=jax.P("a"), axis_names={"a"}
    )
    with jax.set_mesh(mesh):
        for function in (compute_powers, mapped):
            jax.jit(function).lower(jax.device_put(VALUES, jax.P("a")))
    assert [context.partition_count for context, *_ in lowerings] == [8, 4]
    assert varying_axes == [{"a"}]


def test_lowering_keeps_float64_after_the_callers_context_has_ended(compute_powers):
    with jax.enable_x64():
        traced = jax.jit(compute_powers).trace(np.float64(VALUES))
    assert "f32" not in traced.lower().as_text()


def test_layout_constraint_lowers_for_a_gpu():
    traced = jax.jit(_jax_internals.constrain_row_major).trace(VALUES)
    assert "LayoutConstraint" in traced.lower(lowering_platforms=("cuda",)).as_text()
