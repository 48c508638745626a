"""Each case written with jax_ce's public functions."""

from typing import Any

import jax_ce
from benchmarks.case import CHUNK_SIZE, Case
from benchmarks.inputs import Arrays, get_weight_matrix
from benchmarks.objectives import Loss, combine_log_probs, compute_logits


def evaluate_jax_ce(case: Case, arrays: Arrays, implementation: str | None = None) -> Loss:
    """Calls the function that `case.function` names."""
    label, sample_weight = arrays["label"], arrays.get("sample_weight")
    options: dict[str, Any] = dict(
        case.scalars, num_classes=case.num_classes, implementation=implementation
    )
    operands = ()
    if case.is_fused:
        operands = arrays["hidden"], get_weight_matrix(case, arrays)
        chunk_size = CHUNK_SIZE if "chunk_size" in case.options else None
        options.update(bias=arrays.get("bias"), chunk_size=chunk_size, precision=case.precision)
    if case.function == "log_probs":
        result = jax_ce.compute_log_probs(*operands, label, mask=sample_weight, **options)
        fields = {"entropy": result.entropy, "logsumexp": result.logsumexp}
        return combine_log_probs(case, result.log_probs, fields)

    options["reduction"] = case.reduction
    row_options = {"sample_weight": sample_weight, "normalizer": options.pop("normalizer", None)}
    if case.function == "distillation":
        loss = jax_ce.compute_distillation_loss(
            *operands,
            arrays["teacher_hidden"],
            get_weight_matrix(case, arrays, "teacher_kernel"),
            teacher_bias=arrays.get("teacher_bias"),
            divergence=case.divergence,
            label=label if case.ignored or "label_weight" in case.options else None,
            **options,
            **row_options,
        )
        return loss, ()

    if case.labels == "sparse":
        label = jax_ce.SparseLabel(label, arrays["label_probabilities"])
    has_stats = "stats" in case.options
    options.update(
        weight=arrays.get("weight"), soft_label=case.labels == "soft", return_stats=has_stats
    )
    if case.function == "head":
        result = jax_ce.linear_cross_entropy(*operands, label, **options, **row_options)
    else:
        logits = compute_logits(case, arrays)
        options.update(axis=case.class_axis, use_softmax="probabilities" not in case.options)
        if case.function == "module":
            result = jax_ce.CrossEntropyLoss(**options)(logits, label, **row_options)
        else:
            result = jax_ce.cross_entropy(logits, label, **options, **row_options)
    return result if has_stats else (result, ())
