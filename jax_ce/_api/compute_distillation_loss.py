"""Distillation from the operands of two output layers."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_ce import _weighting
from jax_ce._types import ArrayInput, AxisName, Divergence, Implementation, Reduction
from jax_ce._validation.arguments import validate_arguments
from jax_ce._validation.arrays import convert_to_array
from jax_ce._validation.distillation import validate_distillation
from jax_ce._validation.options import validate_options
from jax_ce._validation.projection import validate_projection


def compute_distillation_loss(
    hidden: ArrayInput,
    kernel: ArrayInput,
    teacher_hidden: ArrayInput,
    teacher_kernel: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    teacher_bias: ArrayInput | None = None,
    divergence: Divergence = "forward_kl",
    beta: ArrayLike = 0.5,
    temperature: ArrayLike | None = None,
    label: ArrayInput | None = None,
    label_weight: ArrayLike = 0.0,
    ignore_index: ArrayLike = -100,
    sample_weight: ArrayInput | None = None,
    normalizer: ArrayLike | None = None,
    reduction: Reduction = "mean",
    logit_scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    teacher_logit_scale: ArrayLike | None = None,
    teacher_softcap: ArrayLike | None = None,
    num_classes: int | None = None,
    class_axis_name: AxisName | None = None,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
    name: str | None = None,
) -> Array:
    """Computes the divergence between a student and a teacher, a chunk of rows at a time.

    With `p` the teacher's softmax and `q` the student's, both at `temperature` T, and
    `m = beta * p + (1 - beta) * q`::

        "forward_kl": d = KL(p || q)        "reverse_kl": d = KL(q || p)
        "jsd":        d = beta * KL(p || m) + (1 - beta) * KL(q || m)
        loss = (1 - label_weight) * T**2 * d + label_weight * nll

    Neither model's logits exist for more than one chunk. The teacher is a constant, and gets a
    gradient of 0. Arguments that are not listed here are those of `linear_cross_entropy`.

    Args:
        hidden: The input of the student's output layer, `[..., H]`.
        kernel: Its weight matrix, `[H, C]`.
        teacher_hidden: The input of the teacher's output layer. Its last axis may differ from H.
        teacher_kernel: Its weight matrix, with the same C classes.
        teacher_bias: Its bias, `[C]`.
        divergence: `"forward_kl"`, `"reverse_kl"` or `"jsd"`. Static.
        beta: The teacher's weight in the mixture of `"jsd"`, between 0 and 1.
        temperature: Divides both models' logits in the divergence, but not in `nll`.
        label: Class indices `[...]`, for `nll` or only to mark ignored rows.
        label_weight: The weight of `nll`, in `[0, 1]`.
        teacher_logit_scale: The teacher's `logit_scale`.
        teacher_softcap: The teacher's `softcap`.

    Returns:
        The loss, in float64 if a student's operand is float64 and in float32 otherwise. With
        `"none"` it has shape `[...]`, or that of `label`.

    Raises:
        ValueError: For a wrong shape or option, or a concrete value out of range. A traced value
            out of range makes the loss and its gradient NaN.
        TypeError: For a wrong type or dtype.

    Examples:
        >>> import jax_ce
        >>> hidden, kernel = [[1.0]], [[0.0, 0.0, 0.0]]
        >>> teacher_hidden, teacher_kernel = [[1.0, 1.0]], [[1.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
        >>> loss = jax_ce.compute_distillation_loss(hidden, kernel, teacher_hidden, teacher_kernel)
        >>> print(f"{loss:.4f}")
        0.2662
    """
    hidden, projection = validate_projection(hidden, kernel, bias, chunk_size, precision)
    distillation = validate_distillation(
        hidden,
        projection,
        (teacher_hidden, teacher_kernel, teacher_bias),
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        divergence=divergence,
        beta=beta,
        has_label=label is not None,
        label_weight=label_weight,
    )
    if label is None:  # A valid index in every row ignores none.
        label, ignore_index = _create_zero_labels(hidden.shape[:-1]), -100
    options = validate_options(
        ignore_index=ignore_index,
        reduction=reduction,
        name=name,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        num_classes=num_classes,
        class_axis_name=class_axis_name,
        implementation=implementation,
    )
    arguments = validate_arguments(
        hidden,
        convert_to_array("label", label),
        options,
        sample_weight=sample_weight,
        normalizer=normalizer,
        projection=projection,
    )
    return _weighting.compute_distillation_loss(arguments.replace(distillation=distillation))


def _create_zero_labels(shape: tuple[int, ...]) -> ArrayInput:
    """On the host if the shape is static, so that concrete `sample_weight` is still checked."""
    return (np if all(isinstance(size, int) for size in shape) else jnp).zeros(shape, np.int32)
