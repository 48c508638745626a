"""Array conversion, and the shape checks that several arguments share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]

# A `jax.Array`, or a NumPy array: host data stays on the host, where its values can be checked.
AnyArray = jax.Array | Any


@functools.cache  # Uncached, these checks take much of an eager call's time.
def has_dtype_kind(dtype: jnp.dtype, *kinds: type) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in kinds)


def convert_to_array(name: str, value: Any) -> AnyArray:
    """Returns `value` as an array of real numbers."""
    if value is None:
        raise TypeError(f"{name} is None: pass an array of real numbers.")
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:  # A list of traced arrays.
            value = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is ragged: pad its rows to one length.") from error
    if not has_dtype_kind(value.dtype, jnp.floating, jnp.integer, bool):
        raise TypeError(f"{name} has dtype {value.dtype}: pass an array of real numbers.")
    return value


def convert_to_scalar(name: str, value: Any) -> AnyArray:
    """Returns `value` as an array of shape `()`."""
    array = convert_to_array(name, value)
    if array.shape != ():
        raise ValueError(f"{name} has shape {array.shape}: pass a scalar.")
    return array


def has_float_dtype(array: AnyArray) -> bool:
    return has_dtype_kind(array.dtype, jnp.floating)


def cast_to_float(array: AnyArray) -> AnyArray:
    return array if has_float_dtype(array) else array.astype(float)


def is_concrete(array: AnyArray) -> bool:
    """Returns whether this process can read the array's values."""
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def get_concrete_value(array: AnyArray) -> np.ndarray | None:
    """Returns the array's values on the host, or None if they are not concrete."""
    return np.asarray(array) if is_concrete(array) else None


def check_per_class_shape(name: str, array: AnyArray, column_count: int) -> None:
    if array.shape != (column_count,):
        raise ValueError(
            f"{name} has shape {array.shape}: pass one number per class on this device, padding "
            f"included, in shape ({column_count},)."
        )
