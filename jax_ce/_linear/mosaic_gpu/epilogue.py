"""What the matmul kernel computes from each tile of logits: sums, and values to store."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ce import _formulas
from jax_ce._formulas import ClassValues, GradientCoefficients
from jax_ce._linear.mosaic_gpu.matmul import Slice, broadcast_rows
from jax_ce._mosaic_math import MOSAIC_MATH
from jax_ce._types import OptionalArray, Rows, RowSums


class RowValues(NamedTuple):
    """The epilogue's per-row inputs. Which are present determines what it does."""

    rows: Rows  # Only its transform, `class_limit` and `rank_logit`.
    excluded_index: OptionalArray = None  # The class that the sums leave out.
    shift: OptionalArray = None  # By default, that of the tile's own maximum.
    store_limit: OptionalArray = None  # From this class on, the output is 0. None stores nothing.
    coefficients: GradientCoefficients | None = None  # The output is the gradient, or else `exps`.


def compute_tile(
    required: RowSums,
    row_values: RowValues,
    slices: Sequence[Slice],
    store: Callable[[int, Array], None],
) -> RowSums:
    """Returns the required sums over one tile's classes."""
    rows, excluded_index, shift, store_limit, coefficients = jax.tree.map(
        broadcast_rows, row_values
    )

    def mask(part: Slice, values: Array, fill_value: float) -> Array:
        """Replaces the excluded class and the padding. Two selects are cheaper than an `and`."""
        values = jnp.where(part.lane_index == excluded_index - part.start, fill_value, values)
        if rows.class_limit is None:
            return values
        return jnp.where(part.lane_index < rows.class_limit - part.start, values, fill_value)

    results, row_max = RowSums(), None
    if required.row_max:
        # A logit of -inf adds nothing to any sum but the uniform ones, so no mask stays live.
        slices = [part._replace(logits=mask(part, part.logits, -jnp.inf)) for part in slices]
        results = RowSums(
            row_max=functools.reduce(jnp.maximum, (part.logits for part in slices)).max(1)
        )
        row_max = broadcast_rows(results.row_max)
    if shift is None:
        shift = broadcast_rows(
            _formulas.compute_shift(results.row_max, row_values.rows.transform, MOSAIC_MATH)
        )

    parts = []
    for index, part in enumerate(slices):
        squashed, derivative = _formulas.apply_tanh(part.logits, rows.transform, MOSAIC_MATH)
        shifted = squashed - shift
        exps = MOSAIC_MATH.exp(shifted, rows.transform.scale)
        values = ClassValues(part.logits, shifted, exps, class_index=part.lane_index + part.start)
        if required.row_max:
            addends = _formulas.compute_addends(rows, values, row_max, required)
            if required.uniform_sum:
                uniform_sum, uniform_mass = (
                    mask(part, x, 0.0) for x in (addends.uniform_sum, addends.uniform_mass)
                )
                addends = addends._replace(uniform_sum=uniform_sum, uniform_mass=uniform_mass)
            parts.append(
                _formulas.combine_sums([addends], lambda x: x.sum(1, x.dtype), lambda x: x.min(1))
            )
        if coefficients is not None:
            gradient = _formulas.multiply_optional(
                _formulas.compute_gradient(coefficients, values), derivative
            )
            store(index, jnp.where(part.lane_index < store_limit - part.start, gradient, 0.0))
        elif store_limit is not None:
            store(
                index,
                jnp.where(store_limit > 0, _formulas.multiply_optional(exps, derivative), 0.0),
            )
    return _formulas.combine_sums(parts)._replace(row_max=results.row_max) if parts else results
