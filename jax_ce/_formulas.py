"""The terms and the gradient in closed form. XLA code calls these on arrays, kernels on registers.

`RowSums` defines `shifted` and `exps`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce._types import (
    Gradients,
    Job,
    LogitTransform,
    OptionalArray,
    Projection,
    Rows,
    RowSums,
    RowTerms,
    get_differentiable_arrays,
    merge_flags,
    select_fields,
)

_INT32 = jnp.dtype("int32")
NO_CLASS = 2**31 - 1  # The identity of the minimum that finds `prediction`.


class MathFunctions(NamedTuple):
    """The transcendental functions, which a kernel or a CPU replaces with faster ones."""

    exp: Callable[[Array, OptionalArray], Array]  # Of a value times an optional scale.
    log: Callable[[Array], Array]
    tanh: Callable[[Array], tuple[Array, Array]]  # With its derivative.
    expm1: Callable[[Array], Array] = jnp.expm1


def multiply_optional(value: OptionalArray, factor: OptionalArray) -> OptionalArray:
    """Returns `value * factor`, where a `factor` of None is 1 and a `value` of None stays None."""
    return value if value is None or factor is None else value * factor


def add_optional(*values: OptionalArray) -> OptionalArray:
    """Returns the sum of the values that are not None, or None if all are."""
    present = [value for value in values if value is not None]
    return functools.reduce(operator.add, present) if present else None


def mask_nonfinite(values: Array, is_kept: Array) -> Array:
    """Replaces NaN and inf by 0, except where `is_kept`."""
    return jnp.where(is_kept | jnp.isfinite(values), values, 0)


def multiply_no_nan(weight: Array, term: Array) -> Array:
    """Returns `weight * term`, where 0 times NaN or inf is 0. A finite term keeps its gradient."""
    return weight * mask_nonfinite(term, weight != 0)


def evaluate_polynomial(coefficients: tuple[float, ...], value: Array) -> Array:
    result = value * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * value + coefficient
    return result


def differentiate_tanh(tanh: Array) -> Array:
    return (1 + tanh) * (1 - tanh)


def _compute_tanh(value: Array) -> tuple[Array, Array]:
    tanh = jnp.tanh(value)
    return tanh, differentiate_tanh(tanh)


XLA_MATH = MathFunctions(
    lambda x, scale: jnp.exp(multiply_optional(x, scale)), jnp.log, _compute_tanh
)


def apply_tanh(
    logits: Array, transform: LogitTransform, math: MathFunctions = XLA_MATH
) -> tuple[Array, OptionalArray]:
    """Returns `tanh(tanh_scale * logits)` and tanh's derivative. A logit of -inf stays -inf."""
    if transform.tanh_scale is None:
        return logits, None
    tanh, derivative = math.tanh(logits * transform.tanh_scale)
    return jnp.where(logits == -jnp.inf, logits, tanh), derivative


def compute_shift(
    row_max: Array, transform: LogitTransform, math: MathFunctions = XLA_MATH
) -> Array:
    """The shift is finite, so that classes whose logits are all -inf sum to 0 instead of NaN."""
    return clip_to_finite(apply_tanh(row_max, transform, math)[0])


def clip_to_finite(value: Array) -> Array:
    """Raises -inf to the lowest finite number, so that its product with 0 is 0."""
    return jnp.maximum(value, float(jnp.finfo(value.dtype).min))


def multiply_by_target(target: Array, values: Array, one: Array | float = 1.0) -> Array:
    """Returns `target * values`, where 0 * -inf is 0. Unlike a select, this streams on a CPU."""
    largest = one * float(jnp.finfo(values.dtype).max)
    # The bound overflows to -inf unless the target is 0.
    return target * jnp.maximum(values, -largest * (one + largest * jnp.abs(target)))


def subtract_shift(values: Array, shift: Array) -> Array:
    """Returns `values - shift`: exactly 0 at the maximum, and also at a NaN.

    The select stops XLA from contracting logits `a * b` and this subtraction into one FMA, which
    would skip the rounding that `shift` went through.
    """
    return jnp.where(values < shift, values, shift) - shift


def get_required_sums(job: Job) -> RowSums:
    """Returns True for each sum that the job's requested outputs depend on."""
    terms, sums = job.requested.terms, job.requested.sums
    gradient_sums = get_residual_fields(job.cotangents) if job.needs_gradients else RowSums()
    required = RowSums(
        row_max=True,
        shift=True,
        exp_sum=True,
        entropy_sum=terms.entropy,
        target_sum=terms.target_log_prob,
        target_mass=terms.target_log_prob,
        uniform_sum=terms.mean_log_prob,
        uniform_mass=terms.mean_log_prob,
        label_logits=terms.log_probs,
        prediction=terms.prediction,
        label_rank=terms.label_rank,
    )
    return merge_flags(required, sums, gradient_sums)


def get_residual_fields(cotangents: RowTerms) -> RowSums:
    """Returns True for each sum that the gradient needs, given which terms have a cotangent."""
    return RowSums(
        row_max=True,
        exp_sum=True,
        entropy_sum=cotangents.entropy is not None or None,
        target_mass=cotangents.target_log_prob is not None or None,
    )


class ClassValues(NamedTuple):
    """Elementwise values of some classes."""

    logits: OptionalArray = None  # Untransformed.
    shifted: OptionalArray = None
    exps: OptionalArray = None
    target: OptionalArray = None
    class_index: OptionalArray = None
    is_label: OptionalArray = None
    is_valid: OptionalArray = None  # False in padding. None if there is none.


def compute_addends(
    rows: Rows, values: ClassValues, row_max: OptionalArray, required: RowSums
) -> RowSums:
    """Returns the operand of each required reduction, other than the two maxima."""
    logits, shifted, exps, target, class_index, is_label, is_valid = values

    def define(is_required: Any, compute: Callable[[], Any], identity: int = 0) -> OptionalArray:
        if not is_required:
            return None
        return compute() if is_valid is None else jnp.where(is_valid, compute(), identity)

    def get_fraction() -> Array:
        return 1 / jnp.asarray(rows.class_count, shifted.dtype)

    def select_maxima() -> Array:
        return jnp.where(logits < row_max, NO_CLASS, class_index)

    return RowSums(
        exp_sum=define(required.exp_sum, lambda: exps),
        entropy_sum=define(required.entropy_sum, lambda: exps * clip_to_finite(shifted)),
        target_sum=define(required.target_sum, lambda: multiply_by_target(target, shifted)),
        target_mass=define(required.target_mass, lambda: target),
        uniform_sum=define(required.uniform_sum, lambda: shifted * get_fraction()),
        uniform_mass=define(required.uniform_mass, lambda: jnp.full_like(shifted, get_fraction())),
        label_logits=define(required.label_logits, lambda: jnp.where(is_label, logits, 0.0)),
        prediction=define(required.prediction, select_maxima, NO_CLASS),
        label_rank=define(required.label_rank, lambda: (logits > rows.rank_logit).astype("int32")),
    )


def rebase_sums(
    sums: RowSums,
    row_max: Array,
    shift: Array,
    scale: OptionalArray,
    math: MathFunctions = XLA_MATH,
) -> RowSums:
    """Restates the sums over some of a row's classes relative to a larger maximum.

    Parts with the same maximum combine by addition, and by a minimum for `prediction`.
    """
    offset = clip_to_finite(sums.shift - shift)
    factor = math.exp(offset, scale)
    rebased = sums._replace(row_max=row_max, shift=shift, exp_sum=sums.exp_sum * factor)
    if sums.entropy_sum is not None:
        entropy_sum = factor * sums.entropy_sum + (factor * offset) * sums.exp_sum
        rebased = rebased._replace(entropy_sum=entropy_sum)
    if sums.target_sum is not None:
        rebased = rebased._replace(target_sum=sums.target_sum + offset * sums.target_mass)
    if sums.uniform_sum is not None:
        rebased = rebased._replace(uniform_sum=sums.uniform_sum + offset * sums.uniform_mass)
    if sums.prediction is not None:
        # With a constant as the true branch, Mosaic would type the result as unsigned.
        prediction = jnp.where(~(sums.row_max < row_max), sums.prediction, NO_CLASS)
        rebased = rebased._replace(prediction=prediction)
    return rebased


def combine_sums(
    parts: Sequence[RowSums],
    add: Callable[[Array], Array] = lambda value: value,
    minimize: Callable[[Array], Array] = lambda value: value,
) -> RowSums:
    """Combines parts that have the same maximum, after applying `add` or `minimize` to each."""

    def combine(name: str, values: Sequence[OptionalArray]) -> OptionalArray:
        if name in ("row_max", "shift") or values[0] is None:
            return values[0]
        if name == "prediction":
            return functools.reduce(jnp.minimum, map(minimize, values))
        return functools.reduce(operator.add, map(add, values))

    return RowSums(*map(combine, RowSums._fields, zip(*parts, strict=True)))


def compute_terms(
    sums: RowSums, transform: LogitTransform, math: MathFunctions = XLA_MATH
) -> RowTerms:
    """Returns every term that follows from the sums that are present."""
    log_sum = math.log(sums.exp_sum)
    shift, _ = apply_tanh(sums.row_max, transform, math)

    def rescale(value: Array) -> Array:
        return multiply_optional(value, transform.scale)

    logsumexp = rescale(shift) + log_sum
    terms = RowTerms(
        logsumexp=logsumexp,
        squared_logsumexp=logsumexp * logsumexp,
        prediction=sums.prediction,
        label_rank=sums.label_rank,
    )
    if sums.label_logits is not None:
        label_values, _ = apply_tanh(sums.label_logits, transform, math)
        terms = terms._replace(log_probs=rescale(subtract_shift(label_values, shift)) - log_sum)
    if sums.target_sum is not None:
        terms = terms._replace(
            target_log_prob=rescale(sums.target_sum) - sums.target_mass * log_sum
        )
    if sums.uniform_sum is not None:
        terms = terms._replace(mean_log_prob=rescale(sums.uniform_sum) - log_sum)
    if sums.entropy_sum is not None:
        terms = terms._replace(entropy=log_sum - rescale(sums.entropy_sum) / sums.exp_sum)
    return terms


def has_several_indices(rows: Rows) -> bool:
    return rows.indices is not None and rows.indices.shape[rows.axis] != 1


def has_nonzero_cotangent(cotangents: RowTerms, axis: int | None = None) -> Array:
    """Returns a per-row mask. In the other rows every gradient is exactly 0.

    `axis` is the class axis, or None for a kernel's per-row values, which have none.
    """
    masks = (value != 0 for value in jax.tree.leaves(cotangents))
    return functools.reduce(
        operator.or_, (mask if axis is None else mask.any(axis, keepdims=True) for mask in masks)
    )


def get_logsumexp_cotangent(cotangents: RowTerms, logsumexp: Array) -> OptionalArray:
    return add_optional(
        cotangents.logsumexp, multiply_optional(cotangents.squared_logsumexp, 2 * logsumexp)
    )


class GradientCoefficients(NamedTuple):
    """The per-row factors of each part of the logits' gradient, before tanh's derivative."""

    exps: Array
    exps_times_shifted: OptionalArray
    constant: OptionalArray
    label: OptionalArray
    target: OptionalArray


def compute_coefficients(
    rows: Rows,
    cotangents: RowTerms,
    sums: RowSums,
    axis: int | None,
    math: MathFunctions = XLA_MATH,
) -> GradientCoefficients:
    """Returns the coefficients of the gradient of `sum(cotangents * terms)`."""
    scale, tanh_scale = rows.transform
    logsumexp = compute_terms(
        RowSums(sums.row_max, exp_sum=sums.exp_sum), rows.transform, math
    ).logsumexp
    of_labels = cotangents.log_probs
    log_prob_cotangent = add_optional(
        of_labels if of_labels is None or axis is None else of_labels.sum(axis, keepdims=True),
        cotangents.mean_log_prob,
        multiply_optional(cotangents.target_log_prob, sums.target_mass),
    )
    of_probabilities = add_optional(
        get_logsumexp_cotangent(cotangents, logsumexp), multiply_optional(log_prob_cotangent, -1.0)
    )
    of_shifted = None
    if cotangents.entropy is not None:
        of_shifted = -multiply_optional(cotangents.entropy, scale) / sums.exp_sum
        of_probabilities = add_optional(of_probabilities, -of_shifted * sums.entropy_sum)
    coefficients = GradientCoefficients(
        exps=of_probabilities / sums.exp_sum,
        exps_times_shifted=of_shifted,
        constant=multiply_optional(
            cotangents.mean_log_prob, 1 / jnp.asarray(rows.class_count, logsumexp.dtype)
        ),
        label=cotangents.log_probs,
        target=cotangents.target_log_prob,
    )
    chain_factor = multiply_optional(scale, tanh_scale)
    return jax.tree.map(lambda value: multiply_optional(value, chain_factor), coefficients)


def compute_gradient(coefficients: GradientCoefficients, values: ClassValues) -> Array:
    """Returns the gradient of the logits, before tanh's derivative and the padding mask."""
    gradient = add_optional(coefficients.exps * values.exps, coefficients.constant)
    if coefficients.exps_times_shifted is not None:
        gradient += coefficients.exps_times_shifted * (values.exps * clip_to_finite(values.shifted))
    if coefficients.target is not None:
        gradient += coefficients.target * values.target
    if coefficients.label is not None:
        gradient = jnp.where(values.is_label, gradient + coefficients.label, gradient)
    return gradient


def get_field_dtypes[Fields: (RowTerms, RowSums)](requested: Fields, dtype: jnp.dtype) -> Fields:
    """Returns the dtype of each requested field, given the accumulation dtype."""
    dtypes = type(requested)._make([dtype] * len(requested))
    return select_fields(requested, dtypes._replace(prediction=_INT32, label_rank=_INT32))


def get_operand_dtype(hidden: Array, projection: Projection) -> jnp.dtype:
    """Returns the matmuls' operand dtype by standard promotion, even under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(hidden.dtype, projection.weight_matrix.dtype)


def get_matrix_subscripts(projection: Projection) -> str:
    """Returns the `einsum` subscripts of the weight matrix's last two axes."""
    return "".join(projection.order_axes("h", "c"))


def compute_logits(hidden: Array, projection: Projection, dtype: jnp.dtype) -> Array:
    """Returns the logits from the matmul's accumulator, in `dtype`."""
    operand_dtype = get_operand_dtype(hidden, projection)
    subscripts = get_matrix_subscripts(projection)
    examples = "g" * projection.example_rank  # At most one axis by now.
    logits = jnp.einsum(
        f"{examples}...h,{examples}{subscripts}->{examples}...c",
        hidden.astype(operand_dtype),
        projection.weight_matrix.astype(operand_dtype),
        precision=projection.precision,
        preferred_element_type=dtype,
    )
    if projection.bias is None:
        return logits
    row_axes = range(projection.example_rank, logits.ndim - 1)
    return logits + lax.expand_dims(projection.bias.astype(dtype), row_axes)


def compute_weighted_sum(weights: RowTerms, terms: RowTerms, row_mask: Array, axis: int) -> Array:
    """Returns each row's loss."""
    losses = add_optional(
        *(
            multiply_no_nan(weight, term).sum(axis, keepdims=True)
            for weight, term in zip(weights, terms, strict=True)
            if weight is not None
        )
    )
    return jnp.where(row_mask, losses, 0)  # They are 0 already, but their cotangent may be inf.


def get_gradient_dtypes(rows: Rows) -> Gradients:
    """Returns the dtypes in which the primitive returns gradients."""
    dtypes = jax.tree.map(lambda array: array.dtype, get_differentiable_arrays(rows))
    if rows.projection is None:
        return dtypes
    # These may await their cotangent, and float16 would underflow before a loss scale arrives.
    return jax.tree.map(lambda dtype: rows.dtype if dtype == jnp.float16 else dtype, dtypes)
