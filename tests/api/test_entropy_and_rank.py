"""`stats.entropy`, `stats.label_rank`, and the shapes of the per-row statistics."""

import jax
import numpy as np
import oracle
import pytest
from harness import assert_matches_reference, draw_distributions, draw_normal, f32

from jax_ce import cross_entropy

pytestmark = pytest.mark.unoptimized


def compute_stats(input, label, **options):
    return jax.jit(lambda *arrays: cross_entropy(*arrays, return_stats=True, **options)[1])(
        input, label
    )


@pytest.mark.interpreted
def test_entropy_of_uniform_masked_and_peaked_rows(implementation):
    input = f32([[1e8] * 4, [3, 3, -np.inf, -np.inf], [0, 200, 0, 0], [np.nan] * 4])
    stats = compute_stats(input, np.int32([0, 0, 0, -100]), implementation=implementation)
    oracle.assert_close(stats.entropy, [np.log(4), np.log(2), 0, 0])


@pytest.mark.interpreted
def test_label_rank_counts_strictly_larger_logits_before_softcap(implementation):
    input = f32([[1, 1, 1, 9], [400, 500, 600, 9], [-np.inf, 0, -np.inf, 9], [0, 1, 2, 9]])
    options = dict(softcap=5.0, num_classes=3, implementation=implementation)
    stats = compute_stats(input, np.int32([2, 0, 2, -100]), **options)
    np.testing.assert_array_equal(stats.label_rank, [0, 2, 1, 3])


def test_label_rank_of_a_soft_label_uses_the_first_largest_target(implementation):
    input, label = f32([[0, 1, 2], [0, 1, 2]]), f32([[0.2, 0.4, 0.4], [0.5, 0, 0.5]])
    stats = compute_stats(input, label, soft_label=True, implementation=implementation)
    np.testing.assert_array_equal(stats.label_rank, [1, 2])


def test_entropy_of_probabilities_with_a_zero():
    arrays = dict(input=f32([[0, 0.25, 0.75]]), label=np.int32([1]))
    assert_matches_reference(use_softmax=False, return_stats=True, **arrays)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_soft_label_statistics_have_no_class_axis(axis, implementation):
    input, label = draw_normal(3, 4, 5), draw_distributions(3, 4, 5, axis=axis)
    options = dict(soft_label=True, axis=axis, reduction="none", implementation=implementation)
    loss, stats = jax.eval_shape(lambda: cross_entropy(input, label, return_stats=True, **options))
    assert loss.shape == stats.z_loss.shape == input.sum(axis, keepdims=True).shape
    for field in ("logsumexp", "prediction", "nll", "entropy", "label_rank"):
        assert getattr(stats, field).shape == input.sum(axis).shape, field
