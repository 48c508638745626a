"""`return_stats=True`. The option grids compare its values with the oracle too."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_matches_reference,
    assert_stats_match,
    draw_labels,
    draw_normal,
    draw_uniform,
    f32,
)

from jax_ce import CrossEntropyStats, cross_entropy

pytestmark = pytest.mark.unoptimized

X = draw_normal(6, 5, scale=2)
Y = draw_labels(6, class_count=5, ignored=0.4)
OPTIONS = dict(weight=draw_uniform(5), label_smoothing=0.1, z_loss=0.01)


def test_stats_as_auxiliary_output(implementation):
    def loss_fn(x):
        return cross_entropy(x, Y, return_stats=True, implementation=implementation, **OPTIONS)

    grad, stats = jax.jit(jax.grad(loss_fn, has_aux=True))(X)
    expected = oracle.cross_entropy(X, Y, **OPTIONS)
    assert isinstance(stats, CrossEntropyStats)
    assert_stats_match(stats, expected)
    oracle.assert_close(grad, expected.grads["input"])


@pytest.mark.interpreted
def test_ignored_rows_hold_fixed_values(implementation):
    x = np.where(Y[:, None] == -100, f32(np.nan), X)
    assert_matches_reference(
        input=x, label=Y, return_stats=True, implementation=implementation, **OPTIONS
    )


@pytest.mark.interpreted
def test_prediction_is_the_first_of_equal_maxima(implementation):
    x = np.zeros((4, 5000), jnp.bfloat16)
    x[1, [4999, 2500]] = x[2, [2047, 2048]] = x[3, 4999] = 1
    assert_matches_reference(
        input=x, label=np.int32([1, 2, 3, 4]), return_stats=True, implementation=implementation
    )


@pytest.mark.interpreted
def test_prediction_uses_logits_before_softcap(implementation):
    arrays = dict(input=f32([[400, 500, 0], [1, 900, 901]]), label=np.int32([1, 2]))
    _, stats = cross_entropy(
        **arrays, softcap=5.0, return_stats=True, implementation=implementation
    )
    np.testing.assert_array_equal(stats.prediction, [1, 2])


def test_nll_stays_finite_when_smoothing_does_not(implementation):
    masked = dict(input=f32([[-np.inf, 1, 0]]), label=np.int32([1]), label_smoothing=0.1)
    assert_matches_reference(return_stats=True, implementation=implementation, **masked)


def test_statistics_are_not_traced_when_disabled():
    def trace_program(return_stats):
        return str(jax.make_jaxpr(lambda x: cross_entropy(x, Y, return_stats=return_stats))(X))

    assert len(trace_program(False)) < len(trace_program(True))
    assert "argmax" not in trace_program(False)
