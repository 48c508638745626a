"""Which backend serves a call, and the thresholds behind that choice."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ce._linear import chunked
from jax_ce._linear import xla as linear_xla
from jax_ce._linear.chunked import ChunkTuning
from jax_ce._rowwise import driver, views, xla, xla_cpu
from jax_ce._types import (
    Backend,
    Gradients,
    Implementation,
    Job,
    LoweringContext,
    Rows,
    get_projection,
    has_static_shape,
)

# The kernels are the default only where they have passed their tests on hardware, such as "9.0".
_VERIFIED_COMPUTE_CAPABILITIES: tuple[str, ...] = ()

_SIMD_EXTENSIONS: Any = np.show_config("dicts").get("SIMD Extensions", {})
_CPU_TUNING = ChunkTuning(
    logit_count=2**20,
    min_row_count=512,
    min_multiplication_count=2**27,
    row_alignment=64,
    unchunked_logit_count=2**22,
    # Without AVX-512, an x86 CPU has no 16-bit float arithmetic.
    widens_half_precision="X86_V4" in _SIMD_EXTENSIONS.get("not found", ()),
)
# These two are estimates.
_ACCELERATOR_TUNING = ChunkTuning(2**27, 4096, 2**35, row_alignment=64, class_alignment=16)
_MATMUL_KERNEL_TUNING = ChunkTuning(
    2**28,
    4096,
    2**35,
    row_alignment=256,
    class_alignment=128,
    hidden_alignment=64,
    stores_logits=False,
)


def select_backend(
    job: Job, implementation: Implementation | None, context: LoweringContext
) -> Backend:
    """Returns the backend of one device's job."""
    rows = job.rows
    if implementation == "mosaic_gpu":
        _check_kernel_context(context)
    can_launch = context.platform == "cuda" and context.is_unpartitioned and not context.is_exported
    rowwise_backend: Backend = xla.compute
    if (
        (can_launch or implementation)
        and rows.row_mask.size
        and may_use_kernel(rows, implementation)
    ):
        from jax_ce._rowwise import mosaic_gpu  # Loads Pallas, which is slow to import.

        rowwise_backend = mosaic_gpu.compute
    if rows.projection is None:
        return functools.partial(
            xla_cpu.merge_row_axes, functools.partial(driver.compute, rowwise_backend)
        )
    if (can_launch or implementation) and _prefers_matmul_kernel(job, implementation):
        from jax_ce._linear import mosaic_gpu as linear_mosaic_gpu

        return functools.partial(chunked.compute, linear_mosaic_gpu.compute, _MATMUL_KERNEL_TUNING)
    tuning = _CPU_TUNING if context.platform == "cpu" else _ACCELERATOR_TUNING
    return functools.partial(
        chunked.compute, functools.partial(linear_xla.compute, rowwise_backend), tuning
    )


def _prefers_matmul_kernel(job: Job, implementation: Implementation | None) -> bool:
    """Returns whether the fused matmul kernel serves an output layer, and not the row kernel."""
    rows, projection, gradients = job.rows, get_projection(job.rows), job.requested.gradients
    # Smoothing under a cap is not a rank-one correction, so its gradient needs the row's sum first.
    needs_sum_first = (
        job.cotangents.mean_log_prob is not None and rows.transform.tanh_scale is not None
    )
    return (
        may_use_kernel(rows, implementation)
        and rows.input.dtype == projection.weight_matrix.dtype == jnp.bfloat16
        and rows.input.size > 0
        and rows.target is None
        and rows.teacher is None
        and not (projection.example_rank or gradients.scale or gradients.tanh_scale)
        and (job.has_residuals or not needs_sum_first)
    )


def may_use_kernel(rows: Rows, implementation: Implementation | None) -> bool:
    """Returns whether a kernel serves these rows, as far as is known before lowering."""
    if implementation is not None:
        return implementation == "mosaic_gpu"
    return _has_verified_gpu() and not get_unsupported_reason(rows) and _is_kernel_faster(rows)


def prefers_fused_schedule(
    rows: Rows, perturbed: Gradients, implementation: Implementation | None, is_summed: bool
) -> bool:
    """Returns whether the forward pass of a loss should also write the gradients."""
    if rows.projection is not None and is_summed:  # A loop would save one weight gradient per step.
        return not (perturbed.weight_matrix and rows.projection.saves_residuals_per_step)
    if rows.projection is not None:
        # A sum over rows cannot be scaled by each row's cotangent. Narrow logits are smaller than
        # the saved gradient of `hidden` would be.
        is_narrow = has_static_shape(rows) and chunked.has_narrow_logits(rows)
        return not (perturbed.weight_matrix or perturbed.bias or is_narrow)
    # A float16 gradient would underflow before a loss scale arrives in the cotangent.
    has_float16 = any(
        array.dtype == jnp.float16 for array in jax.tree.leaves((rows.input, rows.target))
    )
    is_scalable = is_summed and not has_float16
    return may_use_kernel(rows, implementation) and is_scalable and rows.class_axis_name is None


def check_implementation(rows: Rows, implementation: Implementation | None) -> None:
    if implementation == "mosaic_gpu" and (reason := get_unsupported_reason(rows)):
        raise ValueError(f"implementation='mosaic_gpu' {reason}: pass 'xla' or None.")


def get_unsupported_reason(rows: Rows) -> str | None:
    """Returns why the kernels cannot serve these rows, or None if they can."""
    if not rows.use_softmax:
        return "does not take use_softmax=False"
    if rows.input.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16) or rows.dtype != "float32":
        return "takes float32, bfloat16 and float16, but not float64 or float8"
    if not has_static_shape(rows):
        return "does not take symbolic shapes"
    return None


def _check_kernel_context(context: LoweringContext) -> None:
    if not context.is_unpartitioned:
        raise ValueError(
            "implementation='mosaic_gpu' needs to know each device's rows: shard them on an "
            "Explicit mesh or inside shard_map, or pass 'xla' or None."
        )
    if context.platform != "cuda":
        raise ValueError("implementation='mosaic_gpu' needs an NVIDIA GPU: pass 'xla' or None.")


def _has_verified_gpu() -> bool:
    return (
        getattr(jax.local_devices()[0], "compute_capability", None)
        in _VERIFIED_COMPUTE_CAPABILITIES
    )


def _is_kernel_faster(rows: Rows) -> bool:
    """An estimate: shorter rows leave most of a block's threads idle."""
    return views.RowSizes.from_rows(rows).inner == 1 and rows.column_count >= 2048
