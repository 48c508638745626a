"""The projection, and the references for `linear_cross_entropy` and `compute_log_probs`."""

import math

import numpy as np

from .arrays import Result, to_float64
from .cross_entropy_loss import cross_entropy
from .softmax import Softmax


def compute_logits(hidden, kernel, bias):
    return to_float64(hidden) @ to_float64(kernel) + (0.0 if bias is None else to_float64(bias))


def compute_projection_grads(grads, hidden, kernel, bias, num_classes):
    """Returns `grads` with "input", the logits' gradient, replaced by those of the operands."""
    grads, hidden, kernel = dict(grads), to_float64(hidden), to_float64(kernel)
    row_count = math.prod(hidden.shape[:-1])
    d_logits = grads.pop("input").reshape(row_count, kernel.shape[1])
    # Padding columns of `kernel` and ignored rows of `hidden` may hold NaN.
    d_hidden = d_logits[:, :num_classes] @ kernel[:, :num_classes].T
    is_used = (d_logits != 0).any(-1)
    grads["hidden"] = d_hidden.reshape(hidden.shape)
    grads["kernel"] = hidden.reshape(row_count, kernel.shape[0])[is_used].T @ d_logits[is_used]
    if bias is not None:
        grads["bias"] = d_logits.sum(0)
    return grads


@np.errstate(all="ignore")
def linear_cross_entropy(hidden, kernel, label, *, bias=None, num_classes=None, **options):
    logits = compute_logits(hidden, kernel, bias)
    result = cross_entropy(logits, label, num_classes=num_classes, **options)
    grads = compute_projection_grads(result.grads, hidden, kernel, bias, num_classes)
    return result._replace(grads=grads)


@np.errstate(all="ignore")
def compute_log_probs(
    hidden,
    kernel,
    label,
    *,
    bias=None,
    ignore_index=-100,
    mask=None,
    num_classes=None,
    cotangent=1.0,
    stats_cotangents=None,
    **transform,
):
    logits, label = compute_logits(hidden, kernel, bias), np.asarray(label)
    row_shape = logits.shape[:-1]
    indices = label if label.ndim == logits.ndim else label[..., None]
    is_used = indices != ignore_index
    if mask is not None:
        is_used = is_used & (np.asarray(mask)[..., None] != 0)
    row_mask = is_used.any(-1, keepdims=True)
    softmax = Softmax(logits, row_mask, num_classes=num_classes, **transform)

    one_hot = (indices[..., None] == np.arange(softmax.logits.shape[-1])) & is_used[..., None]
    log_probs = np.where(one_hot, softmax.log_probs[..., None, :], 0.0).sum(-1)
    stats = {
        field: np.where(row_mask, getattr(softmax, field), 0.0)[..., 0]
        for field in ("entropy", "logsumexp")
    }

    def get_row_cotangent(field):
        values = np.broadcast_to(to_float64((stats_cotangents or {}).get(field, 0.0)), row_shape)
        return np.where(row_mask, values[..., None], 0.0)

    d_entries = np.broadcast_to(to_float64(cotangent), label.shape).reshape(indices.shape)
    grads, sizes = softmax.compute_grads(
        np.where(one_hot, d_entries[..., None], 0.0).sum(-2),
        get_row_cotangent("logsumexp"),
        get_row_cotangent("entropy"),
    )
    grads = compute_projection_grads(grads, hidden, kernel, bias, num_classes)
    log_probs = log_probs.reshape(label.shape)
    return Result(log_probs, grads, stats, sizes | {"loss": np.abs(log_probs)})
