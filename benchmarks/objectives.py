"""The parts of an objective that jax_ce's recipes and the peers' recipes share."""

import jax
import jax.numpy as jnp

from benchmarks.case import Case
from benchmarks.inputs import Arrays, get_weight_matrix

Loss = tuple[jax.Array, tuple[jax.Array, ...]]  # The loss, and the auxiliary outputs.
AUXILIARY_COEFFICIENT = 0.01


def compute_logits(case: Case, arrays: Arrays) -> jax.Array:
    """Returns the input of an unfused loss: the given logits, or those of a training step."""
    if not case.hidden:
        return arrays["logits"]
    return jnp.moveaxis(arrays["hidden"] @ get_weight_matrix(case, arrays), -1, case.class_axis)


def combine_log_probs(case: Case, log_probs: jax.Array, fields: Arrays) -> Loss:
    """Returns the `fields` in `case.options`, or for a gradient a per-row sum that reads them."""
    auxiliary = tuple(value for name, value in fields.items() if name in case.options)
    if not case.has_gradient:
        return log_probs, auxiliary
    objective = log_probs.sum(-1) if case.k else log_probs
    for value in auxiliary:
        objective += AUXILIARY_COEFFICIENT * value
    return objective, ()
