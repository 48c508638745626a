"""The options whose validity does not depend on the logits or the labels."""

from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_ce._types import AxisName, Implementation, Reduction
from jax_ce._validation.arrays import (
    AnyArray,
    cast_to_float,
    convert_to_array,
    convert_to_scalar,
    get_concrete_value,
    has_dtype_kind,
)


class LossOptions(NamedTuple):
    """The validated options of a loss. An option that is off is None."""

    weight: AnyArray | None
    ignore_index: AnyArray
    reduction: Reduction
    soft_label: bool
    axis: int
    use_softmax: bool
    label_smoothing: AnyArray | None
    name: str | None
    z_loss: AnyArray | None
    logit_scale: AnyArray | None
    softcap: AnyArray | None
    temperature: AnyArray | None
    num_classes: int | None
    class_axis_name: AxisName | None
    return_stats: bool
    implementation: Implementation | None


def validate_options(
    *,
    weight: Any = None,
    ignore_index: Any,
    reduction: Any,
    soft_label: Any = False,
    axis: Any = -1,
    use_softmax: Any = True,
    label_smoothing: Any = 0.0,
    name: Any,
    z_loss: Any = 0.0,
    logit_scale: Any,
    softcap: Any,
    temperature: Any,
    num_classes: Any,
    class_axis_name: Any,
    return_stats: Any = False,
    implementation: Any,
) -> LossOptions:
    """Validates the options that the loss functions and `CrossEntropyLoss` share."""
    options = LossOptions(
        weight=_validate_class_weight(weight),
        ignore_index=validate_ignore_index(ignore_index),
        reduction=validate_choice("reduction", reduction, get_args(Reduction)),
        soft_label=validate_flag("soft_label", soft_label),
        axis=validate_integer("axis", axis),
        use_softmax=validate_flag("use_softmax", use_softmax),
        label_smoothing=drop_if_zero(validate_fraction("label_smoothing", label_smoothing)),
        name=validate_name(name),
        z_loss=drop_if_zero(validate_scalar("z_loss", z_loss)),
        logit_scale=validate_positive_scalar("logit_scale", logit_scale),
        softcap=validate_positive_scalar("softcap", softcap),
        temperature=validate_positive_scalar("temperature", temperature),
        num_classes=validate_count("num_classes", num_classes),
        class_axis_name=validate_class_axis_name(class_axis_name),
        return_stats=validate_flag("return_stats", return_stats),
        implementation=validate_implementation(implementation),
    )
    if not options.use_softmax:
        for option in ("z_loss", "logit_scale", "softcap", "temperature"):
            if getattr(options, option) is not None:
                raise ValueError(f"{option} needs logits: drop it, or pass use_softmax=True.")
    return options


def _check_static_type(name: str, value: Any, expected_type: Any, description: str) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but must be static: list it in jit's static_argnames.")
    if not isinstance(value, expected_type):
        raise TypeError(f"{name}={value!r}: pass {description}.")


def validate_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown: pass one of {choices}.")
    return value


def validate_implementation(value: Any) -> Implementation | None:
    return validate_choice("implementation", value, (*get_args(Implementation), None))


def validate_name(value: Any) -> str | None:
    _check_static_type("name", value, str | None, "a string")
    return value


def validate_flag(name: str, value: Any) -> bool:
    _check_static_type(name, value, int | np.bool_, "True or False")
    return bool(value)


def validate_integer(name: str, value: Any) -> int:
    _check_static_type(name, value, int | np.integer, "an int")
    if isinstance(value, bool):
        raise TypeError(f"{name}={value} is a bool: pass an int.")
    return int(value)


def validate_count(name: str, value: Any) -> int | None:
    """Returns a static integer above 0, or None."""
    if value is None:
        return None
    count = validate_integer(name, value)
    if count < 1:
        raise ValueError(f"{name}={count} is out of range: pass an int above 0, or None.")
    return count


def validate_class_axis_name(value: Any) -> AxisName | None:
    description = "an axis name, a tuple of distinct axis names, or None"
    _check_static_type("class_axis_name", value, str | tuple | None, description)
    if isinstance(value, tuple):
        for axis_name in value:
            _check_static_type("class_axis_name", axis_name, str, description)
        if not value or len(set(value)) < len(value):
            raise ValueError(f"class_axis_name={value!r}: pass {description}.")
    return value


def validate_scalar(name: str, value: Any) -> AnyArray | None:
    """Returns a float scalar, or None."""
    if value is None:
        return None
    scalar = convert_to_scalar(name, value)
    # The cast runs on the host if it can: under `jit`, it would turn a `jax.Array` into a tracer.
    concrete_value = get_concrete_value(scalar)
    return cast_to_float(scalar if concrete_value is None else concrete_value)


def validate_positive_scalar(name: str, value: Any) -> AnyArray | None:
    scalar = validate_scalar(name, value)
    if isinstance(scalar, np.ndarray) and not scalar > 0:
        raise ValueError(f"{name}={scalar} is out of range: pass a number above 0, or None.")
    return scalar


def validate_fraction(name: str, value: Any) -> AnyArray | None:
    scalar = validate_scalar(name, value)
    if isinstance(scalar, np.ndarray) and not 0 <= scalar <= 1:
        raise ValueError(f"{name}={scalar} is out of range: pass a number in [0, 1].")
    return scalar


def drop_if_zero(scalar: AnyArray | None) -> AnyArray | None:
    """Returns None for a validated scalar that is a concrete 0, so that its term is skipped."""
    return None if isinstance(scalar, np.ndarray) and scalar == 0 else scalar


def validate_normalizer(value: Any, reduction: Reduction) -> AnyArray | None:
    if value is None:
        return None
    normalizer = cast_to_float(convert_to_scalar("normalizer", value))
    if reduction != "mean":
        raise ValueError(
            f"normalizer is the denominator of a mean: drop it with reduction={reduction!r}, "
            "or pass reduction='mean'."
        )
    return normalizer


def validate_ignore_index(value: Any) -> AnyArray:
    if value is None:
        raise TypeError(
            "ignore_index=None: pass an integer. To ignore no row, keep the default of -100, "
            "which is not a class index."
        )
    index = convert_to_scalar("ignore_index", value)
    if not has_dtype_kind(index.dtype, jnp.integer):
        raise TypeError(f"ignore_index has dtype {index.dtype}: pass an integer.")
    if isinstance(index, jax.Array):
        return index
    for dtype in (np.int32, np.uint32, jax.dtypes.canonicalize_dtype(index.dtype)):
        if index.astype(dtype) == index:
            return index.astype(dtype)
    raise ValueError(f"ignore_index={index} needs 64 bits: pass a smaller one, or enable x64.")


def _validate_class_weight(value: Any) -> AnyArray | None:
    if value is None:
        return None
    weight = convert_to_array("weight", value)
    if weight.ndim != 1:
        raise ValueError(f"weight has shape {weight.shape}: pass one number per class, shape [C].")
    return weight
