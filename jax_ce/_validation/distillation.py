"""The teacher and the options that only distillation has."""

from typing import Any, get_args

import numpy as np

from jax_ce._types import DistillationArguments, Divergence, Projection
from jax_ce._validation.arrays import AnyArray
from jax_ce._validation.options import (
    drop_if_zero,
    validate_choice,
    validate_fraction,
    validate_positive_scalar,
    validate_scalar,
)
from jax_ce._validation.projection import validate_projection


def validate_distillation(
    hidden: AnyArray,
    projection: Projection,
    teacher_operands: tuple[Any, Any, Any],
    *,
    teacher_logit_scale: Any,
    teacher_softcap: Any,
    divergence: Any,
    beta: Any,
    has_label: bool,
    label_weight: Any,
) -> DistillationArguments:
    """`teacher_operands` are the teacher's hidden states, kernel and bias."""
    teacher_hidden, teacher_projection = validate_projection(
        *teacher_operands, projection.chunk_size, projection.precision, prefix="teacher_"
    )
    if teacher_hidden.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"teacher_hidden has shape {teacher_hidden.shape}, but hidden has {hidden.shape}: "
            "pass the same rows to both. Only the last axis may differ."
        )
    class_counts = [model.column_count for model in (teacher_projection, projection)]
    if class_counts[0] != class_counts[1]:
        raise ValueError(
            f"teacher_kernel has {class_counts[0]} classes, but kernel has {class_counts[1]}: the "
            "models must share a vocabulary. If only their padding differs, slice both to one size."
        )
    divergence = validate_choice("divergence", divergence, get_args(Divergence))
    beta = validate_scalar("beta", beta) if divergence == "jsd" else None
    if divergence == "jsd" and (
        beta is None or (isinstance(beta, np.ndarray) and not 0 < beta < 1)
    ):
        raise ValueError(
            f"beta={beta} is out of range: pass a number between 0 and 1, or for the limits, "
            "divergence='forward_kl' or 'reverse_kl'."
        )
    label_weight = drop_if_zero(validate_fraction("label_weight", label_weight))
    if label_weight is not None and not has_label:
        raise ValueError("label_weight weighs the loss on label: pass label, or drop label_weight.")
    return DistillationArguments(
        teacher_hidden=teacher_hidden,
        teacher_projection=teacher_projection,
        teacher_logit_scale=validate_positive_scalar("teacher_logit_scale", teacher_logit_scale),
        teacher_softcap=validate_positive_scalar("teacher_softcap", teacher_softcap),
        beta=beta,
        label_weight=label_weight,
        divergence=divergence,
    )
