"""The per-row weights and masks."""

from typing import Any

import numpy as np

from jax_ce._validation.arrays import AnyArray, Shape, convert_to_array, get_concrete_value
from jax_ce._validation.layout import LogitsLayout


def validate_sample_weight(
    name: str, value: Any, layout: LogitsLayout
) -> tuple[AnyArray | None, Shape]:
    """Returns the array, and the shape in which it broadcasts against the logits.

    The dtype is kept, because only a float weight can have a derivative.
    """
    if value is None:
        return None, ()
    array = convert_to_array(name, value)
    shape = array.shape
    if shape == () or _can_broadcast(shape, layout.replace_class_axis(1)):
        return array, shape
    if len(shape) == len(layout.shape) and shape[-1] == 1:
        shape = shape[:-1]
    if not _can_broadcast(shape, layout.row_shape):
        raise ValueError(
            f"{name} has shape {array.shape}: pass one entry per row, shape {layout.row_shape}, "
            "with size 1 along any axis that should broadcast."
        )
    index = len(layout.shape) + layout.axis
    return array, (*shape[:index], 1, *shape[index:])


def _can_broadcast(shape: Shape, target_shape: Shape) -> bool:
    return len(shape) == len(target_shape) and all(
        size in (1, target_size) for size, target_size in zip(shape, target_shape, strict=True)
    )


def get_concrete_row_weights(sample_weight: AnyArray | None, shape: Shape) -> np.ndarray | None:
    """Returns weights that broadcast against the logits, or None if they are not concrete."""
    if sample_weight is None:
        return np.ones(())
    weights = get_concrete_value(sample_weight)
    return None if weights is None else weights.reshape(shape)


def check_mean_weights(row_weights: np.ndarray, row_mask: np.ndarray) -> None:
    """Raises if a row in `row_mask` has a negative weight, for a mean without `normalizer`."""
    is_negative = row_mask & (row_weights < 0)
    if is_negative.any():
        value = np.broadcast_to(row_weights, is_negative.shape)[is_negative].min()
        raise ValueError(
            f"sample_weight holds {value}, and negative weights can flip or cancel the mean's "
            "denominator: pass normalizer, or use reduction='sum'."
        )
