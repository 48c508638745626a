"""Each case written with optax and `jax.nn`, or tokamax, without work that it does not need."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from benchmarks.case import SCALARS, Case
from benchmarks.inputs import IGNORE_INDEX, Arrays, get_weight_matrix
from benchmarks.objectives import Loss, combine_log_probs, compute_logits

Rounding = Literal["forward", "backward"] | None


def evaluate_optax(
    case: Case, arrays: Arrays, *, one_hot: bool = False, rounding: Rounding = None
) -> Loss:
    """Evaluates `case` on materialized logits.

    Args:
        one_hot: Multiply by one-hot targets, as optax documents, instead of gathering.
        rounding: For 16-bit inputs. "forward" is inaccurate: it rounds a projection's logits to 16
            bits, or computes an unfused loss in 16 bits. "backward" rounds only the gradient of
            the logits, as jax_ce does, so that the backward matmuls have 16-bit operands.
    """
    label, axis = arrays["label"], case.class_axis
    if case.labels == "column":
        label = label.squeeze(axis)
    if case.labels == "float":
        label = label.astype(jnp.int32)
    x = _compute_scaled_logits(case, arrays, rounding)
    row_weight = arrays.get("sample_weight")
    if case.ignored:
        is_valid = label != IGNORE_INDEX  # The inputs ignore all of a row's K indices or none.
        label = jnp.where(is_valid, label, 0)
        row_mask = is_valid.any(axis) if case.k else is_valid
        row_weight = row_mask if row_weight is None else row_weight * row_mask
    if row_weight is not None:
        row_weight = row_weight.astype(x.dtype)

    if case.function == "distillation":
        teacher_logits = _compute_scaled_logits(case, arrays, rounding, "teacher_")
        loss = _compute_distillation_loss(case, x, teacher_logits, label, one_hot)
        return _reduce_rows(case, loss, row_weight), ()
    if temperature := case.scalars.get("temperature"):
        x /= temperature
    if case.function == "log_probs":
        return _evaluate_log_probs(case, x, label, row_weight, one_hot)
    return _evaluate_cross_entropy(case, arrays, x, label, row_weight, one_hot)


def _project(case: Case, hidden: jax.Array, matrix: jax.Array, rounding: Rounding) -> jax.Array:
    matmul = functools.partial(jnp.matmul, precision=case.precision)
    if not case.is_half_precision or rounding == "forward":
        return matmul(hidden, matrix)
    if rounding is None:
        return matmul(hidden, matrix, preferred_element_type=jnp.float32)

    def compute_forward(*operands: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        return matmul(*operands, preferred_element_type=jnp.float32), operands

    def compute_backward(
        operands: tuple[jax.Array, ...], cotangent: jax.Array
    ) -> tuple[jax.Array, ...]:
        return jax.vjp(matmul, *operands)[1](cotangent.astype(operands[0].dtype))

    project = jax.custom_vjp(lambda left, right: compute_forward(left, right)[0])
    project.defvjp(compute_forward, compute_backward)
    return project(hidden, matrix)


def _compute_scaled_logits(
    case: Case, arrays: Arrays, rounding: Rounding, prefix: str = ""
) -> jax.Array:
    """Returns the logits after `num_classes`, `logit_scale` and `softcap`."""
    if case.is_fused:
        matrix = get_weight_matrix(case, arrays, f"{prefix}kernel")
        x = _project(case, arrays[f"{prefix}hidden"], matrix, rounding)
    else:
        x = compute_logits(case, arrays)
    if case.is_half_precision and (case.is_fused or rounding != "forward"):
        x = x.astype(jnp.float32)
    if f"{prefix}bias" in arrays:
        x += arrays[f"{prefix}bias"].astype(x.dtype)
    x = _remove_padding(case, x, case.class_axis)
    if scale := case.scalars.get(f"{prefix}logit_scale"):
        x *= scale
    if softcap := case.scalars.get(f"{prefix}softcap"):
        x = softcap * jnp.tanh(x / softcap)
    return x


def _remove_padding(case: Case, x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.slice_in_dim(x, 0, case.num_classes, axis=axis) if case.num_classes else x


def _compute_entropy(x: jax.Array, axis: int) -> jax.Array:
    log_probs = jax.nn.log_softmax(x, axis)
    return -(jnp.exp(log_probs) * log_probs).sum(axis)


def _compute_nll(x: jax.Array, label: jax.Array, one_hot: bool) -> jax.Array:
    if one_hot:
        return optax.softmax_cross_entropy(x, jax.nn.one_hot(label, x.shape[-1], dtype=x.dtype))
    return optax.softmax_cross_entropy_with_integer_labels(x, label)


def _evaluate_log_probs(
    case: Case, x: jax.Array, label: jax.Array, row_mask: jax.Array | None, one_hot: bool
) -> Loss:
    logsumexp = jax.nn.logsumexp(x, -1)
    if not case.k:
        log_probs = -_compute_nll(x, label, one_hot)
    elif one_hot:
        log_probs = -jnp.stack([_compute_nll(x, i, True) for i in jnp.unstack(label, axis=-1)], -1)
    else:
        log_probs = jnp.take_along_axis(x, label, -1) - logsumexp[..., None]
    fields = {"entropy": _compute_entropy(x, -1)} if "entropy" in case.options else {}
    fields["logsumexp"] = logsumexp
    if row_mask is not None:
        log_probs *= row_mask[..., None] if case.k else row_mask
        fields = {name: value * row_mask for name, value in fields.items()}
    return combine_log_probs(case, log_probs, fields)


def _compute_distillation_loss(
    case: Case, x: jax.Array, teacher_logits: jax.Array, label: jax.Array, one_hot: bool
) -> jax.Array:
    temperature = case.scalars.get("temperature")
    log_q, log_p = (
        jax.nn.log_softmax(z / temperature if temperature else z) for z in (x, teacher_logits)
    )
    compute_kl = optax.losses.kl_divergence_with_log_targets  # (a, b) gives KL(b || a).
    if case.divergence == "jsd":
        beta = case.scalars.get("beta", 0.5)
        log_m = jnp.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
        loss = beta * compute_kl(log_m, log_p) + (1 - beta) * compute_kl(log_m, log_q)
    elif case.divergence == "reverse_kl":
        loss = compute_kl(log_p, log_q)
    else:
        loss = compute_kl(log_q, log_p)
    if temperature:
        loss *= temperature**2
    if label_weight := case.scalars.get("label_weight"):
        loss = (1 - label_weight) * loss + label_weight * _compute_nll(x, label, one_hot)
    return loss


def _evaluate_cross_entropy(
    case: Case,
    arrays: Arrays,
    x: jax.Array,
    label: jax.Array,
    row_weight: jax.Array | None,
    one_hot: bool,
) -> Loss:
    """Gathered labels are smoothed in closed form, and dense targets by `optax.smooth_labels`."""
    axis, smoothing = case.class_axis, case.scalars.get("label_smoothing")
    has_softmax, has_stats = "probabilities" not in case.options, "stats" in case.options
    label_probabilities = arrays["label_probabilities"].astype(x.dtype) if case.k else None

    def compute_dense_loss(target: jax.Array) -> jax.Array:
        if has_softmax:
            return optax.softmax_cross_entropy(x, target, axis)
        return -(target * jnp.log(x)).sum(axis)

    if case.labels == "soft" or one_hot:
        encode = functools.partial(
            jax.nn.one_hot, num_classes=x.shape[axis], dtype=x.dtype, axis=axis
        )
        if case.labels == "soft":
            target = _remove_padding(case, label, axis).astype(x.dtype)
        elif case.k:
            entries = zip(
                jnp.unstack(label, axis=axis),
                jnp.split(label_probabilities, case.k, axis),
                strict=True,
            )
            target = functools.reduce(jnp.add, (encode(index) * p for index, p in entries))
        else:
            target = encode(label)
        smoothed = optax.smooth_labels(target, smoothing, axis=axis) if smoothing else target
        loss = compute_dense_loss(smoothed)
        nll = compute_dense_loss(target) if smoothing and has_stats else loss
    else:
        if case.k:
            gathered = jnp.take_along_axis(x, label, axis)
            log_probs = (
                gathered - jax.nn.logsumexp(x, axis, keepdims=True)
                if has_softmax
                else jnp.log(gathered)
            )
            nll = -(label_probabilities * log_probs).sum(axis)
        elif has_softmax:
            nll = optax.softmax_cross_entropy_with_integer_labels(x, label, axis)
        else:
            nll = -jnp.log(jnp.take_along_axis(x, jnp.expand_dims(label, axis), axis).squeeze(axis))
        loss = nll
        if smoothing and has_softmax:
            loss = (1 - smoothing) * nll + smoothing * (jax.nn.logsumexp(x, axis) - x.mean(axis))
        elif smoothing:
            loss = (1 - smoothing) * nll - smoothing * jnp.log(x).mean(axis)
    z_loss = None
    if "z_loss" in case.options:
        z_loss = SCALARS["z_loss"] * jax.nn.logsumexp(x, axis) ** 2
        loss += z_loss

    sample_weight = row_weight
    if "weight" in arrays:
        weight = _remove_padding(case, arrays["weight"], 0).astype(x.dtype)
        if case.labels == "soft":
            class_weight = jnp.moveaxis(target, axis, -1) @ weight
        else:
            class_weight = (
                (label_probabilities * weight[label]).sum(axis) if case.k else weight[label]
            )
        if smoothing:
            class_weight = (1 - smoothing) * class_weight + smoothing * weight.mean()
        row_weight = class_weight if row_weight is None else row_weight * class_weight
    loss = _reduce_rows(case, loss, row_weight)
    if not has_stats:
        return loss, ()

    # Every field of `CrossEntropyStats`, in its order.
    if case.labels == "soft":
        top_label = target.argmax(axis, keepdims=True)
    elif case.k:
        top_label = jnp.take_along_axis(
            label, label_probabilities.argmax(axis, keepdims=True), axis
        )
    else:
        top_label = jnp.expand_dims(label, axis)

    def mask_ignored(value: jax.Array, fill_value: int = 0) -> jax.Array:
        if sample_weight is None:
            return value
        return jnp.where(sample_weight != 0, value, fill_value)

    return loss, (
        mask_ignored(jax.nn.logsumexp(x, axis)),
        mask_ignored(x.argmax(axis), -1),
        mask_ignored(nll),
        jnp.zeros_like(loss) if z_loss is None else _reduce_rows(case, z_loss, row_weight),
        jnp.asarray(nll.size, x.dtype) if row_weight is None else row_weight.sum(),
        mask_ignored(_compute_entropy(x, axis)),
        mask_ignored((x > jnp.take_along_axis(x, top_label, axis)).sum(axis), x.shape[axis]),
    )


def _reduce_rows(case: Case, loss: jax.Array, row_weight: jax.Array | None) -> jax.Array:
    """Multiplies `loss` by `row_weight`, if given, and applies `case.reduction`."""
    if row_weight is not None:
        loss *= row_weight
    if case.reduction != "mean":
        return loss.sum() if case.reduction == "sum" else loss
    if "normalizer" in case.options:
        return loss.sum() / SCALARS["normalizer"]
    return loss.mean() if row_weight is None else loss.sum() / jnp.maximum(row_weight.sum(), 1e-6)


def evaluate_tokamax(case: Case, arrays: Arrays) -> Loss:
    import tokamax

    hidden, label = arrays["hidden"].reshape(-1, case.hidden), arrays["label"].ravel()
    loss = functools.partial(
        tokamax.linear_softmax_cross_entropy_loss,
        hidden,
        label,
        arrays["kernel"],
        implementation="chunked_xla",
    )
    if case.ignored:  # It has no ignore_index; it accepts a label out of range.
        return _reduce_rows(
            case, loss(reduction="none"), (label != IGNORE_INDEX).astype(jnp.float32)
        ), ()
    return loss(reduction=case.reduction), ()
