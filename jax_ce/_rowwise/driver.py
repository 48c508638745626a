"""Runs a backend on given logits, and adds what no backend needs to implement.

A backend reduces this device's classes with at most one index per row, and may write the logits'
gradient in the same pass. This adds sharded classes, several indices per row, the other gradients
and the backward pass from residuals, which is elementwise and so as fast in XLA as in a kernel.
"""

from jax import lax

from jax_ce import _class_axis, _formulas
from jax_ce._rowwise import probabilities, xla, xla_cpu
from jax_ce._types import Backend, Gradients, Job, LoweringContext, Outputs, RowSums, RowTerms


def compute(backend: Backend, job: Job, context: LoweringContext) -> Outputs:
    rows = _class_axis.localize_classes(job.rows)
    if rows.input.dtype.itemsize < 4:
        # XLA may skip the rounding of 16-bit logits `a * b` in some passes only, so store them.
        rows = rows.replace(input=lax.optimization_barrier(rows.input))
    if not rows.use_softmax:
        return _compute_on_probabilities(job.replace(rows=rows), context)
    if job.requested.terms.label_rank:
        rank_logit = _class_axis.gather_classes(rows, rows.input, rows.rank_index, context)
        rank_logit = _class_axis.sum_over_shards(
            rank_logit.astype(rows.dtype), rows.class_axis_name
        )
        rows = rows.replace(rank_logit=rank_logit)
    job = job.replace(rows=rows.replace(rank_index=None))

    requested, has_several_indices = job.requested.gradients, _formulas.has_several_indices(rows)
    needs_sums = has_several_indices or any(requested._replace(input=None))
    if not (needs_sums or job.has_residuals or rows.class_axis_name):
        return backend(job, context)

    dtype = context.gradient_dtype or rows.input.dtype
    if xla.omits_indices(rows) and _class_axis.has_many_indices(rows):
        # Merging repeated indices would cost more than a wide gradient, which needs no merge.
        context = context._replace(gradient_dtype=rows.dtype)
    outputs = (
        Outputs(sums=job.residuals) if job.has_residuals else _compute_sums(backend, job, context)
    )
    job = job.replace(residuals=outputs.sums)
    gradient = outputs.gradients.input
    if gradient is not None:
        requested = requested._replace(input=None)
    gradients = xla.compute_gradients(job.replace(requested=Outputs(gradients=requested)), context)
    gradient = gradients.input if gradient is None else gradient
    if xla.omits_indices(rows) and gradient is not None and job.cotangents.log_probs is not None:
        label_logits = _class_axis.gather_classes(rows, rows.input, rows.indices, context)
        if gradient.dtype.itemsize >= 4:
            gradient = _class_axis.add_to_classes(
                rows, gradient, xla.compute_label_addends(job, label_logits)
            )
        else:  # Adding to a 16-bit gradient would lose a small difference `p - t`, so overwrite it.
            gradient = _class_axis.set_classes(
                rows, gradient, xla.compute_label_gradients(job, label_logits)
            )
    gradient = None if gradient is None else gradient.astype(dtype)
    return outputs._replace(gradients=gradients._replace(input=gradient))


def _compute_sums(backend: Backend, job: Job, context: LoweringContext) -> Outputs:
    """Returns the sums and terms of whole rows, and the logits' gradient if the backend can."""
    rows, required = job.rows, _formulas.get_required_sums(job)
    compares_indices = _formulas.has_several_indices(rows) and not xla.omits_indices(rows)
    writes_gradient = job.requested.gradients.input and not (
        rows.class_axis_name or compares_indices
    )
    backend_job = job.replace(
        requested=Outputs(sums=required, gradients=Gradients(writes_gradient or None))
    )
    if not writes_gradient:
        backend_job = backend_job.replace(cotangents=RowTerms())
    if _formulas.has_several_indices(rows):
        backend_job = _remove_indices(backend_job)
    _, sums, gradients = backend(backend_job, context)
    if required.label_logits and _formulas.has_several_indices(rows):
        label_logits = _class_axis.gather_classes(rows, rows.input, rows.indices, context)
        sums = sums._replace(label_logits=label_logits.astype(rows.dtype))
    sums = _class_axis.all_reduce_sums(rows, sums)
    terms = _formulas.compute_terms(sums, rows.transform, xla_cpu.get_row_math(rows, context))
    return Outputs(terms, sums, gradients)


def _remove_indices(job: Job) -> Job:
    """Returns the job whose gradient is the same, except at the indices."""
    cotangents = job.cotangents
    if cotangents.log_probs is not None:
        total = cotangents.log_probs.sum(job.rows.axis, keepdims=True)
        logsumexp = _formulas.add_optional(cotangents.logsumexp, -total)
        cotangents = cotangents._replace(log_probs=None, logsumexp=logsumexp)
    requested = job.requested._replace(sums=job.requested.sums._replace(label_logits=None))
    return job.replace(requested=requested, cotangents=cotangents).replace_rows(indices=None)


def _compute_on_probabilities(job: Job, context: LoweringContext) -> Outputs:
    terms = probabilities.compute_terms(job.rows, job.requested.terms, context)
    if not job.needs_gradients:
        return Outputs(terms)
    return Outputs(
        terms,
        RowSums(),
        probabilities.compute_gradients(xla_cpu.materialize(job, context), context),
    )
