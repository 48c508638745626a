"""Abstract evaluation: the shapes, dtypes and shardings of the outputs."""

from typing import Any

import jax

from jax_ce import _formulas, _jax_internals, _sharding
from jax_ce._types import (
    Implementation,
    Job,
    Outputs,
    RowSums,
    RowTerms,
    get_differentiable_arrays,
    select_fields,
)


def get_output_types(job: Job, _: Implementation | None = None) -> Outputs:
    """The leaves of `job` and of the result are abstract values."""
    rows = job.rows

    def get_row_types[Fields: (RowTerms, RowSums)](requested: Fields) -> Fields:
        return type(requested)._make(
            None
            if dtype is None
            else _jax_internals.update_type(
                rows.indices if name in ("log_probs", "label_logits") else rows.row_mask,
                dtype=dtype,
                weak_type=False,
            )
            for name, dtype in _formulas.get_field_dtypes(requested, rows.dtype)._asdict().items()
        )

    gradients = jax.tree.map(
        lambda type, dtype: _jax_internals.update_type(type, dtype=dtype, weak_type=False),
        get_differentiable_arrays(rows),
        _formulas.get_gradient_dtypes(rows),
    )
    if rows.projection is not None and (rank := rows.projection.example_rank):

        def add_examples(type: Any) -> Any:
            spec = jax.P(*_sharding.get_spec(rows.input)[:rank], *_sharding.get_spec(type)[rank:])
            return _jax_internals.update_type(
                type, shape=(*rows.input.shape[:rank], *type.shape[rank:]), spec=spec
            )

        matrix, bias = jax.tree.map(add_examples, (gradients.weight_matrix, gradients.bias))
        gradients = gradients._replace(weight_matrix=matrix, bias=bias)
    requested = job.requested
    return Outputs(
        get_row_types(requested.terms),
        get_row_types(requested.sums),
        select_fields(requested.gradients, gradients),
    )
