"""Tolerances, and the comparison of an array with its reference."""

import ml_dtypes
import numpy as np

from .arrays import to_float64


def get_tolerance(dtype):
    """Returns the relative error that rounding explains in a result of this dtype.

    In float32 and float64, exp turns the rounding of a logit 16 below the maximum into 16 eps; the
    sums, log, tanh and scaling get three times as much again. A 16-bit result is computed in
    float32 and rounded at most twice, by half an eps each: when stored, and when scaled.
    """
    eps = float(ml_dtypes.finfo(dtype).eps)
    return 64 * eps if np.dtype(dtype).itemsize > 2 else eps + get_tolerance(np.float32)


def compute_relative_error(actual, expected):
    """Returns the norm of the difference over the norm of the reference."""
    actual, expected = to_float64(actual), to_float64(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(actual, expected, *, rtol=None, size=None, name="result"):
    """Asserts the same shape, the same inf and NaN entries, and a small error in the others.

    Args:
      actual: the array under test.
      expected: the reference. Where all of it is 0, `actual` must be 0 too.
      rtol: the relative error allowed; by default `get_tolerance` of `actual`'s dtype.
      size: what the error is relative to, if not `expected`; see `Result.sizes`.
      name: the name of the array in the failure message.
    """
    dtype = np.asarray(actual).dtype
    rtol = get_tolerance(dtype) if rtol is None else rtol
    actual, expected = to_float64(actual), to_float64(expected)
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"

    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=name)
    size = expected if size is None else np.broadcast_to(size, expected.shape)
    error, norm = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(size[finite])
    # Below its normal range a dtype rounds to a fixed step, which float16 gradients do reach.
    step = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    allowed = rtol * norm + step * np.sqrt(np.count_nonzero(expected))
    assert error <= allowed, f"{name} has error {error:.3g} > {allowed:.3g} at norm {norm:.3g}"
