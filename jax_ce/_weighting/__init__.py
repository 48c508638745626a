"""Each public function's formula, in plain `jnp` above the per-row terms.

A loss is linear in the terms. With `scale` the row's weight over the mean's denominator::

    loss = scale * (-(1 - smoothing) * log_prob - smoothing * mean_log_prob + z_loss * logsumexp**2)
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_ce import _autodiff
from jax_ce._autodiff import Results
from jax_ce._formulas import has_several_indices, multiply_no_nan, multiply_optional
from jax_ce._types import (
    CrossEntropyStats,
    LogProbs,
    Rows,
    RowTerms,
    Teacher,
    ValidatedArguments,
    get_flags,
)
from jax_ce._weighting.labels import convert_labels, find_rank_index
from jax_ce._weighting.preparation import compile_objective
from jax_ce._weighting.row_weights import (
    broadcast_scalars,
    create_transform,
    get_nan_factor,
    weigh_rows,
)

Shape = tuple[int, ...]


@compile_objective
def compute_loss(
    arguments: ValidatedArguments, shape: Shape
) -> Array | tuple[Array, CrossEntropyStats]:
    labels, smoothing = convert_labels(arguments), arguments.label_smoothing
    rows, row_weights = weigh_rows(arguments, labels)
    scale = row_weights.scale
    of_label = -scale if smoothing is None else scale * (smoothing - 1)
    if labels.probabilities is not None:
        of_label = multiply_no_nan(of_label, labels.probabilities)
    weights = RowTerms(
        log_probs=None if arguments.is_soft_label else of_label,
        target_log_prob=of_label if arguments.is_soft_label else None,
        mean_log_prob=multiply_optional(smoothing, -scale),
        squared_logsumexp=multiply_optional(arguments.z_loss, scale),
    )
    loss_shape = scale.shape if arguments.is_soft_label else shape
    if not arguments.return_stats:
        return _compute_weighted_loss(arguments, rows, weights, loss_shape)[0]

    rows = rows.replace(rank_index=find_rank_index(rows, labels))
    requested = get_flags(weights)._replace(
        mean_log_prob=None, logsumexp=True, entropy=True, prediction=True, label_rank=True
    )
    loss, terms = _compute_weighted_loss(arguments, rows, weights, loss_shape, requested)

    def report(values: Array, ignored_value: int = 0) -> Array:
        return jnp.where(
            row_weights.is_reported, values, jnp.asarray(ignored_value, values.dtype)
        ).reshape(shape)

    log_prob = terms.target_log_prob if arguments.is_soft_label else terms.log_probs
    if labels.probabilities is not None:
        log_prob = multiply_no_nan(labels.probabilities, log_prob).sum(rows.axis, keepdims=True)
    z_loss = jnp.zeros_like(scale)
    if arguments.z_loss is not None:
        z_loss = multiply_no_nan(weights.squared_logsumexp, terms.squared_logsumexp)
    return loss, CrossEntropyStats(
        logsumexp=report(terms.logsumexp),
        prediction=report(terms.prediction, -1),
        nll=report(-log_prob * get_nan_factor(row_weights.has_invalid_label, rows.dtype)),
        z_loss=z_loss.reshape(loss_shape) if arguments.reduction == "none" else z_loss.sum(),
        total_weight=row_weights.total,
        entropy=report(terms.entropy),
        label_rank=report(terms.label_rank, rows.class_count),
    )


@compile_objective
def compute_log_probs(arguments: ValidatedArguments, shape: Shape) -> LogProbs:
    labels = convert_labels(arguments)
    rows, row_weights = weigh_rows(arguments, labels)
    # The scale is 1, 0 in ignored rows, and NaN for an invalid argument.
    scale, requested = row_weights.scale, RowTerms(entropy=True, logsumexp=True)
    if has_several_indices(rows):
        request = Results(requested._replace(log_probs=True))
        terms = _autodiff.compute_results(rows, RowTerms(), request, arguments.implementation).terms
        log_probs = jnp.where(labels.is_used, multiply_no_nan(scale, terms.log_probs), 0)
    else:  # As a row's loss, it can take the fused schedule.
        weights = RowTerms(log_probs=scale)
        log_probs, terms = _compute_weighted_loss(arguments, rows, weights, scale.shape, requested)
    return LogProbs(
        log_probs if arguments.has_index_axis else log_probs.reshape(shape),
        multiply_no_nan(scale, terms.entropy).reshape(shape),
        multiply_no_nan(scale, terms.logsumexp).reshape(shape),
    )


@compile_objective
def compute_distillation_loss(arguments: ValidatedArguments, shape: Shape) -> Array:
    distillation, temperature = arguments.distillation, arguments.temperature
    assert distillation is not None
    rows, row_weights = weigh_rows(arguments, convert_labels(arguments))
    scale, label_weight = row_weights.scale, distillation.label_weight
    transform = create_transform(
        distillation.teacher_logit_scale, distillation.teacher_softcap, None, scale
    )
    teacher = Teacher(
        *lax.stop_gradient(
            (distillation.teacher_hidden, distillation.teacher_projection, transform)
        ),
        *broadcast_scalars(
            (None if temperature is None else 1 / temperature, distillation.beta), scale
        ),
        distillation.divergence,
    )
    # The temperature applies to the divergence only.
    transform = create_transform(arguments.logit_scale, arguments.softcap, None, scale)
    of_divergence = scale if label_weight is None else scale * (1 - label_weight)
    weights = RowTerms(
        log_probs=multiply_optional(label_weight, -scale),
        divergence=multiply_optional(of_divergence, multiply_optional(temperature, temperature)),
    )
    return _compute_weighted_loss(
        arguments, rows.replace(transform=transform, teacher=teacher), weights, shape
    )[0]


def _compute_weighted_loss(
    arguments: ValidatedArguments,
    rows: Rows,
    weights: RowTerms,
    shape: Shape,
    requested: RowTerms | None = None,
) -> tuple[Array, RowTerms]:
    """Returns the reduced loss, or each row's in `shape`, and the requested terms."""
    is_summed = arguments.reduction != "none"
    request = Results(
        requested or RowTerms(), row_losses=not is_summed or None, total_loss=is_summed or None
    )
    results = _autodiff.compute_results(rows, weights, request, arguments.implementation)
    return results.total_loss if is_summed else results.row_losses.reshape(shape), results.terms
