"""Checks the arguments of a loss against each other, and collects them."""

from typing import Any

import numpy as np

from jax_ce._types import Projection, SparseLabel, ValidatedArguments
from jax_ce._validation.arrays import cast_to_float, check_per_class_shape, convert_to_array
from jax_ce._validation.labels import (
    check_hard_label,
    check_index_axis,
    check_inferred_soft_label,
    infer_soft_label,
    validate_sparse_label,
)
from jax_ce._validation.layout import LogitsLayout, validate_layout
from jax_ce._validation.options import LossOptions, validate_normalizer
from jax_ce._validation.sample_weights import (
    check_mean_weights,
    get_concrete_row_weights,
    validate_sample_weight,
)


def validate_arguments(
    input: Any,
    label: Any,
    options: LossOptions,
    *,
    sample_weight: Any,
    normalizer: Any,
    projection: Projection | None = None,
    has_index_axis: bool = False,
    sample_weight_name: str = "sample_weight",
) -> ValidatedArguments:
    """Validates one call. With a `projection`, `input` is its hidden states.

    With `has_index_axis`, `label` holds several class indices per row, along the class axis.
    """
    input = cast_to_float(convert_to_array("input", input))
    name, shape = "input", input.shape
    if projection is not None:
        name, shape = "hidden @ kernel", (*shape[:-1], projection.column_count)
    layout = validate_layout(
        name, shape, options.axis, options.num_classes, options.class_axis_name
    )
    label_probabilities = None
    if isinstance(label, SparseLabel):
        label, label_probabilities = validate_sparse_label(label, layout)
        has_index_axis = True
    label = convert_to_array("label", label)
    if has_index_axis:
        check_index_axis("label", label.shape, layout)
    is_soft_label = not has_index_axis and infer_soft_label(
        label.shape,
        layout,
        soft_label=options.soft_label,
        is_smoothed=options.label_smoothing is not None,
    )
    if options.weight is not None:
        check_per_class_shape("weight", options.weight, layout.column_count)
    sample_weight, sample_weight_shape = validate_sample_weight(
        sample_weight_name, sample_weight, layout
    )
    arguments = ValidatedArguments(
        input=input,
        projection=projection,
        label=label,
        weight=options.weight,
        ignore_index=options.ignore_index,
        sample_weight=sample_weight,
        normalizer=validate_normalizer(normalizer, options.reduction),
        label_smoothing=options.label_smoothing,
        z_loss=options.z_loss,
        logit_scale=options.logit_scale,
        softcap=options.softcap,
        temperature=options.temperature,
        sample_weight_shape=sample_weight_shape,
        axis=layout.axis,
        class_count=layout.class_count,
        class_axis_name=options.class_axis_name,
        is_soft_label=is_soft_label,
        is_soft_label_inferred=is_soft_label and not options.soft_label,
        use_softmax=options.use_softmax,
        reduction=options.reduction,
        return_stats=options.return_stats,
        implementation=options.implementation,
        name=options.name,
        has_index_axis=has_index_axis,
        label_probabilities=label_probabilities,
    )
    _check_row_values(arguments, layout)
    return arguments


def _check_row_values(arguments: ValidatedArguments, layout: LogitsLayout) -> None:
    """Checks the concrete labels and weights of the rows that are known not to be ignored."""
    row_weights = get_concrete_row_weights(arguments.sample_weight, arguments.sample_weight_shape)
    if row_weights is None:
        return
    has_nonzero_weight = row_weights != 0
    row_mask: np.ndarray | None = has_nonzero_weight
    if arguments.is_soft_label_inferred:
        check_inferred_soft_label(arguments.label, layout, has_nonzero_weight)
    elif not arguments.is_soft_label:
        row_mask = check_hard_label(
            arguments.label,
            arguments.ignore_index,
            layout,
            has_nonzero_weight,
            arguments.has_index_axis,
        )
    is_weighted_mean = arguments.reduction == "mean" and arguments.sample_weight is not None
    if row_mask is not None and is_weighted_mean and arguments.normalizer is None:
        check_mean_weights(row_weights, row_mask)
