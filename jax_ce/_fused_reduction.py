"""A reduction that a CPU fuses with whatever computes its operand.

There, XLA stores the operand of an ordinary reduction unless it is plain arithmetic over a short
axis. A reduction with two operands compiles to one fused loop instead, which LLVM vectorizes as
long as at most one of them is a float. So this one has a second, unused operand.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ce._formulas import NO_CLASS


class Reducer(NamedTuple):
    combine: Callable[[Array, Array], Array]
    identity: float


SUM = Reducer(lax.add, 0)
MAXIMUM = Reducer(lax.max, -np.inf)
MINIMUM_INDEX = Reducer(lax.min, NO_CLASS)


def reduce_axis(values: Array, axis: int, reducer: Reducer = SUM) -> Array:
    """Reduces `axis` to size 1. It has no derivative, and a CPU adds floats in sequence."""
    results = lax.reduce(
        (values, jnp.zeros_like(values, bool)),
        (np.array(reducer.identity, values.dtype), np.False_),
        lambda left, right: (reducer.combine(left[0], right[0]), left[1] | right[1]),
        [axis % values.ndim],
    )
    # The barrier keeps XLA from removing the unused operand.
    return jnp.expand_dims(lax.optimization_barrier(results)[0], axis)
