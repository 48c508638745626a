"""Runs a backend on another arrangement of a job's axes, and restores that of its results."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
from jax import Array

from jax_ce._types import Job, Rows, map_arrays


class RowSizes(NamedTuple):
    """The products of the sizes of the axes before and after the class axis."""

    outer: int
    inner: int

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        shape = rows.input.shape
        return cls(math.prod(shape[: rows.axis]), math.prod(shape[rows.axis :][1:]))


def compute_in_3d[Tree](compute: Callable[[Job], Tree], job: Job) -> Tree:
    """Calls `compute` on `[outer, classes, inner]` arrays, which needs no copy."""
    shape, axis = job.rows.input.shape, job.rows.axis
    outer, inner = RowSizes.from_rows(job.rows)
    view = map_arrays(job, lambda array: array.reshape(outer, -1, inner)).replace_rows(axis=-2)
    return jax.tree.map(
        lambda array: array.reshape(*shape[:axis], -1, *shape[axis:][1:]), compute(view)
    )


def compute_in_2d[Tree](compute: Callable[[Job], Tree], job: Job, axis: int) -> Tree:
    """Calls `compute` on `[rows, classes]` arrays if `axis` is -1, or `[classes, rows]` if -2."""
    outer, inner = RowSizes.from_rows(job.rows)

    def merge_rows(array: Array) -> Array:
        if axis == -1:
            return array.mT.reshape(outer * inner, -1)
        return array.swapaxes(0, 1).reshape(-1, outer * inner)

    def split_rows(array: Array) -> Array:
        if axis == -1:
            return array.reshape(outer, inner, -1).mT
        return array.reshape(-1, outer, inner).swapaxes(0, 1)

    def compute_transposed(view: Job) -> Tree:
        return jax.tree.map(
            split_rows, compute(map_arrays(view, merge_rows).replace_rows(axis=axis))
        )

    return compute_in_3d(compute_transposed, job)
