"""The layout of the logits: their class axis, their class count and the shapes of their rows."""

from typing import NamedTuple

from jax_ce import _class_axis
from jax_ce._types import AxisName
from jax_ce._validation.arrays import Shape


class LogitsLayout(NamedTuple):
    shape: Shape  # On this device, padding included.
    axis: int  # Negative, so that `vmap` does not move it.
    class_count: int  # Over all devices, without padding.

    @property
    def column_count(self) -> int:
        return self.shape[self.axis]

    @property
    def row_shape(self) -> Shape:
        return self.replace_class_axis()

    def replace_class_axis(self, *sizes: int) -> Shape:
        """Returns `shape` with `sizes` instead of the class axis."""
        index = len(self.shape) + self.axis
        return (*self.shape[:index], *sizes, *self.shape[index + 1 :])


def validate_layout(
    name: str,
    shape: Shape,
    axis: int,
    num_classes: int | None,
    class_axis_name: AxisName | None,
) -> LogitsLayout:
    """Returns the layout of logits of `shape`, which errors call `name`."""
    rank = len(shape)
    if rank == 0:
        raise ValueError(f"{name} is a scalar: pass an array with the classes along axis.")
    if not -rank <= axis < rank:
        raise ValueError(
            f"axis={axis} is out of range for {name} of shape {shape}: "
            f"pass the class axis, from {-rank} to {rank - 1}."
        )
    if shape[axis] == 0:
        raise ValueError(
            f"{name} of shape {shape} has no classes along axis {axis}: pass at least one."
        )
    padded_size = shape[axis] * _get_shard_count(class_axis_name)
    if num_classes is not None and num_classes > padded_size:
        scope = "" if class_axis_name is None else f" over class_axis_name={class_axis_name!r}"
        raise ValueError(
            f"num_classes={num_classes}, but {name} of shape {shape} has {padded_size} classes"
            f"{scope}: pass the class count without padding, from 1 to {padded_size}."
        )
    return LogitsLayout(shape, axis % rank - rank, num_classes or padded_size)


def _get_shard_count(class_axis_name: AxisName | None) -> int:
    try:
        return _class_axis.get_shard_count(class_axis_name)
    except NameError as error:
        raise ValueError(
            f"class_axis_name={class_axis_name!r} is not bound: pass the name of an axis of an "
            "enclosing shard_map, pmap or vmap. Under jit alone, sharded classes need no "
            "class_axis_name."
        ) from error
