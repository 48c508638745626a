"""The reference for `jax_ce.cross_entropy`."""

import functools
from typing import NamedTuple

import numpy as np

from .arrays import Result, add_by_name, multiply_no_nan, pad_classes, sum_classes, to_float64
from .softmax import Softmax
from .weighting import SampleWeight, reduce_rows


class _Target(NamedTuple):
    """A label of any form, with one number per class."""

    values: np.ndarray
    row_mask: np.ndarray
    loss_shape: tuple[int, ...]
    stats_shape: tuple[int, ...]
    one_hot: np.ndarray | None = None  # [..., K, C], for sparse labels.


def _build_target(label, probabilities, is_soft, shape, axis, class_count, ignore_index):
    row_shape = tuple(np.delete(shape, axis))
    if probabilities is not None:
        indices, probabilities = (np.moveaxis(v, axis, -1) for v in (label, probabilities))
        is_used = indices != ignore_index
        one_hot = (indices[..., None] == np.arange(class_count)) & is_used[..., None]
        values = np.where(one_hot, to_float64(probabilities)[..., None], 0.0).sum(-2)
        return _Target(values, is_used.any(-1, keepdims=True), row_shape, row_shape, one_hot)
    if is_soft:
        values = np.moveaxis(label, axis, -1)[..., :class_count]
        loss_shape = label.sum(axis, keepdims=True).shape
        return _Target(values, np.ones((*row_shape, 1), bool), loss_shape, row_shape)
    indices = label.reshape(*row_shape, 1)
    values = to_float64(indices == np.arange(class_count))
    return _Target(values, indices != ignore_index, label.shape, label.shape)


@np.errstate(all="ignore")
def cross_entropy(
    input,
    label,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    soft_label=False,
    axis=-1,
    use_softmax=True,
    label_smoothing=0.0,
    *,
    sample_weight=None,
    normalizer=None,
    z_loss=0.0,
    num_classes=None,
    label_probabilities=None,
    cotangent=1.0,
    stats_cotangents=None,
    **transform,
):
    """With `label_probabilities`, the label is `SparseLabel(label, label_probabilities)`."""
    input, label = to_float64(input), to_float64(label)
    smoothing, z_loss = to_float64(label_smoothing), to_float64(z_loss)
    is_sparse = label_probabilities is not None
    is_soft = not is_sparse and label.shape == input.shape and (soft_label or smoothing > 0)
    padded_count = input.shape[axis]
    class_count = num_classes or padded_count
    dense = _build_target(
        label, label_probabilities, is_soft, input.shape, axis, class_count, ignore_index
    )

    logits = np.moveaxis(input, axis, -1)
    sample = SampleWeight(sample_weight, input.ndim, axis)
    is_finite = np.isfinite(logits[..., :class_count].max(-1, keepdims=True))
    is_finite &= ~np.isnan(dense.values).any(-1, keepdims=True)
    row_mask = dense.row_mask & sample.get_row_mask(is_finite)
    stats_mask = row_mask & (sample.values != 0)
    softmax = Softmax(
        logits, row_mask, num_classes=class_count, use_softmax=use_softmax, **transform
    )
    logp, lse = softmax.log_probs, softmax.logsumexp

    target = np.where(row_mask, dense.values, 0.0)
    t = (1 - smoothing) * target + smoothing / class_count
    w = np.zeros(class_count) if weight is None else to_float64(weight)[:class_count]
    class_weight = 1.0 if weight is None else sum_classes(multiply_no_nan(t, w))
    row_weight = multiply_no_nan(sample.values * row_mask, class_weight)

    cotangents = {name: to_float64(value) for name, value in (stats_cotangents or {}).items()}
    reduce = functools.partial(
        reduce_rows,
        row_weight=row_weight,
        reduction=reduction,
        normalizer=normalizer,
        loss_shape=dense.loss_shape,
    )
    total = reduce(z_loss * lse**2 - sum_classes(multiply_no_nan(t, logp)), cotangent)
    z_part = reduce(z_loss * lse**2, cotangents.get("z_loss", 0.0))

    def mask_statistic(per_row, fill_value=0.0):
        return np.where(stats_mask, per_row, fill_value).reshape(dense.stats_shape)

    label_logit = np.take_along_axis(softmax.logits, target.argmax(-1, keepdims=True), -1)
    stats = {
        "logsumexp": mask_statistic(lse),
        "prediction": mask_statistic(softmax.logits.argmax(-1, keepdims=True), -1),
        "nll": mask_statistic(-sum_classes(multiply_no_nan(target, logp))),
        "entropy": mask_statistic(softmax.entropy),
        "label_rank": mask_statistic(sum_classes(softmax.logits > label_logit), class_count),
        "z_loss": z_part.loss,
        "total_weight": row_weight.sum(),
    }

    def get_row_cotangent(field):
        values = np.broadcast_to(cotangents.get(field, 0.0), dense.stats_shape)
        return np.where(stats_mask, values.reshape(lse.shape), 0.0)

    d_nll, d_total_weight = get_row_cotangent("nll"), cotangents.get("total_weight", 0.0)
    d_z_term = total.d_row_loss + z_part.d_row_loss
    d_z_term_size = np.abs(total.d_row_loss) + np.abs(z_part.d_row_loss)
    grads, sizes = softmax.compute_grads(
        -total.d_row_loss * t - d_nll * target,
        2 * z_loss * lse * d_z_term + get_row_cotangent("logsumexp"),
        get_row_cotangent("entropy"),
    )
    grads["input"] = np.moveaxis(grads["input"], -1, axis)

    d_r = (total.d_row_weight + z_part.d_row_weight + d_total_weight) * row_mask
    d_r_size = (total.d_row_weight_size + z_part.d_row_weight_size + abs(d_total_weight)) * row_mask
    neg_logp = np.where((t == 0) & np.isneginf(logp), 0.0, -logp)
    d_t_loss = multiply_no_nan(total.d_row_loss, neg_logp)
    d_t = d_t_loss + multiply_no_nan(sample.values * w, d_r)
    d_t_size = np.abs(d_t_loss) + np.abs(multiply_no_nan(sample.values * w, d_r_size))
    d_target = (1 - smoothing) * d_t + multiply_no_nan(d_nll, neg_logp)

    grads |= add_by_name(total.grads, z_part.grads) | sample.sum_grad(d_r * class_weight)
    sizes |= add_by_name(total.sizes, z_part.sizes) | sample.sum_grad(d_r_size * class_weight)
    grads["label_smoothing"] = (d_t * (1 / class_count - target)).sum()
    sizes["label_smoothing"] = (d_t_size * np.abs(1 / class_count - target)).sum()
    grads["z_loss"], sizes["z_loss"] = (d_z_term * lse**2).sum(), (d_z_term_size * lse**2).sum()
    sizes["loss"], sizes["stats.z_loss"] = total.loss_size, z_part.loss_size
    sizes["stats.total_weight"] = np.abs(row_weight).sum()
    if is_soft:
        grads["label"] = np.moveaxis(pad_classes(d_target, padded_count), -1, axis)
    if is_sparse:
        d_probabilities = np.where(dense.one_hot, d_target[..., None, :], 0.0).sum(-1)
        grads["label_probabilities"] = np.moveaxis(d_probabilities, -1, axis)
    if weight is not None:
        d_w = multiply_no_nan(sample.values * t, d_r).reshape(-1, class_count)
        d_w_size = np.abs(multiply_no_nan(sample.values * t, d_r_size)).reshape(-1, class_count)
        grads["weight"] = pad_classes(d_w.sum(0), padded_count)
        sizes["weight"] = pad_classes(d_w_size.sum(0), padded_count)
    return Result(total.loss, grads, stats, sizes)
