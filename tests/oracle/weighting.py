"""Ignored rows, `sample_weight` and the reduction over rows, with their backward pass."""

from typing import NamedTuple

import numpy as np

from .arrays import multiply_no_nan, to_float64


class SampleWeight:
    """`sample_weight` as a per-row array, for logits of rank `ndim` with classes along `axis`."""

    def __init__(self, sample_weight, ndim, axis=-1):
        array = np.asarray(1 if sample_weight is None else sample_weight)
        self._shape, self._is_float = array.shape, array.dtype.kind not in "biu"
        self.values = to_float64(
            np.moveaxis(array, axis, -1) if array.ndim == ndim else array[..., None]
        )

    def get_row_mask(self, is_finite):
        """A float weight of 0 keeps a finite row, for the derivative with respect to it."""
        return (self.values != 0) | (is_finite & self._is_float)

    def sum_grad(self, per_row):
        """Returns `{"sample_weight": per_row}` summed over the broadcast axes; `{}` for a mask."""
        if not self._is_float:
            return {}
        shape = (1,) * (per_row.ndim - self.values.ndim) + self.values.shape
        axes = tuple(index for index, size in enumerate(shape) if size == 1)
        return {"sample_weight": per_row.sum(axes).reshape(self._shape)}


class Reduced(NamedTuple):
    """A reduced loss and its gradients. A `_size` field is as in `Result.sizes`."""

    loss: np.ndarray
    loss_size: np.ndarray
    d_row_loss: np.ndarray
    d_row_weight: np.ndarray
    d_row_weight_size: np.ndarray
    grads: dict[str, np.ndarray]
    sizes: dict[str, np.ndarray]


def reduce_rows(row_loss, cotangent, *, row_weight, reduction, normalizer, loss_shape):
    """Reduces `row_weight * row_loss`; `loss_shape` is the shape for `reduction="none"`."""
    terms, g = multiply_no_nan(row_weight, row_loss), to_float64(cotangent)
    if reduction == "none":
        loss = terms.reshape(loss_shape)
        loss_size, g = np.abs(loss), np.broadcast_to(g, loss_shape).reshape(terms.shape)
    else:
        scale = 1.0
        if reduction == "mean":
            denominator = row_weight.sum() if normalizer is None else to_float64(normalizer)
            scale = 0.0 if denominator == 0 else 1 / denominator
        loss, loss_size, g = scale * terms.sum(), abs(scale) * np.abs(terms).sum(), g * scale

    mean = loss if reduction == "mean" and normalizer is None else 0.0
    return Reduced(
        loss=loss,
        loss_size=loss_size,
        d_row_loss=g * row_weight,
        d_row_weight=g * (row_loss - mean),
        d_row_weight_size=np.abs(g) * (np.abs(row_loss) + np.abs(mean)),
        grads={} if normalizer is None else {"normalizer": -g * loss},
        sizes={} if normalizer is None else {"normalizer": np.abs(g * loss_size)},
    )
