"""The Hopper backend: Mosaic GPU kernels that read the logits once and write the gradient once.

`program` is the arithmetic. `by_rows` and `by_columns` lay it out for a class axis that is last,
and for one that is not.
"""

import functools

import jax
import jax.numpy as jnp

from jax_ce._rowwise import views
from jax_ce._rowwise.mosaic_gpu import by_columns, by_rows
from jax_ce._rowwise.mosaic_gpu.program import THREAD_COUNT
from jax_ce._rowwise.mosaic_gpu.row_layout import MIN_COLUMN_COUNT
from jax_ce._types import Job, LoweringContext, Outputs, map_arrays


def compute(job: Job, context: LoweringContext) -> Outputs:
    """Launches the kernel that suits the job's shape."""
    rows = job.rows
    gradient_dtype = context.gradient_dtype or rows.input.dtype
    if rows.target is not None and rows.target.dtype not in (jnp.bfloat16, jnp.float16):
        job = job.replace_rows(target=rows.target.astype(jnp.float32))
    launch_by_rows = functools.partial(by_rows.launch, gradient_dtype=gradient_dtype)
    launch_by_columns = functools.partial(by_columns.launch, gradient_dtype=gradient_dtype)

    def launch_padded(job: Job) -> Outputs:
        row_count = job.rows.input.shape[1]
        padding = ((0, 0), (0, max(0, THREAD_COUNT - row_count)))
        outputs = launch_by_columns(map_arrays(job, lambda array: jnp.pad(array, padding)[None]))
        return jax.tree.map(lambda array: array[0, :, :row_count], outputs)

    if views.RowSizes.from_rows(rows).inner >= THREAD_COUNT:
        return views.compute_in_3d(launch_by_columns, job)
    if rows.column_count >= MIN_COLUMN_COUNT:
        return views.compute_in_2d(launch_by_rows, job, axis=-1)
    return views.compute_in_2d(launch_padded, job, axis=-2)
