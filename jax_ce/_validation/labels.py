"""The form of a label, and the checks of its concrete values."""

import jax
import numpy as np

from jax_ce._types import SparseLabel
from jax_ce._validation.arrays import (
    AnyArray,
    Shape,
    cast_to_float,
    convert_to_array,
    get_concrete_value,
    is_concrete,
)
from jax_ce._validation.layout import LogitsLayout

_BINARY_ADVICE = (
    "For binary classification with one logit per example, use a binary loss such as "
    "optax.sigmoid_binary_cross_entropy."
)


def infer_soft_label(
    label_shape: Shape, layout: LogitsLayout, *, soft_label: bool, is_smoothed: bool
) -> bool:
    """Returns whether the label is soft. With smoothing, its shape overrides `soft_label`."""
    hard_shapes = (layout.row_shape, layout.replace_class_axis(1), (*layout.row_shape, 1))
    has_hard_shape, has_soft_shape = label_shape in hard_shapes, label_shape == layout.shape
    if has_soft_shape and soft_label:
        return True
    if has_hard_shape and (is_smoothed or not soft_label):
        return False
    if has_soft_shape and is_smoothed:
        return True

    if has_soft_shape and len(label_shape) == 1:
        raise ValueError(
            f"label has input's shape {layout.shape}, which is a single row of "
            f"{layout.column_count} classes. {_BINARY_ADVICE} For one distribution over the "
            "classes, pass soft_label=True."
        )
    if has_soft_shape:
        raise ValueError(
            f"label has input's shape {layout.shape}: pass soft_label=True if it holds one "
            f"probability per class, or class indices of shape {layout.row_shape}."
        )
    if has_hard_shape:
        raise ValueError(
            f"label has shape {label_shape}, one class index per row, but soft labels have "
            f"input's shape {layout.shape}: pass soft_label=False."
        )
    raise ValueError(
        f"label has shape {label_shape}, but logits of shape {layout.shape} with classes along "
        f"axis {layout.axis} need class indices of shape {hard_shapes[0]} or {hard_shapes[1]}, or "
        f"soft labels of shape {layout.shape}.{_get_shape_advice(label_shape, layout)}"
    )


def validate_sparse_label(label: SparseLabel, layout: LogitsLayout) -> tuple[AnyArray, AnyArray]:
    indices = convert_to_array("label.indices", label.indices)
    probabilities = convert_to_array("label.probabilities", label.probabilities)
    check_index_axis("label.indices", indices.shape, layout)
    if probabilities.shape != indices.shape:
        raise ValueError(
            f"label.probabilities has shape {probabilities.shape}: pass one number per entry of "
            f"label.indices, in shape {indices.shape}."
        )
    return indices, cast_to_float(probabilities)


def check_index_axis(name: str, shape: Shape, layout: LogitsLayout) -> None:
    """Raises unless `shape` is that of the logits with K >= 1 entries along the class axis."""
    if len(shape) != len(layout.shape) or shape != layout.replace_class_axis(
        shape[layout.axis] or 1
    ):
        expected = str(layout.replace_class_axis(-1)).replace("-1", "K")
        raise ValueError(
            f"{name} has shape {shape}, but the logits have shape {layout.shape}: pass K >= 1 "
            f"class indices per row, in shape {expected}."
        )


def _get_shape_advice(label_shape: Shape, layout: LogitsLayout) -> str:
    """Returns a sentence on the likely cause of a wrong label shape, or an empty string."""
    shape = layout.shape
    if label_shape == (*shape, 1) and len(shape) == 1:
        return f" {_BINARY_ADVICE}"
    if label_shape[:-1] == shape:
        return " If the arguments are swapped, pass the logits first and label second."
    for axis in range(len(shape)):
        if label_shape == (*shape[:axis], *shape[axis + 1 :]):
            return f" If the classes lie along axis {axis}, pass axis={axis} to cross_entropy."
    for size in ((), (1,), (layout.column_count,)):
        expected_shape = layout.replace_class_axis(*size)
        if len(label_shape) != len(expected_shape) or (
            size and label_shape[layout.axis] != size[0]
        ):
            continue
        differences = [a - b for a, b in zip(label_shape, expected_shape, strict=True) if a != b]
        if differences in ([1], [-1]):
            return (
                " The lengths differ by one position: if the labels are shifted for next-token "
                "prediction, slice both arrays, as in logits[:, :-1] (or hidden[:, :-1]) and "
                "tokens[:, 1:]."
            )
    return ""


def _check_class_indices(
    indices: np.ndarray, ignore_index: int, class_count: int, row_mask: np.ndarray
) -> np.ndarray:
    """Raises for an invalid index in `row_mask`, and returns the mask of the indices that count."""
    is_integer = np.issubdtype(indices.dtype, np.integer)
    indices = indices if is_integer else indices.astype(np.float64)
    mask = row_mask & (indices != ignore_index)
    is_whole = is_integer or indices == np.round(indices)
    is_invalid = mask & ~((indices >= 0) & (indices < class_count) & is_whole)
    if is_invalid.any():
        value = np.broadcast_to(indices, is_invalid.shape)[is_invalid][0]
        advice = "fix the label, or pass it as ignore_index."
        if class_count == 1 and 0 < value <= 1:
            advice = f"the logits have a single class. {_BINARY_ADVICE}"
        elif 0 < value < 1:
            advice = "for probabilities, pass soft_label=True with one number per class."
        raise ValueError(
            f"label holds {value}, which is neither a whole class index in [0, {class_count}) "
            f"nor ignore_index={ignore_index}: {advice}"
        )
    return mask


def check_hard_label(
    label: AnyArray,
    ignore_index: AnyArray,
    layout: LogitsLayout,
    row_mask: np.ndarray,
    has_index_axis: bool,
) -> np.ndarray | None:
    """Returns `row_mask` without the ignored rows, or None if the label cannot be checked."""
    is_symbolic = not isinstance(layout.class_count, int)
    if is_symbolic or not (is_concrete(label) and is_concrete(ignore_index)):
        return None
    indices = np.asarray(label).reshape(
        label.shape if has_index_axis else layout.replace_class_axis(1)
    )
    mask = _check_class_indices(indices, int(ignore_index), layout.class_count, row_mask)
    return mask.any(layout.axis, keepdims=True)


def _is_probability(values: AnyArray) -> AnyArray:
    return (values >= 0) & (values <= 1)


@jax.jit
def _are_all_probabilities(values: jax.Array) -> jax.Array:
    return _is_probability(values).all()


def check_inferred_soft_label(label: AnyArray, layout: LogitsLayout, row_mask: np.ndarray) -> None:
    """Raises if a concrete label is outside `[0, 1]`, except in masked rows and padding."""
    if label.dtype == bool or not is_concrete(label):
        return
    # The label is as large as the logits, so an eager call reduces it on its device first.
    if isinstance(label, jax.Array) and get_concrete_value(_are_all_probabilities(label)):
        return
    values = np.asarray(label)
    with np.errstate(invalid="ignore"):  # bfloat16 warns when it compares NaN.
        is_invalid = row_mask & ~_is_probability(values)
    np.moveaxis(is_invalid, layout.axis, 0)[layout.class_count :] = False
    if is_invalid.any():
        raise ValueError(
            f"label holds {values[is_invalid][0]}, but with label_smoothing, a label in the "
            f"logits' shape {layout.shape} is a soft label and must lie in [0, 1]. If the "
            "arguments are swapped, pass the logits first. If label holds class indices, pass "
            f"them in shape {layout.row_shape}. For other targets, pass soft_label=True."
        )
