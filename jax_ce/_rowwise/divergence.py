"""The divergences between a student's and a teacher's log-probabilities."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ce import _class_axis, _formulas
from jax_ce._formulas import XLA_MATH, MathFunctions
from jax_ce._rowwise import xla_cpu
from jax_ce._types import LoweringContext, Rows, Teacher, get_teacher_rows


def _get_teacher(rows: Rows) -> Teacher:
    assert rows.teacher is not None
    return rows.teacher


def get_tempered_models(rows: Rows) -> tuple[Rows, Rows]:
    """Returns the student and the teacher, both at the temperature of the divergence."""
    factor = _get_teacher(rows).inverse_temperature

    def temper(model: Rows) -> Rows:
        scale = model.transform.scale
        scale = factor if scale is None else _formulas.multiply_optional(scale, factor)
        return model.replace(
            transform=model.transform._replace(scale=scale), indices=None, teacher=None
        )

    return temper(rows), temper(get_teacher_rows(rows))


def compute_addends(
    rows: Rows, student_logp: Array, teacher_logp: Array, math: MathFunctions = XLA_MATH
) -> Array:
    """Returns each class's part of the divergence."""
    teacher = _get_teacher(rows)
    if teacher.divergence == "forward_kl":
        return _compute_kl_addends(teacher_logp, student_logp, math)
    if teacher.divergence == "reverse_kl":
        return _compute_kl_addends(student_logp, teacher_logp, math)
    of_student, of_teacher = _compute_mixture_addends(
        teacher.beta, student_logp, teacher_logp, math
    )
    # Each class's weighted sum is not negative, so nothing cancels between classes.
    return teacher.beta * of_teacher + (1 - teacher.beta) * of_student


def compute_gradient(
    rows: Rows, student_logp: Array, teacher_logp: Array, value: Array, context: LoweringContext
) -> Array:
    """Returns the gradient of the divergence `value` with respect to the transformed logits."""
    teacher, math = _get_teacher(rows), xla_cpu.get_math(rows, context)
    student = math.exp(student_logp, None)
    if teacher.divergence == "forward_kl":
        return student - math.exp(teacher_logp, None)
    if teacher.divergence == "reverse_kl":
        return jnp.where(student == 0, 0, student * (student_logp - teacher_logp - value))
    # The mixture minimizes the divergence, so the derivative through it is 0.
    addends, _ = _compute_mixture_addends(teacher.beta, student_logp, teacher_logp, math)
    # A CPU would merge parts of this sum's producers and consumers into it, and store the rest.
    addends = xla_cpu.materialize(addends, context)
    student_kl = xla_cpu.materialize(_class_axis.sum_valid_classes(rows, addends), context)
    return (1 - teacher.beta) * (addends - student * student_kl)


def _get_max_log_ratio(dtype: jnp.dtype) -> float:
    """Beyond this log-ratio, the smaller probability is far below the larger one's rounding."""
    return -2 * float(np.log(jnp.finfo(dtype).eps))


def _compute_mixture_addends(
    beta: Array, student_logp: Array, teacher_logp: Array, math: MathFunctions
) -> tuple[Array, Array]:
    """Returns the addends of the student's and the teacher's KL divergences from the mixture."""
    limit = _get_max_log_ratio(student_logp.dtype)
    difference = _formulas.clip_to_finite(teacher_logp) - _formulas.clip_to_finite(student_logp)
    difference = jnp.clip(difference, -limit, limit)
    # Relative to the model with the larger weight, so that nothing cancels as `beta` nears 0 or 1.
    is_teacher_major = beta > 0.5
    minor_weight = jnp.where(is_teacher_major, 1 - beta, beta)
    log_ratio = jnp.where(is_teacher_major, -difference, difference)
    of_major = -jnp.log1p(minor_weight * math.expm1(log_ratio))
    return (
        math.exp(student_logp, None) * (of_major + jnp.where(is_teacher_major, log_ratio, 0)),
        math.exp(teacher_logp, None) * (of_major + jnp.where(is_teacher_major, 0, log_ratio)),
    )


def _compute_kl_addends(logp: Array, logq: Array, math: MathFunctions) -> Array:
    """Returns `q - p - p * log(q / p)`, whose sum over classes is KL(p || q).

    These addends are not negative, so nothing cancels when the distributions nearly agree.
    """
    lower_bound = logq - _get_max_log_ratio(logq.dtype)  # Keeps `expm1` from overflowing.
    logp, is_q_zero = jnp.where(logp < lower_bound, lower_bound, logp), jnp.isneginf(logq)
    log_ratio = jnp.where(is_q_zero, 0, logq - logp)
    addends = math.exp(logp, None) * (math.expm1(log_ratio) - log_ratio)
    return jnp.where(is_q_zero & ~jnp.isneginf(logp), jnp.inf, addends)
