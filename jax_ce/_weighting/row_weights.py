"""Which rows are ignored, and the weight of the others.

A traced value that is out of range makes a row's weight NaN, and with it the loss and the gradient.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ce import _formulas
from jax_ce._types import (
    LogitTransform,
    OptionalArray,
    Rows,
    ValidatedArguments,
    get_accumulation_dtype,
)
from jax_ce._weighting.labels import Labels, compute_class_weights, has_target_outside_unit_interval

_MAX_SOFTCAP = 2.0**100  # Equivalent to no cap, where an infinite one would give inf * 0.


class RowWeights(NamedTuple):
    scale: Array  # Each row's weight, over the mean's denominator.
    total: Array  # The sum of the weights, before that division.
    is_reported: Array  # False in the rows that leave the statistics.
    has_invalid_label: Array


def weigh_rows(arguments: ValidatedArguments, labels: Labels) -> tuple[Rows, RowWeights]:
    sample_weight = arguments.sample_weight
    dtype = get_accumulation_dtype((arguments.input, arguments.projection))
    row_mask = is_reported = labels.is_labelled
    weight = row_mask.astype(dtype)
    if sample_weight is not None:
        weight = jnp.where(row_mask, sample_weight.astype(dtype), 0)
        row_mask &= _get_weight_mask(sample_weight)
        is_reported &= sample_weight.astype(bool)
    rows = Rows(
        input=arguments.input,
        projection=arguments.projection,
        transform=create_transform(
            arguments.logit_scale, arguments.softcap, arguments.temperature, weight
        ),
        indices=labels.indices,
        target=labels.target,
        rank_index=None,
        row_mask=row_mask,
        has_nonzero_weight=is_reported,
        axis=arguments.axis,
        class_count=arguments.class_count,
        class_axis_name=arguments.class_axis_name,
        use_softmax=arguments.use_softmax,
    )
    is_invalid = jnp.zeros_like(row_mask)
    if labels.indices is not None:
        is_invalid = labels.is_invalid.any(rows.axis, keepdims=True)
        weight = jnp.where(is_invalid, 0, weight)
        row_mask &= ~is_invalid | is_reported
    elif arguments.is_soft_label_inferred:
        is_invalid = has_target_outside_unit_interval(rows)
    has_invalid_label = is_invalid & is_reported

    has_invalid_option = _has_invalid_option(arguments)
    if arguments.reduction == "mean" and arguments.normalizer is None and sample_weight is not None:
        has_invalid_option |= (weight < 0).any()
    if arguments.weight is not None:
        class_weights = compute_class_weights(
            rows, labels, arguments.weight, arguments.label_smoothing
        )
        # `weight` may be inf for a class absent from `label`; avoid 0 * inf.
        weight = _formulas.multiply_no_nan(weight, class_weights)
    scale, total = weight, weight.sum()
    if arguments.reduction == "mean":
        denominator = total if arguments.normalizer is None else arguments.normalizer
        is_empty = denominator == 0
        scale *= jnp.where(is_empty, 0, 1 / jnp.where(is_empty, 1, denominator))
    scale *= get_nan_factor(has_invalid_label | (has_invalid_option & is_reported), dtype)
    rows = rows.replace(row_mask=row_mask, has_nonzero_weight=(weight != 0) | has_invalid_label)
    return rows, RowWeights(scale, total, is_reported, has_invalid_label)


def broadcast_scalars[Tree](scalars: Tree, row_array: Array) -> Tree:
    """As per-row arrays, batched scalars are just more rows, and their gradients per-row sums."""
    return jax.tree.map(lambda scalar: scalar * jnp.ones_like(row_array, scalar.dtype), scalars)


def create_transform(
    logit_scale: OptionalArray, softcap: OptionalArray, temperature: OptionalArray, row_array: Array
) -> LogitTransform:
    """Reduces the three options to two factors, shaped like `row_array`."""
    scale, tanh_scale = logit_scale, None
    if softcap is not None:
        scale = jnp.minimum(softcap, _MAX_SOFTCAP)
        tanh_scale = _formulas.multiply_optional(1 / scale, logit_scale)
    if temperature is not None:
        scale = _formulas.multiply_optional(1 / temperature, scale)
    return broadcast_scalars(LogitTransform(scale, tanh_scale), row_array)


def _has_invalid_option(arguments: ValidatedArguments) -> Array:
    fractions = [arguments.label_smoothing]
    positives = [arguments.logit_scale, arguments.softcap, arguments.temperature]
    if (distillation := arguments.distillation) is not None:
        beta = distillation.beta
        fractions.append(distillation.label_weight)
        positives += [distillation.teacher_logit_scale, distillation.teacher_softcap]
        positives += [] if beta is None else [beta, 1 - beta]
    is_valid = jnp.ones((), bool)
    for value in jax.tree.leaves(fractions):
        is_valid &= (value >= 0) & (value <= 1)
    for value in jax.tree.leaves(positives):
        is_valid &= value > 0
    return ~is_valid


def get_nan_factor(is_invalid: Array, dtype: jnp.dtype) -> Array:
    """A factor, so that the NaN reaches gradients too. Valid input makes no NaN, even unused."""
    return jnp.where(is_invalid, jnp.inf, jnp.zeros((), dtype)) * 0 + 1


@jax.custom_jvp
def _get_weight_mask(sample_weight: Array) -> Array:
    """Returns which rows to compute: a weight of 0 ignores its row, unless it has a derivative."""
    return sample_weight.astype(bool)


@functools.partial(_get_weight_mask.defjvp, symbolic_zeros=True)
def _get_weight_mask_jvp(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    is_constant = isinstance(tangents[0], SymbolicZero) or tangents[0].dtype == jax.dtypes.float0
    mask = _get_weight_mask(*primals) | (not is_constant)
    return mask, jax.custom_derivatives.zero_from_primal(mask, symbolic_zeros=True)
