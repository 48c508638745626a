"""The differentiable operation, from logits or a projection to per-row terms and their loss.

It is a `jax.custom_vjp` with two schedules:

- General: the forward pass saves a few sums per row, and the backward pass writes the gradients.
- Fused: the forward pass writes the loss's gradients, and the backward pass scales them. That needs
  a summed loss, or gradients that are not sums over rows. If a term turns out to have a cotangent
  too, the backward pass takes the general schedule, and dead-code elimination removes the fused
  gradients.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_ce import _class_axis, _formulas, _jax_internals, _primitive, _selection, _sharding
from jax_ce._primitive import batching, types
from jax_ce._rowwise import reference
from jax_ce._types import (
    Gradients,
    Implementation,
    Job,
    OptionalArray,
    Outputs,
    Rows,
    RowSums,
    RowTerms,
    get_differentiable_arrays,
    get_flags,
    merge_flags,
    replace_differentiable_arrays,
    select_fields,
)


class Results(NamedTuple):
    """The operation's results. As a request, each field holds True or None."""

    terms: RowTerms = RowTerms()  # They are 0 in ignored rows.
    row_losses: OptionalArray = None  # Each row's sum of `weights * terms`.
    total_loss: OptionalArray = None


def compute_results(
    rows: Rows, weights: RowTerms, requested: Results, implementation: Implementation | None
) -> Results:
    _selection.check_implementation(rows, implementation)
    class_axes = _class_axis.get_axis_names(rows.class_axis_name)
    if implementation == "log_softmax":
        terms = reference.compute_terms(rows, merge_flags(requested.terms, get_flags(weights)))
        results = _reduce_terms(rows, weights, terms, requested)
    else:
        operands = _sharding.cast_to_varying((rows, weights), class_axes)
        results = (_bind_head if rows.projection else _apply_custom_vjp)(
            operands, requested, implementation
        )

    def mark_replicated(array: Array) -> Array:
        """All devices along the class axis hold the same values. This tells `shard_map` so."""
        array = _sharding.cast_to_varying(array, class_axes)
        if jnp.issubdtype(array.dtype, jnp.integer):
            return jax.lax.pmax(jax.lax.stop_gradient(array), class_axes)
        return jax.lax.pmean(array, class_axes)

    return jax.tree.map(mark_replicated, results) if class_axes else results


def _reduce_terms(rows: Rows, weights: RowTerms, terms: RowTerms, requested: Results) -> Results:
    results = Results(terms)
    if requested.row_losses or requested.total_loss:
        row_losses = _formulas.compute_weighted_sum(weights, terms, rows.row_mask, rows.axis)
        results = Results(terms, row_losses, requested.total_loss and row_losses.sum())
    return select_fields(requested, results)


def _evaluate(
    operands: tuple[Rows, RowTerms], requested: Results, implementation: Implementation | None
) -> Results:
    rows, weights = operands
    job = Job(rows, Outputs(merge_flags(requested.terms, get_flags(weights))))
    return _reduce_terms(
        rows, weights, _primitive.compute_outputs(job, implementation).terms, requested
    )


class _Residuals(NamedTuple):
    rows: Rows | None  # None if only the fused schedule is possible.
    weights: RowTerms
    sums: RowSums
    fused_gradients: Gradients
    weights_vjp: Any
    # Residuals hold only arrays, so the structure of these empty tuples carries static flags.
    perturbed: tuple[tuple[()] | None, ...]


def _apply_custom_vjp(
    operands: tuple[Rows, RowTerms], requested: Results, implementation: Implementation | None
) -> Results:
    rows = operands[0]
    class_axis_name = rows.class_axis_name
    operand_types = jax.tree.map(jax.typeof, get_differentiable_arrays(rows))
    no_gradients = jax.tree.map(lambda _: None, rows)

    @jax.custom_vjp
    def compute_terms(operands: tuple[Rows, RowTerms]) -> Results:
        return _evaluate(operands, requested, implementation)

    def run_forward(marked: Any) -> tuple[Results, _Residuals]:
        rows, weights = custom_vjp_primal_tree_values(marked)
        perturbed, perturbed_weights = jax.tree.map(
            lambda x: x.perturbed or None, (get_differentiable_arrays(marked[0]), marked[1])
        )
        has_loss = requested.total_loss or requested.row_losses
        is_fused = has_loss and _selection.prefers_fused_schedule(
            rows, perturbed, implementation, is_summed=bool(requested.total_loss)
        )
        may_be_general = not is_fused or any(requested.terms)
        term_fields = merge_flags(requested.terms, get_flags(weights))
        saves_sums = may_be_general and _has_residual_sums(rows)
        job = Job(
            rows,
            Outputs(
                term_fields,
                _formulas.get_residual_fields(term_fields) if saves_sums else RowSums(),
                perturbed if is_fused else Gradients(),
            ),
            weights if is_fused else RowTerms(),
        )
        terms, sums, gradients = _primitive.compute_outputs(job, implementation)

        def reduce(varied: RowTerms) -> Results:
            merged = RowTerms._make(
                old if new is None else new for new, old in zip(varied, weights, strict=True)
            )
            return _reduce_terms(rows, merged, terms, requested._replace(terms=RowTerms()))

        results, weights_vjp = jax.vjp(reduce, select_fields(perturbed_weights, weights))
        residuals = _Residuals(
            rows if may_be_general else None,
            weights if may_be_general else RowTerms(),
            sums,
            gradients,
            weights_vjp,
            tuple(flag and () for flag in perturbed),
        )
        return results._replace(terms=select_fields(requested.terms, terms)), residuals

    def run_backward(residuals: _Residuals, cotangents: Results) -> Any:
        of_losses = jax.tree.map(_instantiate_zeros, cotangents._replace(terms=RowTerms()))
        (of_weights,) = residuals.weights_vjp(of_losses)
        cotangents = jax.tree.map(
            lambda x: None if isinstance(x, SymbolicZero) or x.dtype == jax.dtypes.float0 else x,
            cotangents,
        )
        if class_axis_name is not None:
            cotangents = _sharding.cast_to_varying(
                jax.lax.psum(cotangents, class_axis_name),
                _class_axis.get_axis_names(class_axis_name),
            )
        perturbed = Gradients._make(None if flag is None else True for flag in residuals.perturbed)

        if not any(perturbed) or not jax.tree.leaves(cotangents):
            gradients = Gradients()
        elif jax.tree.leaves(residuals.fused_gradients) and not jax.tree.leaves(cotangents.terms):
            of_loss = _formulas.add_optional(cotangents.row_losses, cotangents.total_loss)
            gradients = jax.tree.map(
                functools.partial(_scale_gradient, of_loss), residuals.fused_gradients
            )
        else:
            gradients = _compute_general_gradients(residuals, cotangents, perturbed, implementation)
        gradients = jax.tree.map(
            _match_operand, gradients, select_fields(get_flags(gradients), operand_types)
        )
        return ((replace_differentiable_arrays(no_gradients, gradients), of_weights),)

    def run_backward_with_x64(*arguments: Any) -> Any:
        with _jax_internals.enable_x64_for(operand_types):
            return run_backward(*arguments)

    compute_terms.defvjp(run_forward, run_backward_with_x64, symbolic_zeros=True)
    return compute_terms(operands)


def _has_residual_sums(rows: Rows) -> bool:
    return rows.use_softmax and rows.teacher is None


def _instantiate_zeros(cotangent: Any) -> Array:
    is_zero = isinstance(cotangent, SymbolicZero)
    return jax.lax.full_like(cotangent.aval, 0) if is_zero else cotangent


def _scale_gradient(cotangent: Array, gradient: Array) -> Array:
    """Returns the product, which is 0 where either factor is, even if the other is NaN or inf."""
    gradient = _formulas.mask_nonfinite(gradient, cotangent != 0)
    return _formulas.multiply_no_nan(gradient.astype(cotangent.dtype), cotangent)


def _compute_general_gradients(
    residuals: _Residuals,
    cotangents: Results,
    requested: Gradients,
    implementation: Implementation | None,
) -> Gradients:
    rows = residuals.rows
    assert rows is not None
    of_loss = _formulas.add_optional(cotangents.row_losses, cotangents.total_loss)
    weights = (
        RowTerms()
        if of_loss is None
        else jax.tree.map(lambda weight: weight * of_loss, residuals.weights)
    )
    of_terms = RowTerms._make(map(_formulas.add_optional, weights, cotangents.terms))
    # Even an infinite cotangent must leave an ignored row's gradient at 0.
    of_terms = jax.tree.map(lambda x: jnp.where(rows.row_mask, x, 0), of_terms)
    sums = (
        select_fields(_formulas.get_residual_fields(of_terms), residuals.sums)
        if _has_residual_sums(rows)
        else RowSums()
    )
    job = Job(rows, Outputs(gradients=requested), of_terms, sums)
    return _primitive.compute_outputs(job, implementation).gradients


def _match_operand(gradient: Array, operand_type: Any) -> Array:
    """Sums the gradient over the examples that share the operand, and casts it."""
    shared_axes = [
        axis for axis, size in enumerate(operand_type.shape) if size != gradient.shape[axis]
    ]
    return (gradient.sum(shared_axes, keepdims=True) if shared_axes else gradient).astype(
        operand_type.dtype
    )


# `vmap` batches the backward rule of a `custom_vjp`, which would then hold one weight gradient per
# example even if they are only summed. This primitive lets `vmap` reach the operands first.


def _get_head_types(
    operands: tuple[Rows, RowTerms], requested: Results, _: Implementation | None
) -> Results:
    terms = types.get_output_types(
        Job(operands[0], Outputs(requested.terms._replace(logsumexp=True)))
    ).terms
    return Results(
        terms, terms.logsumexp, _jax_internals.update_type(terms.logsumexp, shape=(), spec=jax.P())
    )


def _batch_head(
    axis: _jax_internals.BatchAxis,
    dimensions: Sequence[int | None],
    operands: tuple[Rows, RowTerms],
    requested: Results,
    implementation: Implementation | None,
) -> Results:
    rows, weights = operands
    if axis.name in _class_axis.get_axis_names(rows.class_axis_name):
        apply = functools.partial(
            _apply_custom_vjp, requested=requested, implementation=implementation
        )
        in_axes = jax.tree.unflatten(jax.tree.structure(operands), dimensions)
        return jax.vmap(apply, (in_axes,), axis_name=axis.name, axis_size=axis.size)(operands)
    job = batching.stack_examples(axis, dimensions, Job(rows, Outputs(), weights))
    per_row = Results(requested.terms, row_losses=requested.row_losses or requested.total_loss)
    results = _bind_head((job.rows, job.cotangents), per_row, implementation)
    return results._replace(
        total_loss=requested.total_loss and jax.vmap(jnp.sum)(results.row_losses)
    )


_bind_head = _jax_internals.define_primitive(
    "linear_cross_entropy",
    _jax_internals.PrimitiveRules(
        get_types=_get_head_types,
        lower=lambda _context, *arguments: _evaluate(*arguments),
        evaluate_jvp=_apply_custom_vjp,
        batch=_batch_head,
        keeps_primal=False,
    ),
)
