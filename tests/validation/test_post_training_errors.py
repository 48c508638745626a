"""Errors of `SparseLabel`, `compute_log_probs` and `compute_distillation_loss`."""

import jax
import numpy as np
import pytest

from jax_ce import SparseLabel, compute_distillation_loss, compute_log_probs, cross_entropy

pytestmark = pytest.mark.unoptimized
STUDENT = dict(hidden=np.ones((4, 3)), kernel=np.ones((3, 5)))
MODELS = STUDENT | dict(teacher_hidden=np.ones((4, 6)), teacher_kernel=np.ones((6, 5)))
LABEL = np.zeros(4, np.int32)


@pytest.mark.parametrize(
    "indices_shape, probabilities_shape, message",
    [
        ((4,), (4,), r"label.indices has shape \(4,\).*in shape \(4, K\)"),
        ((4, 0), (4, 0), "K >= 1"),
        ((4, 2), (4, 3), r"label.probabilities has shape \(4, 3\).*in shape \(4, 2\)"),
    ],
)
def test_sparse_label_shapes(indices_shape, probabilities_shape, message):
    label = SparseLabel(np.zeros(indices_shape, np.int32), np.ones(probabilities_shape))
    with pytest.raises(ValueError, match=message):
        cross_entropy(np.ones((4, 5)), label)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(label=np.zeros((3, 2), np.int32)), r"label has shape \(3, 2\).*\(4, K\)"),
        (dict(label=LABEL[:3]), r"label has shape \(3,\)"),
        (dict(label=LABEL, mask=np.ones(3)), r"mask has shape \(3,\)"),
        (dict(label=LABEL, temperature=0), "temperature=0.*above 0"),
    ],
)
def test_log_probs_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_log_probs(**STUDENT, **arguments)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(teacher_hidden=np.ones((3, 6))), "teacher_hidden has shape.*same rows"),
        (dict(teacher_kernel=np.ones((6, 4))), "teacher_kernel has 4 classes, but kernel has 5"),
        (dict(teacher_kernel=np.ones((5, 6))), "pass teacher_kernel.T"),
        (dict(teacher_bias=np.ones(4)), r"teacher_bias has shape \(4,\)"),
        (dict(divergence="kl"), "divergence='kl' is unknown"),
        (dict(divergence="jsd", beta=1), "beta=1.*between 0 and 1"),
        (dict(label_weight=0.5), "pass label, or drop label_weight"),
        (dict(label=LABEL, label_weight=2), r"label_weight=2.*\[0, 1\]"),
        (dict(teacher_softcap=-1), "teacher_softcap=-1"),
    ],
)
def test_distillation_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_distillation_loss(**MODELS | arguments)


def test_traced_beta_out_of_range_gives_nan():
    loss_fn = jax.jit(lambda beta: compute_distillation_loss(**MODELS, divergence="jsd", beta=beta))
    assert np.isfinite(loss_fn(0.5)) and np.isnan(loss_fn(1.0))
