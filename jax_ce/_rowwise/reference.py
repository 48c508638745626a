"""The plain formula, under ordinary autodiff. It gives every backend its second derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _class_axis, _formulas, _sharding
from jax_ce._rowwise import divergence, probabilities
from jax_ce._types import (
    Gradients,
    Job,
    LoweringContext,
    Outputs,
    Rows,
    RowTerms,
    get_differentiable_arrays,
    get_flags,
    get_teacher_rows,
    merge_flags,
    replace_differentiable_arrays,
    select_fields,
)

_ANY_PLATFORM = LoweringContext(platform=None)


def compute_terms(rows: Rows, requested: RowTerms) -> RowTerms:
    """Returns the requested terms. They are 0 in ignored rows."""
    rows = _class_axis.localize_classes(rows)
    if rows.teacher is not None:
        teacher_rows = _mask_ignored_rows(get_teacher_rows(rows))
        teacher = rows.teacher.replace(input=teacher_rows.input, projection=None)
        rows = rows.replace(teacher=teacher, row_mask=teacher_rows.row_mask)
    rows = _mask_ignored_rows(rows)
    if rows.use_softmax:
        terms = _compute_softmax_terms(rows, requested)
    else:
        terms = probabilities.compute_terms(rows, requested, _ANY_PLATFORM)
        # An invalid label's NaN cotangent must reach the whole row's gradient.
        zero = 0 * _class_axis.sum_classes(rows, jnp.where(jnp.isfinite(rows.input), rows.input, 0))
        terms = terms._replace(log_probs=requested.log_probs and terms.log_probs + zero)
    if requested.divergence:
        student_logp, teacher_logp = (
            _compute_log_softmax(model)[0] for model in divergence.get_tempered_models(rows)
        )
        addends = divergence.compute_addends(rows, student_logp, teacher_logp)
        terms = terms._replace(divergence=_class_axis.sum_valid_classes(rows, addends))
    return jax.tree.map(
        lambda term: jnp.where(rows.row_mask, term, 0), select_fields(requested, terms)
    )


def compute_outputs(
    job: Job, compute: Callable[[Rows, RowTerms], RowTerms] = compute_terms
) -> Outputs:
    """Returns the requested terms and gradients, by differentiating `compute`."""
    rows, requested, cotangents = job.rows, job.requested, job.cotangents
    fields = merge_flags(requested.terms, get_flags(cotangents))

    def compute_total(arrays: Gradients) -> tuple[Array, RowTerms]:
        terms = compute(replace_differentiable_arrays(rows, arrays), fields)
        terms = _sharding.cast_to_varying(terms, _class_axis.get_axis_names(rows.class_axis_name))
        products = jax.tree.map(
            _formulas.multiply_no_nan, cotangents, select_fields(get_flags(cotangents), terms)
        )
        total = sum(map(jnp.sum, jax.tree.leaves(products)), jnp.zeros((), rows.dtype))
        # Each device along the class axis has the same cotangents, and the transpose sums them.
        return total / _class_axis.get_shard_count(rows.class_axis_name), terms

    arrays = select_fields(requested.gradients, get_differentiable_arrays(rows))
    gradients, terms = jax.grad(compute_total, has_aux=True)(arrays)
    return Outputs(terms, gradients=gradients)


def _mask_ignored_rows(rows: Rows) -> Rows:
    """Returns logits without the NaN of ignored rows, which a cotangent of 0 would not remove."""
    row_mask = rows.row_mask

    def mask(values: Array, is_finite: Array, fill_value: float = 0) -> Array:
        nonlocal row_mask
        row_mask &= rows.has_nonzero_weight | is_finite
        return jnp.where(row_mask, values, fill_value)

    def is_finite(values: Array) -> Array:
        return _class_axis.sum_classes(rows, (~jnp.isfinite(values)).astype(jnp.int32)) == 0

    target, logits = rows.target, rows.input
    if target is not None:
        target = _class_axis.mask_padding(rows, target.astype(rows.dtype), 0)
        target = mask(target, is_finite(target))
    if rows.projection is not None:
        hidden = mask(logits, jnp.isfinite(logits).all(-1, keepdims=True))
        logits = _formulas.compute_logits(hidden, rows.projection, rows.dtype)
    logits = logits.astype(rows.dtype)
    if rows.use_softmax:
        logits = _class_axis.mask_padding(rows, logits, -jnp.inf)
        logits = mask(logits, jnp.isfinite(_compute_row_max(rows, logits)))
    else:
        logits = _class_axis.mask_padding(rows, logits, 0)
        logits = mask(logits, is_finite(logits), 1)
    return rows.replace(input=logits, projection=None, target=target, row_mask=row_mask)


def _compute_log_softmax(rows: Rows) -> tuple[Array, Array]:
    """Returns the log-probabilities and the logsumexp."""
    logits, (scale, tanh_scale) = rows.input, rows.transform
    # An infinite logit must not reach a product, whose derivative would be 0 * inf.
    is_masked, is_infinite = jnp.isneginf(logits), jnp.isinf(logits)
    values = jnp.where(is_masked, 0, logits)
    if tanh_scale is not None:
        values = jnp.where(is_infinite, 1, jnp.tanh(jnp.where(is_infinite, 0, logits) * tanh_scale))
    shift = _compute_row_max(rows, jnp.where(is_masked, -jnp.inf, values))
    # The select stops XLA from contracting logits `a * b` and this subtraction into one FMA.
    shifted = _formulas.multiply_optional(jnp.where(values > shift, shift, values) - shift, scale)
    # Without tanh, smoothing gives a logit of -inf a gradient, but not its factor.
    masked = (
        -jnp.inf
        if tanh_scale is not None
        else _formulas.multiply_optional(logits, lax.stop_gradient(scale))
    )
    shifted = jnp.where(is_masked, masked, shifted)

    log_sum = jnp.log(_class_axis.sum_classes(rows, jnp.exp(shifted)))
    logp = (
        jax.nn.log_softmax(shifted, rows.axis)
        if rows.class_axis_name is None
        else shifted - log_sum
    )
    return logp, _formulas.multiply_optional(shift, scale) + log_sum


def _compute_softmax_terms(rows: Rows, requested: RowTerms) -> RowTerms:
    logits = rows.input
    logp, logsumexp = _compute_log_softmax(rows)

    def gather(values: Array, indices: Array) -> Array:
        return _class_axis.gather_over_shards(rows, values, indices, _ANY_PLATFORM)

    def sum_products(factor: Array, is_unused: Array | bool) -> Array:
        return _class_axis.sum_classes(
            rows, factor * jnp.where(jnp.isneginf(logp) & is_unused, 0, logp)
        )

    def count_larger_logits() -> Array:
        return _class_axis.sum_classes(
            rows, (logits > gather(logits, rows.rank_index)).astype(jnp.int32)
        )

    return RowTerms(
        log_probs=requested.log_probs and gather(logp, rows.indices),
        target_log_prob=requested.target_log_prob
        and sum_products(rows.target, (rows.target == 0) | ~rows.has_nonzero_weight),
        mean_log_prob=requested.mean_log_prob
        and _class_axis.sum_classes(
            rows, _class_axis.mask_padding(rows, logp, 0) / rows.class_count
        ),
        logsumexp=logsumexp,
        squared_logsumexp=jnp.square(logsumexp),
        entropy=requested.entropy and -sum_products(jnp.exp(logp), True),
        # From the untransformed logits, because tanh rounds large ones into ties.
        prediction=requested.prediction and _class_axis.find_first_maximum(rows, logits),
        label_rank=requested.label_rank and count_larger_logits(),
    )


def _compute_row_max(rows: Rows, values: Array) -> Array:
    """Returns inf for a row that holds NaN, which a bare maximum may drop."""
    values = lax.stop_gradient(jnp.where(jnp.isnan(values), jnp.inf, values))
    row_max = values.max(rows.axis, keepdims=True)
    return _class_axis.maximize_over_shards(row_max, rows.class_axis_name)
