"""Faster forms of XLA's transcendental functions on a CPU.

`CPU_MATH` has exponentials that take half the time, but have no subnormal results.

`FLAT_MATH` gives a logarithm a loop of its own, over a flat array. XLA computes it one element at a
time in a fused loop that has a short last axis, or a bounds check because two threads share an odd
count of rows.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

from jax_ce import _formulas
from jax_ce._formulas import XLA_MATH
from jax_ce._types import OptionalArray

_FIT_DEGREES = {"float32": 5, "float64": 10}  # The lowest that err by less than rounding.


def _compute_exp(value: Array, scale: OptionalArray) -> Array:
    power, excess = _split_exp(value, scale)
    return power * (excess + 1)


def _compute_expm1(value: Array) -> Array:
    power, excess = _split_exp(value, None)
    return power * excess + (power - 1)


@jax.jit  # Traced once for all passes.
def _split_exp(value: Array, scale: OptionalArray) -> tuple[Array, Array]:
    """Returns a power of two and an excess, with `exp(value * scale) = power * (1 + excess)`."""
    info = jnp.finfo(value.dtype)
    bias = float(info.maxexp - 1)
    exponent = value * _formulas.multiply_optional(math.log2(math.e), scale)
    # Unlike `jnp.clip`, each of these is one instruction.
    exponent = jnp.where(exponent < -bias, -bias, exponent)
    exponent = jnp.where(exponent > bias + 1, bias + 1, exponent)
    # This rounds `exponent` into the lowest bits. With an even offset, ties go as in `lax.round`.
    bits = (exponent + (2.0**info.nmant + bias + 1)).view(f"int{info.bits}")
    power = ((bits - 1) << info.nmant).view(value.dtype)
    fraction = exponent - lax.round(exponent, lax.RoundingMethod.TO_NEAREST_EVEN)
    return power, fraction * _formulas.evaluate_polynomial(_fit_excess(value.dtype), fraction)


@functools.cache
def _fit_excess(dtype: jnp.dtype) -> tuple[float, ...]:
    """Returns a Chebyshev fit of `(2**x - 1) / x` on [-0.5, 0.5], highest power first."""
    series = Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, 20)])
    fit = series.convert(domain=[-0.5, 0.5], kind=Chebyshev).cutdeg(_FIT_DEGREES[dtype.name])
    return tuple(fit.convert(kind=Polynomial).coef[::-1].tolist())


def _compute_flat_log(values: Array) -> Array:
    flat = lax.optimization_barrier(values.ravel())
    return lax.optimization_barrier(jnp.log(flat)).reshape(values.shape)


CPU_MATH = XLA_MATH._replace(exp=_compute_exp, expm1=_compute_expm1)
FLAT_MATH = XLA_MATH._replace(log=_compute_flat_log)
