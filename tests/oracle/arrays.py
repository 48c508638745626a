"""The result type and array helpers.

Inside the oracle the class axis is last, a per-row array has size 1 there, and `d_v` is the
derivative of the objective (see `Result.grads`) with respect to `v`.
"""

from typing import NamedTuple

import numpy as np


class Result(NamedTuple):
    """The expected outputs of a call.

    Attributes:
      loss: the loss, or `LogProbs.log_probs`.
      grads: by argument name, the gradient of the objective, which is `sum(cotangent * loss)` plus
        `sum(stats_cotangents[field] * stats[field])` for each given field.
      stats: the fields of `CrossEntropyStats`, or the other fields of `LogProbs`, by name.
      sizes: for each result above whose terms can cancel, the sum of the terms' magnitudes.
        Rounding errors are relative to that sum, not to the result.
    """

    loss: np.ndarray
    grads: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    sizes: dict[str, np.ndarray]


def to_float64(value):
    return np.asarray(value).astype(np.float64)


def multiply_no_nan(factor, value):
    """Returns `factor * value`, and 0 where `factor` is 0 even if `value` is inf or NaN."""
    return np.where(factor == 0, 0.0, factor * value)


def sum_classes(value):
    return value.sum(-1, keepdims=True)


def pad_classes(value, padded_count):
    """Appends zeros to the class axis, up to `padded_count`."""
    return np.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, padded_count - value.shape[-1])])


def add_by_name(*dictionaries):
    names = dict.fromkeys(name for dictionary in dictionaries for name in dictionary)
    return {name: sum(entry.get(name, 0.0) for entry in dictionaries) for name in names}
