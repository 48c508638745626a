"""The operands and the options of the output layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ce import _jax_internals
from jax_ce._types import Projection, get_accumulation_dtype
from jax_ce._validation.arrays import (
    AnyArray,
    cast_to_float,
    check_per_class_shape,
    convert_to_array,
    has_float_dtype,
)
from jax_ce._validation.options import validate_count


def validate_projection(
    hidden: Any, kernel: Any, bias: Any, chunk_size: Any, precision: Any, *, prefix: str = ""
) -> tuple[AnyArray, Projection]:
    """Returns `hidden` and its projection. Errors put `prefix` before each operand's name."""
    hidden = _convert_operand(f"{prefix}hidden", hidden)
    kernel = _convert_operand(f"{prefix}kernel", kernel)
    if hidden.ndim == 0:
        raise ValueError(f"{prefix}hidden is a scalar: pass an array of shape [..., H].")
    hidden_size = hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[0] != hidden_size:
        is_transposed = kernel.ndim == 2 and kernel.shape[1] == hidden_size
        advice = f": it looks like [C, H], so pass {prefix}kernel.T" if is_transposed else ""
        raise ValueError(
            f"{prefix}kernel has shape {kernel.shape}, but {prefix}hidden of shape {hidden.shape} "
            f"needs [H, C] with H = {hidden_size}{advice}."
        )
    if bias is not None:
        bias = _convert_operand(f"{prefix}bias", bias)
        check_per_class_shape(f"{prefix}bias", bias, kernel.shape[1])
    hidden, kernel, bias = _promote_operands(hidden, kernel, bias)
    # A transposed operand would be copied by each loop over rows, and saved by each step of a scan.
    embedding = _jax_internals.undo_transpose(kernel)
    return hidden, Projection(
        weight_matrix=kernel if embedding is None else embedding,
        bias=bias,
        chunk_size=validate_count("chunk_size", chunk_size),
        precision=resolve_precision(precision),
        is_transposed=embedding is not None,
        saves_residuals_per_step=_jax_internals.saves_residuals_per_step(),
    )


def _convert_operand(name: str, value: Any) -> AnyArray:
    operand = convert_to_array(name, value)
    if has_float_dtype(operand) and operand.dtype.itemsize < 2:
        raise TypeError(
            f"{name} has dtype {operand.dtype}, in which the gradients underflow to 0: "
            f"pass {name}.astype(jnp.bfloat16), multiplied by its scale if it has one."
        )
    return operand


def _is_strong_float(array: AnyArray) -> bool:
    return has_float_dtype(array) and not (isinstance(array, jax.Array) and array.weak_type)


def _promote_operands(
    hidden: AnyArray, kernel: AnyArray, bias: AnyArray | None
) -> tuple[AnyArray, AnyArray, AnyArray | None]:
    """Casts weakly typed and integer operands as `hidden @ kernel + bias` would."""
    strong_operands = [x for x in (hidden, kernel, bias) if x is not None and _is_strong_float(x)]
    if not strong_operands:
        return jax.tree.map(cast_to_float, (hidden, kernel, bias))

    def cast_operand(operand: AnyArray, dtype: jnp.dtype) -> AnyArray:
        if _is_strong_float(operand):
            return operand
        return operand.astype(jax.dtypes.canonicalize_dtype(dtype))

    # The bias is added to the matmul's accumulator, so it is not rounded to the operands' dtype.
    logits_dtype = get_accumulation_dtype(strong_operands)
    matmul_dtype = next((x.dtype for x in (hidden, kernel) if _is_strong_float(x)), logits_dtype)
    return (
        cast_operand(hidden, matmul_dtype),
        cast_operand(kernel, matmul_dtype),
        None if bias is None else cast_operand(bias, logits_dtype),
    )


def resolve_precision(precision: Any) -> lax.PrecisionLike:
    """Returns a hashable precision that does not depend on JAX's configuration.

    Backends are traced during lowering, after a `jax.default_matmul_precision` block has ended.
    """
    if precision is None:
        return jax.config.jax_default_matmul_precision or "default"
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return precision
    is_pair = isinstance(precision, list | tuple) and len(precision) == 2
    try:
        if is_pair:
            return lax.Precision(precision[0]), lax.Precision(precision[1])
        lax.Precision(precision)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"precision={precision!r} is unknown: pass 'default', 'high', 'highest', or another "
            "precision that jax.numpy.matmul accepts."
        ) from error
    return precision if isinstance(precision, str) else lax.Precision(precision)
