"""Runs a backend on a student's and a teacher's logits, and adds their divergence."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ce import _class_axis, _formulas
from jax_ce._rowwise import divergence, driver, reductions, reference, views, xla_cpu
from jax_ce._types import Backend, Gradients, Job, LoweringContext, Outputs, Rows, RowSums


class _Normalizer(NamedTuple):
    shift: Array
    log_sum: Array


def compute(backend: Backend, job: Job, context: LoweringContext) -> Outputs:
    requested, cotangents = job.requested, job.cotangents
    if any(requested.gradients._replace(input=None)):
        return reference.compute_outputs(job)  # A learned temperature, scale, cap or beta is rare.

    if xla_cpu.has_scalar_class_loops(job.rows, context):
        return views.compute_in_2d(lambda job: compute(backend, job, context), job, axis=-2)

    # The label's term is an ordinary job, whose gradient is added to before it is rounded.
    label_job = Job(
        job.rows.replace(teacher=None),
        Outputs(
            requested.terms._replace(divergence=None),
            gradients=Gradients() if cotangents.log_probs is None else requested.gradients,
        ),
        cotangents._replace(divergence=None),
    )
    outputs = Outputs()
    if any(label_job.requested.terms) or label_job.needs_gradients:
        outputs = driver.compute(backend, label_job, context._replace(gradient_dtype=None))

    def compute_normalizer(model: Rows) -> _Normalizer:
        request = Outputs(sums=RowSums(row_max=True, exp_sum=True))
        sums = driver.compute(backend, Job(model, request), context).sums
        return _Normalizer(
            _formulas.compute_shift(sums.row_max, model.transform), jnp.log(sums.exp_sum)
        )

    normalizers = tuple(map(compute_normalizer, divergence.get_tempered_models(job.rows)))
    # A CPU would repeat each row's arithmetic for every class.
    normalizers = xla_cpu.materialize(normalizers, context)
    rows, math = _class_axis.localize_classes(job.rows), xla_cpu.get_math(job.rows, context)

    def compute_log_probs(rows: Rows) -> tuple[Array, Array]:
        student, teacher = map(
            _compute_log_probs, divergence.get_tempered_models(rows), normalizers
        )
        return student, teacher

    value = reductions.sum_valid_classes(
        lambda rows: divergence.compute_addends(rows, *compute_log_probs(rows), math), rows, context
    )
    outputs = outputs._replace(terms=outputs.terms._replace(divergence=value))
    if not job.needs_gradients:
        return outputs

    # The barrier keeps a CPU from fusing the passes, which would store the log-probabilities.
    rows, value = xla_cpu.materialize_logits(rows, context), xla_cpu.materialize(value, context)
    student = divergence.get_tempered_models(rows)[0]
    gradient = divergence.compute_gradient(rows, *compute_log_probs(rows), value, context)
    for factor in (
        cotangents.divergence,
        *student.transform,
        _formulas.apply_tanh(student.input, student.transform)[1],
    ):
        gradient = _formulas.multiply_optional(gradient, factor)
    gradient = _class_axis.mask_gradient(rows, cotangents.divergence != 0, gradient)
    gradient = _formulas.add_optional(gradient, outputs.gradients.input)
    gradient = xla_cpu.store_elementwise(
        gradient, context.gradient_dtype or rows.dtype, rows, context
    )
    return outputs._replace(gradients=Gradients(gradient))


def _compute_log_probs(model: Rows, normalizer: _Normalizer) -> Array:
    values, _ = _formulas.apply_tanh(model.input, model.transform)
    shifted = _formulas.subtract_shift(values, normalizer.shift)
    return _formulas.multiply_optional(shifted, model.transform.scale) - normalizer.log_sum
