"""Transcendental functions for Mosaic GPU kernels that are compiled with `approx_math=True`.

The hardware's exp2 and rsqrt are accurate to 2 ulp. Its tanh has a relative error of 2**-11 and its
logarithm an absolute error of 2**-22, so both are rebuilt here.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_ce._formulas import MathFunctions, evaluate_polynomial, multiply_optional
from jax_ce._types import OptionalArray

# sinh(u) / u as a polynomial in u**2, highest power first. A minimax fit of the relative error of
# the tanh below, which is 6e-8.
_SINH_COEFFICIENTS = (3.3871917e-08, 2.6240175e-06, 1.9911512e-04, 8.332053e-03, 1.6666725e-01, 1.0)
# From here on sinh**2 + 1 rounds to a power of 4, so tanh is exactly 1 and its derivative 0.
_MAX_SINH = 2.0**13


def _compute_exp(value: Array, scale: OptionalArray) -> Array:
    return jnp.exp2(value * multiply_optional(math.log2(math.e), scale))


def _compute_log(value: Array) -> Array:
    """Near 1, where a confident row's loss lies, sums the series of 2 * atanh."""
    ratio = (value - 1) / (value + 1)
    series = ratio * evaluate_polynomial((2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0), ratio * ratio)
    return jnp.where(jnp.abs(ratio) < 0.2, series, jnp.log(value))


def _compute_tanh(value: Array) -> tuple[Array, Array]:
    """Returns sinh / cosh and 1 / cosh**2, with one special-function instruction and no branch."""
    sinh = value * evaluate_polynomial(_SINH_COEFFICIENTS, value * value)
    sinh = jnp.minimum(jnp.maximum(sinh, -_MAX_SINH), _MAX_SINH)
    sech = lax.rsqrt(sinh * sinh + 1)
    return sinh * sech, sech * sech - _MAX_SINH**-2


MOSAIC_MATH = MathFunctions(_compute_exp, _compute_log, _compute_tanh)
