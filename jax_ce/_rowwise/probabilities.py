"""`use_softmax=False`. With no softmax to save, the plain formula is also the fast one."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_ce import _class_axis, _formulas
from jax_ce._formulas import XLA_MATH, MathFunctions
from jax_ce._rowwise import reductions, xla_cpu
from jax_ce._types import Gradients, Job, LoweringContext, Rows, RowTerms


def compute_terms(rows: Rows, requested: RowTerms, context: LoweringContext) -> RowTerms:
    def gather(indices: Array) -> Array:
        return _class_axis.gather_over_shards(rows, rows.input, indices, context).astype(rows.dtype)

    def sum_classes(compute: Callable[[Array, Array], Array]) -> Array:
        """Sums a function of the probability and the target."""

        def compute_addend(rows: Rows) -> Array:
            return compute(*jax.tree.map(lambda x: x.astype(rows.dtype), (rows.input, rows.target)))

        return reductions.sum_valid_classes(compute_addend, rows, context)

    rank_probability = requested.label_rank and gather(rows.rank_index)
    return RowTerms(
        log_probs=requested.log_probs
        and _compute_log(
            gather(rows.indices), False, -jnp.inf, xla_cpu.get_row_math(rows, context)
        ),
        target_log_prob=requested.target_log_prob
        and sum_classes(lambda p, target: target * _compute_log(p, target != 0)),
        mean_log_prob=requested.mean_log_prob
        and sum_classes(lambda p, _: _compute_log(p, False, -jnp.inf)) / rows.class_count,
        logsumexp=jnp.zeros_like(rows.row_mask, rows.dtype),
        entropy=requested.entropy and -sum_classes(lambda p, _: p * _compute_log(p, p != 0)),
        prediction=requested.prediction and _class_axis.find_first_maximum(rows, rows.input),
        label_rank=requested.label_rank
        and sum_classes(lambda p, _: (p > rank_probability).astype(jnp.int32)),
    )


def compute_gradients(job: Job, context: LoweringContext) -> Gradients:
    rows, cotangents = job.rows, job.cotangents
    probability = rows.input.astype(rows.dtype)
    target = None if rows.target is None else rows.target.astype(rows.dtype)

    def backpropagate_log(cotangent: Array, probability: Array) -> Array:
        return jnp.where(cotangent == 0, 0, cotangent / probability)

    gradient = jnp.zeros_like(probability)
    of_logp = _formulas.add_optional(
        _formulas.multiply_optional(
            cotangents.mean_log_prob, 1 / jnp.asarray(rows.class_count, rows.dtype)
        ),
        _formulas.multiply_optional(cotangents.target_log_prob, target),
    )
    if of_logp is not None:
        gradient = backpropagate_log(of_logp, probability)
    if cotangents.entropy is not None:
        of_entropy = jnp.where(probability == 0, 0, _compute_log(probability, False) + 1)
        gradient -= cotangents.entropy * of_entropy
    has_gradient = _formulas.has_nonzero_cotangent(cotangents, rows.axis)
    mask = functools.partial(_class_axis.mask_gradient, rows, has_gradient)

    if cotangents.log_probs is None:
        gradient = mask(gradient)
    else:
        gathered = _class_axis.gather_classes(rows, rows.input, rows.indices, context)
        of_labels = backpropagate_log(cotangents.log_probs, gathered.astype(rows.dtype))
        nan_if_invalid = 0 * cotangents.log_probs.sum(rows.axis, keepdims=True)
        of_labels, nan_if_invalid = xla_cpu.materialize((of_labels, nan_if_invalid), context)
        gradient = _class_axis.add_to_classes(rows, mask(gradient + nan_if_invalid), of_labels)
    if cotangents.target_log_prob is None:
        return Gradients(gradient)
    of_target = cotangents.target_log_prob * _compute_log(probability, target != 0)
    return Gradients(gradient, target=mask(of_target))


def _compute_log(
    probability: Array,
    is_weighted: Array | bool,
    log_zero: float = 0,
    math: MathFunctions = XLA_MATH,
) -> Array:
    """Returns the logarithm. Of a 0 that has no weight, it is the constant `log_zero`."""
    is_constant = (probability == 0) & ~jnp.asarray(is_weighted)
    return jnp.where(is_constant, log_zero, math.log(jnp.where(is_constant, 1, probability)))
