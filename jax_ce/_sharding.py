"""The partition spec of every array, on an `Explicit` mesh and inside `shard_map`."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ce import _jax_internals
from jax_ce._types import (
    Outputs,
    Projection,
    Rows,
    get_differentiable_arrays,
    map_arrays,
    select_fields,
)


def get_mesh_axes(entries: Any) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a partition spec, or in a sequence of entries."""
    return tuple(jax.tree.leaves(entries))


def get_spec(array: Any) -> tuple[Any, ...]:
    """Returns one entry for each axis of an array, or of an abstract value."""
    sharding = jax.typeof(array).sharding if isinstance(array, Array) else array.sharding
    entries = tuple(sharding.spec.partitions)
    return entries + (None,) * (array.ndim - len(entries))


def has_mesh(tree: Any) -> bool:
    return any(not jax.typeof(array).sharding.mesh.empty for array in jax.tree.leaves(tree))


def get_explicit_mesh(tree: Any) -> Any:
    """Returns the mesh of any array that is on one with `Explicit` axes, or None."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


class Partitioning(NamedTuple):
    """How one call's rows and classes are sharded."""

    row_entries: tuple[Any, ...]  # The spec of a per-row array.
    class_entry: Any
    axis: int

    @classmethod
    def infer(cls, input: Any, projection: Projection | None, axis: int) -> Self:
        """The rows follow `input`. The classes follow it or the weight matrix."""
        row_entries = list(get_spec(input))
        class_entry = row_entries[axis]
        if projection is not None:
            _, class_entry = projection.order_axes(*get_spec(projection.weight_matrix)[-2:])
        row_entries[axis] = None
        return cls(tuple(row_entries), class_entry, axis).remove_conflicts()

    def remove_conflicts(self) -> Self:
        row_axes = get_mesh_axes(self.row_entries)
        class_axes = tuple(axis for axis in get_mesh_axes(self.class_entry) if axis not in row_axes)
        return self._replace(class_entry=class_axes or None)

    @property
    def row_spec(self) -> PartitionSpec:
        return PartitionSpec(*self.row_entries)

    @property
    def logits_spec(self) -> PartitionSpec:
        entries = list(self.row_entries)
        entries[self.axis] = self.class_entry
        return PartitionSpec(*entries)

    def get_projection_specs(self, projection: Projection, is_gradient: bool = False) -> Any:
        def get_example_entries(array: Any) -> list[Any]:
            sizes = array.shape[: projection.example_rank]
            pairs = zip(self.row_entries, sizes, strict=False)
            return [entry if is_gradient or size != 1 else None for entry, size in pairs]

        matrix, bias = projection.weight_matrix, projection.bias
        return projection.replace(
            weight_matrix=PartitionSpec(
                *get_example_entries(matrix), *projection.order_axes(None, self.class_entry)
            ),
            bias=None
            if bias is None
            else PartitionSpec(*get_example_entries(bias), self.class_entry),
        )

    def get_row_array_specs[Tree](self, tree: Tree) -> Tree:
        return map_arrays(tree, lambda _: self.row_spec, self.get_projection_specs)

    def get_operand_specs(self, rows: Rows) -> Rows:
        return self.get_row_array_specs(rows).replace(
            input=self.row_spec if rows.projection else self.logits_spec,
            target=None if rows.target is None else self.logits_spec,
        )

    def get_output_specs(
        self, rows: Rows, requested: Outputs, partial_sum_axes: tuple[str, ...]
    ) -> Outputs:
        """The gradients of the projection have a leading axis of partial sums."""
        specs: Any = self.get_operand_specs(rows)
        gradients = get_differentiable_arrays(specs)
        if rows.projection is not None:
            projection = jax.tree.map(
                lambda spec: PartitionSpec(partial_sum_axes or None, *spec),
                self.get_projection_specs(rows.projection, is_gradient=True),
            )
            gradients = gradients._replace(
                weight_matrix=projection.weight_matrix, bias=projection.bias
            )
        terms, sums = self.get_row_array_specs((requested.terms, requested.sums))
        return Outputs(terms, sums, select_fields(requested.gradients, gradients))


def cast_to_varying[Tree](tree: Tree, axes: Iterable[str] = ()) -> Tree:
    """Inside `shard_map`, makes all arrays vary along `axes` and wherever any of them varies.

    Transposed, this sums a replicated operand's gradient once, outside the chunk loop.
    """
    manual_axes = frozenset(axes).intersection(jax.sharding.get_abstract_mesh().manual_axes)
    varying = manual_axes.union(*map(_jax_internals.get_varying_axes, jax.tree.leaves(tree)))

    def cast(array: Array) -> Array:
        missing = tuple(sorted(varying - _jax_internals.get_varying_axes(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def shard_like(array: Array, other: Array) -> Array:
    """On an `Auto` mesh, XLA shards a select's operands alike before it folds the select."""
    return jnp.where(True, array, other.astype(array.dtype))


def replicate_hidden_axis(projection: Projection, matrix: Array) -> Array:
    """On an `Auto` mesh, keeps the sharding of a weight matrix's H from reaching its producer."""
    mesh = jax.typeof(matrix).sharding.mesh
    if not mesh.auto_axes or mesh.explicit_axes:
        return matrix
    spec = PartitionSpec(*projection.order_axes(None, PartitionSpec.UNCONSTRAINED))
    return lax.with_sharding_constraint(matrix, NamedSharding(mesh, spec))


def shard_groups_like_rows[Tree](
    grouped: Tree, row_mask: Array, column_counts: tuple[int, ...]
) -> Tree:
    """Shards the groups of `[groups, rows, size]` arrays like the rows, on an `Auto` mesh.

    Flattening a batch whose sequence axis is sharded would shard the rows within each group, and
    sorting would then gather them. This moves whole groups instead, in an all-to-all.
    """
    mesh = jax.typeof(row_mask).sharding.mesh
    sizes = [mesh.shape[axis] for axis in mesh.auto_axes]
    row_axes = [axis for axis, size in enumerate(row_mask.shape) if size > 1]
    if len(row_axes) < 2 or not sizes or row_mask.size % math.prod(sizes):
        return grouped

    def get_template(axis: int, shape: list[int]) -> Array:
        """Returns an array of `shape` that is sharded like one axis of the rows."""
        along_axis = row_mask.any([other for other in range(row_mask.ndim) if other != axis])
        repeated = jnp.broadcast_to(along_axis[:, None], (len(along_axis), math.prod(shape)))
        return repeated.reshape(*shape, -1).any(-1)

    # The sequence axis is offered both alone, and on the mesh's last axis after the batch axis.
    last_axis_shape = [1] * (len(sizes) - 1) + sizes[-1:]
    both = get_template(row_axes[0], sizes) | get_template(row_axes[-1], last_axis_shape)
    template = (both.ravel() | get_template(row_axes[-1], sizes).ravel())[:, None, None]

    # XLA may shard only the groups and the classes.
    def constrain(array: Array, entries: tuple[Any, Any]) -> Array:
        spec = PartitionSpec(PartitionSpec.UNCONSTRAINED, *entries)
        return lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def shard_rows(array: Array) -> Array:
        class_entry = PartitionSpec.UNCONSTRAINED if array.shape[-1] in column_counts else None
        return shard_like(constrain(array, (None, class_entry)), template)

    def shard_projection(projection: Projection) -> Projection:
        entries = projection.order_axes(None, PartitionSpec.UNCONSTRAINED)
        return projection.replace(weight_matrix=constrain(projection.weight_matrix, entries))

    return map_arrays(grouped, shard_rows, shard_projection)
