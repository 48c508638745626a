"""The JAX primitive that stands for a backend's outputs.

The platform and the device count are known only when a program is lowered, so the backend is
selected there. The primitive's rules give every backend `vmap`, sharding and second derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax_ce import _jax_internals
from jax_ce._primitive import batching, lowering, reference, types
from jax_ce._types import Implementation, Job, Outputs

_NAME = "cross_entropy_rows"


def compute_outputs(job: Job, implementation: Implementation | None) -> Outputs:
    """Returns what `job` requests. The terms and sums of ignored rows are 0."""
    return _bind((job.rows, job.cotangents, job.residuals), job.requested, implementation)


def is_backend_call(primitive: Any, *_types: Any, **_parameters: Any) -> bool:
    """A `jax.checkpoint` policy that saves only what a backend computed."""
    return bool(primitive.name == _NAME)


def _on_job(rule: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Adapts a rule on a `Job` to the operands of the primitive."""

    def apply(*arguments: Any) -> Outputs:
        *leading, (rows, cotangents, residuals), requested, implementation = arguments
        return rule(*leading, Job(rows, requested, cotangents, residuals), implementation)

    return apply


_bind = _jax_internals.define_primitive(
    _NAME,
    _jax_internals.PrimitiveRules(
        get_types=_on_job(types.get_output_types),
        lower=_on_job(lowering.lower),
        evaluate_jvp=_on_job(reference.evaluate),
        batch=_on_job(functools.partial(batching.batch, compute_outputs)),
        keeps_primal=True,
    ),
)
