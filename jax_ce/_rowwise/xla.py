"""The portable backend: reductions for the sums, and one elementwise pass for the gradient.

XLA may recompute logits `a * b` in each pass, and contract `a * b - shift` into an FMA that skips
the rounding which `shift` went through. For large logits the difference is then far from 0 at the
maximum itself, so only stored logits get a bare subtraction.

A maximum may drop NaN, as on a CPU with JAX 0.11. So a NaN logit shows through `exp_sum`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _class_axis, _formulas
from jax_ce._formulas import XLA_MATH, ClassValues, GradientCoefficients, MathFunctions
from jax_ce._fused_reduction import MINIMUM_INDEX, SUM
from jax_ce._rowwise import reductions, xla_cpu
from jax_ce._types import (
    Gradients,
    Job,
    LogitTransform,
    LoweringContext,
    OptionalArray,
    Outputs,
    Rows,
    RowSums,
    select_fields,
)

# Beyond this, the rounding of large exponents would show in a term that is smaller than they are.
_MAX_EXP_SUM = 1e9
_SUM_FIELDS = ("exp_sum", "entropy_sum", "target_sum", "target_mass", "uniform_sum")


def compute(job: Job, context: LoweringContext) -> Outputs:
    required, rows = _formulas.get_required_sums(job), job.rows
    label_logits = None
    if required.label_logits:
        label_logits = _class_axis.gather_classes(rows, rows.input, rows.indices, context).astype(
            rows.dtype
        )

    sums_target_directly = xla_cpu.prefers_direct_target_sum(job, context)
    if sums_target_directly:
        required = required._replace(target_sum=None, target_mass=None)
    reduce = functools.partial(_compute_sums, rows, required, context)
    if xla_cpu.prefers_label_shift(job, context):
        # Any shift gives the same terms unless a sum overflows, and this one saves a pass.
        sums = reduce(label_logits)
        has_other_terms = any(job.requested.terms._replace(log_probs=None))
        limit = _MAX_EXP_SUM if has_other_terms else jnp.inf
        is_accurate = (sums.exp_sum < limit) | ~rows.row_mask
        sums = lax.cond(is_accurate.all(), lambda: sums, reduce)
    else:
        sums = reduce()
    sums = sums._replace(label_logits=label_logits)
    if required.uniform_mass:
        valid_count = rows.column_count if rows.class_limit is None else rows.class_limit
        mass = jnp.asarray(valid_count, rows.dtype) / jnp.asarray(rows.class_count, rows.dtype)
        sums = sums._replace(uniform_mass=jnp.broadcast_to(mass, sums.exp_sum.shape))
    sums = sums._replace(shift=_formulas.compute_shift(sums.row_max, rows.transform))
    gradients = (
        compute_gradients(job.replace(residuals=sums), context)
        if job.needs_gradients
        else Gradients()
    )
    terms = _formulas.compute_terms(sums, rows.transform, xla_cpu.get_row_math(rows, context))
    if sums_target_directly:
        terms = terms._replace(target_log_prob=_sum_target_log_probs(rows, sums, context))
    return Outputs(terms, sums, gradients)


def _sum_target_log_probs(rows: Rows, sums: RowSums, context: LoweringContext) -> Array:
    log_sum = xla_cpu.get_row_math(rows, context).log(sums.exp_sum)
    shift, log_sum = xla_cpu.materialize((sums.shift, log_sum), context)

    def compute_addend(rows: Rows) -> Array:
        values, _ = _compute_values(rows, rows.input, shift)
        return _formulas.multiply_by_target(values.target, values.shifted - log_sum)

    stored = xla_cpu.materialize_logits(rows, context)
    return reductions.sum_valid_classes(compute_addend, stored, context) + 0 * log_sum  # For NaN.


def _compute_sums(
    rows: Rows, required: RowSums, context: LoweringContext, row_max: OptionalArray = None
) -> RowSums:
    dtype, math = rows.dtype, xla_cpu.get_math(rows, context)
    stored = xla_cpu.materialize_logits(rows, context)
    if row_max is None:
        row_max = reductions.find_maximum(stored, context)
    shift, _ = _formulas.apply_tanh(row_max, rows.transform)
    if rows.class_axis_name is not None:  # Only a shard of a valid row can be all -inf.
        shift = _formulas.clip_to_finite(shift)
    values, (scale, tanh_scale) = stored.input, rows.transform
    if xla_cpu.prefers_stored_tanh(rows, context):
        values, tanh_scale = _formulas.apply_tanh(rows.input.astype(dtype), rows.transform)[0], None

    def compute_addend(name: str, shift: Array, rows: Rows) -> Array:
        logits = rows.input.astype(dtype)
        values, _ = _formulas.apply_tanh(logits, rows.transform)
        if context.platform != "cpu":  # A CPU has stored them, and its shift may be a label's.
            values = jnp.where(values >= shift, shift, values)
        class_values = ClassValues(
            logits,
            shifted=values - shift,
            exps=math.exp(values - shift, scale),
            target=None if rows.target is None else rows.target.astype(dtype),
            class_index=_class_axis.get_class_index(rows),
            is_valid=_class_axis.get_valid_mask(rows),
        )
        addends = _formulas.compute_addends(rows, class_values, row_max, RowSums(**{name: True}))
        return getattr(addends, name)

    def reduce(name: str, shift: Array, rows: Rows) -> Array:
        reducer = MINIMUM_INDEX if name == "prediction" else SUM
        compute = functools.partial(compute_addend, name, shift)
        return reductions.reduce_classes(compute, rows, context, reducer)

    names = [name for name in _SUM_FIELDS if getattr(required, name)]
    # If two sums shared them, XLA would store the shifted logits on a CPU, and the tanh on a GPU.
    copies = xla_cpu.create_aliases((values, rows.target, shift), len(names), context)
    transforms = [LogitTransform(scale, tanh_scale)] * len(names)
    if context.platform != "cpu":
        tanh_scales = lax.optimization_barrier([tanh_scale] * len(names))
        transforms = [LogitTransform(scale, tanh_scale) for tanh_scale in tanh_scales]
    sums = {
        name: reduce(name, shift, rows.replace(input=values, target=target, transform=transform))
        for name, (values, target, shift), transform in zip(names, copies, transforms, strict=True)
    }
    for name in ("prediction", "label_rank"):
        sums[name] = getattr(required, name) and reduce(name, shift, stored)
    # The maximum adds 1, unless XLA recomputed the logits with other rounding.
    sums["exp_sum"] = jnp.where((sums["exp_sum"] < 1) & (row_max > -jnp.inf), 1, sums["exp_sum"])
    return RowSums(row_max, **sums)


def compute_gradients(job: Job, context: LoweringContext) -> Gradients:
    """Returns the requested gradients from `job.residuals`."""
    requested = job.requested.gradients
    gradients = Gradients()
    if requested.input or requested.target:
        gradients = _compute_elementwise_gradients(job, context)
    if requested.scale or requested.tanh_scale:
        scale, tanh_scale = _compute_transform_gradients(job, context)
        gradients = gradients._replace(scale=scale, tanh_scale=tanh_scale)
    return select_fields(requested, gradients)


def compute_masked_coefficients(job: Job) -> tuple[GradientCoefficients, Array, Array]:
    """Returns the coefficients, the shift and which rows have a gradient. The others hold 0."""
    rows = job.rows
    has_gradient = _formulas.has_nonzero_cotangent(job.cotangents, rows.axis)
    coefficients = _formulas.compute_coefficients(rows, job.cotangents, job.residuals, rows.axis)
    shift = _formulas.compute_shift(job.residuals.row_max, rows.transform)
    coefficients, shift = jax.tree.map(
        lambda x: jnp.where(has_gradient, x, 0), (coefficients, shift)
    )
    return coefficients, shift, has_gradient


def _compute_values(
    rows: Rows, logits: Array, shift: Array, math: MathFunctions = XLA_MATH
) -> tuple[ClassValues, OptionalArray]:
    values, derivative = _formulas.apply_tanh(logits.astype(rows.dtype), rows.transform)
    if derivative is not None:  # As a function of `values`, it needs no second stored array.
        derivative = _formulas.differentiate_tanh(jnp.maximum(values, -1))
    shifted = _formulas.subtract_shift(values, shift)
    exps = math.exp(shifted, rows.transform.scale)
    target = None if rows.target is None else rows.target.astype(rows.dtype)
    return ClassValues(logits.astype(rows.dtype), shifted, exps, target), derivative


def compute_label_addends(job: Job, label_logits: Array) -> Array:
    """Returns what each index adds to the logits' gradient."""
    coefficients, _, has_gradient = compute_masked_coefficients(job)
    _, derivative = _formulas.apply_tanh(label_logits.astype(job.rows.dtype), job.rows.transform)
    return jnp.where(has_gradient, _formulas.multiply_optional(coefficients.label, derivative), 0)


def compute_label_gradients(job: Job, label_logits: Array) -> Array:
    """Returns the logits' gradient at `rows.indices`, in the accumulation dtype."""
    rows = job.rows
    coefficients, shift, has_gradient = compute_masked_coefficients(job)
    values, derivative = _compute_values(rows, label_logits, shift)
    gradient = _formulas.compute_gradient(coefficients._replace(label=None), values)
    gradient += _class_axis.sum_repeated_indices(rows, coefficients.label)
    return jnp.where(has_gradient, _formulas.multiply_optional(gradient, derivative), 0)


def omits_indices(rows: Rows) -> bool:
    """Returns whether `compute_gradients` leaves what the indices add to the caller's scatter."""
    return _formulas.has_several_indices(rows) and not _class_axis.prefers_comparing_indices(rows)


def _compute_dense_gradient(
    rows: Rows, coefficients: GradientCoefficients, shift: Array, math: MathFunctions
) -> tuple[Array, ClassValues, OptionalArray]:
    """Returns the gradient before tanh's derivative, and what it was computed from."""
    values, derivative = _compute_values(rows, rows.input, shift, math)
    if coefficients.label is not None:
        classes = _class_axis.get_class_index(rows)
        if _formulas.has_several_indices(rows):
            of_labels = _class_axis.sum_matching_values(rows, coefficients.label, classes)
            coefficients = coefficients._replace(label=of_labels)
            values = values._replace(is_label=True)
        else:
            values = values._replace(is_label=classes == rows.indices)
    return _formulas.compute_gradient(coefficients, values), values, derivative


def _get_dense_coefficients(rows: Rows, coefficients: GradientCoefficients) -> GradientCoefficients:
    """Takes the rows with all their classes: a slice of them might decide otherwise."""
    return coefficients._replace(label=None) if omits_indices(rows) else coefficients


def _compute_elementwise_gradients(job: Job, context: LoweringContext) -> Gradients:
    rows, cotangent = job.rows, job.cotangents.target_log_prob
    dtype = context.gradient_dtype or rows.input.dtype
    # A CPU would repeat each row's arithmetic for every class.
    indices, (coefficients, shift, has_gradient) = xla_cpu.materialize(
        (rows.indices, compute_masked_coefficients(job)), context
    )
    stored = xla_cpu.materialize_logits(rows, context).replace(indices=indices)
    if xla_cpu.prefers_stored_tanh(rows, context):  # Lets XLA reuse the one that the sums stored.
        stored = stored.replace(input=rows.input)
    gradient, values, derivative = _compute_dense_gradient(
        stored, _get_dense_coefficients(rows, coefficients), shift, xla_cpu.get_math(rows, context)
    )
    mask = functools.partial(_class_axis.mask_gradient, rows, has_gradient)

    # `subtract_shift` has absorbed any NaN, so the plainest case needs no select, slow on a CPU.
    if any(array is not None for array in (derivative, rows.target, rows.class_limit)):
        gradient = mask(_formulas.multiply_optional(gradient, derivative))
    # A CPU would compute a copy for each layout in which the caller's matmuls read it.
    gradients = Gradients(input=xla_cpu.store_elementwise(gradient, dtype, rows, context))
    if not job.requested.gradients.target:
        return gradients
    if cotangent is None:
        return gradients._replace(target=jnp.zeros_like(rows.target))
    logp = _formulas.multiply_optional(values.shifted, rows.transform.scale) - jnp.log(
        job.residuals.exp_sum
    )
    logp = jnp.where(jnp.isneginf(logp) & (values.target == 0), 0, logp)
    return gradients._replace(target=mask(cotangent * logp))


def _compute_transform_gradients(
    job: Job, context: LoweringContext
) -> tuple[OptionalArray, OptionalArray]:
    """Returns the per-row gradients of `scale` and `tanh_scale`, from this device's classes."""
    rows, requested = job.rows, job.requested.gradients
    scale, tanh_scale = rows.transform
    coefficients, shift, has_gradient = compute_masked_coefficients(job)
    math = xla_cpu.get_math(rows, context)

    def sum_products(get_factor: Callable[[ClassValues, Array], Array], operands: Any) -> Array:
        input, coefficients, shift = operands
        dense = _get_dense_coefficients(rows, coefficients)

        def multiply(gradient: Array, values: ClassValues, derivative: Array) -> Array:
            # An infinite logit is a constant, and a NaN logit shows through `gradient`.
            factor = get_factor(values, derivative)
            return gradient * jnp.where(jnp.isfinite(factor), factor, 0)

        def compute(rows: Rows) -> Array:
            products = multiply(*_compute_dense_gradient(rows, dense, shift, math))
            return _class_axis.mask_padding(rows, products, 0)

        total = reductions.reduce_classes(compute, rows.replace(input=input), context)
        if not omits_indices(rows) or coefficients.label is None:
            return total
        label_logits = _class_axis.gather_classes(rows, rows.input, rows.indices, context)
        of_labels = jnp.where(rows.indices < rows.column_count, coefficients.label, 0)
        products = multiply(of_labels, *_compute_values(rows, label_logits, shift))
        return total + products.sum(rows.axis, keepdims=True)

    aliases = xla_cpu.create_aliases((rows.input, coefficients, shift), 2, context)
    of_scale = of_tanh_scale = None
    if requested.scale:
        # The gradient sums to logsumexp's cotangent, so the shift needs no pass over the classes.
        logsumexp = _formulas.compute_terms(job.residuals, rows.transform).logsumexp
        of_shift = _formulas.multiply_optional(
            _formulas.get_logsumexp_cotangent(job.cotangents, logsumexp),
            shift / _class_axis.get_shard_count(rows.class_axis_name),
        )
        total = sum_products(lambda values, _: values.shifted, aliases[0])
        of_scale = _formulas.add_optional(
            total / _formulas.multiply_optional(scale, tanh_scale), of_shift
        )
    if requested.tanh_scale:
        total = sum_products(lambda values, derivative: values.logits * derivative, aliases[1])
        of_tanh_scale = total / tanh_scale
    return jax.tree.map(lambda x: jnp.where(has_gradient, x, 0), (of_scale, of_tanh_scale))
