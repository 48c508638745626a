"""Compares a call under one of JAX's transformations with the oracle. See `harness`."""

import jax
import numpy as np
from harness import (
    assert_grads_match,
    assert_output_matches,
    assert_second_order_matches,
    call_function,
    compute_grads,
    compute_reference,
    get_float_names,
    split_arrays,
)

TRANSFORMATIONS = ["grad_of_vmap", "vmap_of_grad", "checkpoint", "jvp_of_grad", "grad_of_grad"]
_ROW_ARRAYS = {
    *("input", "hidden", "teacher_hidden"),
    *("label", "label_probabilities", "sample_weight", "mask"),
}


def assert_transformed_matches(transformation, *, cotangent, stats_cotangents=None, **arguments):
    """Applies one of `TRANSFORMATIONS`; `vmap` maps the first row axis of per-row outputs."""
    cotangents = dict(cotangent=cotangent, stats_cotangents=stats_cotangents)
    if transformation in ("jvp_of_grad", "grad_of_grad"):
        mode = "forward" if transformation == "jvp_of_grad" else "reverse"
        assert_second_order_matches(mode=mode, **cotangents, **arguments)
        return

    expected = compute_reference(**cotangents, **arguments)
    arrays, static = split_arrays(arguments)
    wrt = get_float_names(arguments, expected)
    in_axes = {name: 0 if name in _ROW_ARRAYS else None for name in arrays}

    def call(arrays):
        return call_function(**arrays, **static)

    def step(arrays, cotangents):
        if transformation == "vmap_of_grad":
            per_example = jax.vmap(lambda a, c: compute_grads(call, a, wrt, **c), (in_axes, 0))
            return per_example(arrays, cotangents)
        wrappers = {"checkpoint": jax.checkpoint(call), "grad_of_vmap": jax.vmap(call, (in_axes,))}
        return compute_grads(wrappers[transformation], arrays, wrt, **cotangents)

    output, grads = jax.device_get(jax.jit(step)(arrays, cotangents))
    if transformation == "vmap_of_grad":
        grads |= {name: np.sum(grads[name], 0) for name in wrt if name not in _ROW_ARRAYS}
    assert_output_matches(output, expected)
    assert_grads_match(grads, expected)
