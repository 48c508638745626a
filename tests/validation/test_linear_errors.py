"""Invalid calls to `linear_cross_entropy` raise errors that name the argument and the fix."""

import jax.numpy as jnp
import numpy as np
import pytest
from harness import draw_normal, evaluate_with_grads, f32
from test_cross_entropy_errors import (
    TRACE_TIME_ERRORS,
    VALID_ARGUMENTS,
    VALUE_ERRORS,
    assert_error_contains,
)

from jax_ce import linear_cross_entropy

pytestmark = pytest.mark.unoptimized

LINEAR_ARGUMENTS = dict(
    hidden=draw_normal(8, 4), kernel=draw_normal(4, 10, seed=1), label=VALID_ARGUMENTS["label"]
)

# Each entry is a change to a valid call, then the substrings expected in the message.
PROJECTION_ERRORS = {
    "kernel_transposed": (dict(kernel=draw_normal(10, 4)), "kernel", "(10, 4)", ".T"),
    "kernel_features": (dict(kernel=draw_normal(5, 10)), "kernel", "(5, 10)", "hidden"),
    "kernel_rank": (dict(kernel=draw_normal(1, 4, 10)), "kernel", "(1, 4, 10)"),
    "complex_kernel": (dict(kernel=np.ones((4, 10), np.complex64)), "kernel", "complex64"),
    "scalar_hidden": (dict(hidden=f32(1)), "hidden"),
    "bias_size": (dict(bias=draw_normal(4)), "bias", "(4,)", "10"),
    "bias_would_broadcast": (dict(bias=draw_normal(1)), "bias", "(1,)"),
    "chunk_size_zero": (dict(chunk_size=0), "chunk_size", "0"),
    "chunk_size_negative": (dict(chunk_size=-1), "chunk_size", "-1"),
    "chunk_size_fraction": (dict(chunk_size=2.5), "chunk_size", "2.5"),
    "precision": (dict(precision="best"), "precision", "best"),
    "precision_pair": (dict(precision=("high", "best")), "precision", "best"),
    "kernel_no_classes": (dict(kernel=draw_normal(4, 0)), "kernel", "no classes"),
    "float8_hidden": (dict(hidden=np.ones((8, 4), jnp.float8_e4m3fn)), "hidden.astype", "float8"),
    "float8_kernel": (dict(kernel=np.ones((4, 10), jnp.float8_e5m2)), "kernel.astype", "bfloat16"),
} | {
    name: entry
    for name, entry in TRACE_TIME_ERRORS.items()
    if not {"input", "axis", "use_softmax"} & set(entry[0])
}


@pytest.mark.parametrize("name", PROJECTION_ERRORS | VALUE_ERRORS)
def test_concrete_arguments_raise(name):
    change, *substrings = (PROJECTION_ERRORS | VALUE_ERRORS)[name]
    assert_error_contains(lambda: linear_cross_entropy(**LINEAR_ARGUMENTS | change), substrings)


@pytest.mark.parametrize("name", PROJECTION_ERRORS)
def test_traced_shapes_and_options_raise(name):
    change, *substrings = PROJECTION_ERRORS[name]
    assert_error_contains(
        lambda: evaluate_with_grads(wrt=[], **LINEAR_ARGUMENTS | change), substrings
    )


@pytest.mark.parametrize("name", VALUE_ERRORS)
def test_traced_values_give_nan(name):
    arguments = LINEAR_ARGUMENTS | VALUE_ERRORS[name][0]
    *losses, grads = evaluate_with_grads(wrt=["hidden", "kernel"], **arguments)
    assert np.isnan(losses).all()
    assert np.isnan(grads["hidden"][3]).all()
    assert np.isnan(grads["kernel"][:, : arguments.get("num_classes")]).all()
