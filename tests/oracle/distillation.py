"""The reference for `jax_ce.compute_distillation_loss`."""

import numpy as np

from .arrays import Result, add_by_name, multiply_no_nan, sum_classes, to_float64
from .linear import compute_logits, compute_projection_grads
from .softmax import Softmax
from .weighting import SampleWeight, reduce_rows


def _compute_kl(log_p, log_q):
    """Returns KL(p || q), summed from non-negative terms so that nothing cancels as q nears p."""
    p, q, log_ratio = np.exp(log_p), np.exp(log_q), log_q - log_p
    near_terms = p * (np.expm1(log_ratio) - log_ratio)
    far_terms = q - p - multiply_no_nan(p, log_ratio)
    return sum_classes(np.where(np.abs(log_ratio) < 1, near_terms, far_terms))


def _compute_kl_grad(log_p, log_q):
    """Returns the gradient of KL(p || q) with respect to the logits of p."""
    return multiply_no_nan(np.exp(log_p), log_p - log_q - _compute_kl(log_p, log_q))


def _compute_divergence(name, log_p, log_q, beta):
    """Returns it, its gradients for the logits of p and of q, and the two terms of d/d`beta`."""
    p, q = np.exp(log_p), np.exp(log_q)
    if name == "forward_kl":
        return _compute_kl(log_p, log_q), _compute_kl_grad(log_p, log_q), q - p, (0.0, 0.0)
    if name == "reverse_kl":
        return _compute_kl(log_q, log_p), p - q, _compute_kl_grad(log_q, log_p), (0.0, 0.0)
    # The mixture minimizes the sum, so the derivatives through it vanish.
    log_m = np.logaddexp(np.log(beta) + log_p, np.log1p(-beta) + log_q)
    kl_p, kl_q = _compute_kl(log_p, log_m), _compute_kl(log_q, log_m)
    grad_p, grad_q = _compute_kl_grad(log_p, log_m), _compute_kl_grad(log_q, log_m)
    return beta * kl_p + (1 - beta) * kl_q, beta * grad_p, (1 - beta) * grad_q, (kl_p, kl_q)


@np.errstate(all="ignore")
def compute_distillation_loss(
    hidden,
    kernel,
    teacher_hidden,
    teacher_kernel,
    *,
    bias=None,
    teacher_bias=None,
    divergence="forward_kl",
    beta=0.5,
    temperature=None,
    label=None,
    label_weight=0.0,
    ignore_index=-100,
    sample_weight=None,
    normalizer=None,
    reduction="mean",
    teacher_logit_scale=None,
    teacher_softcap=None,
    num_classes=None,
    cotangent=1.0,
    **transform,
):
    """The teacher's arguments are constants, and have no entry in `Result.grads`."""
    logits = compute_logits(hidden, kernel, bias)
    teacher_logits = compute_logits(teacher_hidden, teacher_kernel, teacher_bias)
    temperature = to_float64(1.0 if temperature is None else temperature)
    beta, label_weight = to_float64(beta), to_float64(label_weight)

    sample = SampleWeight(sample_weight, logits.ndim)
    row_maxima = [v[..., :num_classes].max(-1, keepdims=True) for v in (logits, teacher_logits)]
    row_mask = sample.get_row_mask(np.isfinite(row_maxima).all(0))
    indices = np.asarray(-1 if label is None else label)[..., None]
    if label is not None:
        row_mask = row_mask & (indices != ignore_index)

    shared = dict(row_mask=row_mask, num_classes=num_classes)
    teacher_transform = dict(logit_scale=teacher_logit_scale, softcap=teacher_softcap)
    teacher = Softmax(teacher_logits, temperature=temperature, **shared, **teacher_transform)
    student = Softmax(logits, temperature=temperature, **shared, **transform)
    untempered = Softmax(logits, **shared, **transform)

    value, teacher_grad, student_grad, (kl_p, kl_q) = _compute_divergence(
        divergence, teacher.log_probs, student.log_probs, beta
    )
    one_hot = to_float64(indices == np.arange(student.logits.shape[-1]))
    nll = -sum_classes(multiply_no_nan(one_hot, untempered.log_probs))
    factor = (1 - label_weight) * temperature**2
    total = reduce_rows(
        multiply_no_nan(factor, value) + multiply_no_nan(label_weight, nll),
        cotangent,
        row_weight=sample.values * row_mask,
        reduction=reduction,
        normalizer=normalizer,
        loss_shape=logits.shape[:-1],
    )

    d_row = total.d_row_loss
    parts = [
        student.compute_transform_grads(d_row * factor * student_grad),
        untempered.compute_grads(-d_row * label_weight * one_hot),
        # `temperature` also softens the teacher.
        [
            {"temperature": by_name["temperature"]}
            for by_name in teacher.compute_transform_grads(d_row * factor * teacher_grad)
        ],
        (total.grads, total.sizes),
        [sample.sum_grad(v * row_mask) for v in (total.d_row_weight, total.d_row_weight_size)],
    ]
    for name, derivative in [
        ("temperature", 2 * factor / temperature * value),
        ("label_weight", nll),
        ("label_weight", -(temperature**2) * value),
        ("beta", factor * kl_p),
        ("beta", -factor * kl_q),
    ]:
        terms = multiply_no_nan(d_row, derivative)
        parts.append(({name: terms.sum()}, {name: np.abs(terms).sum()}))
    grads, sizes = (add_by_name(*by_name) for by_name in zip(*parts, strict=True))
    grads = compute_projection_grads(grads, hidden, kernel, bias, num_classes)
    return Result(total.loss, grads, {}, sizes | {"loss": total.loss_size})
