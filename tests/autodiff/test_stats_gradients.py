"""First and second derivatives through the float fields of `CrossEntropyStats`."""

import jax
import numpy as np
import oracle
import pytest
from harness import (
    FLOAT_STATISTICS,
    assert_grads_match,
    assert_second_order_matches,
    call_function,
    compute_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_stats_cotangents,
    draw_uniform,
    f32,
)

from jax_ce import cross_entropy

pytestmark = pytest.mark.unoptimized

ROW_COUNT, PADDED_COUNT, CLASS_COUNT = 7, 6, 5
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT, ignored=0.3)
OPERANDS = {
    "logits": {"input": draw_normal(ROW_COUNT, PADDED_COUNT, scale=2)},
    "linear": draw_projection(ROW_COUNT, hidden_size=3, class_count=PADDED_COUNT),
}
STATIC_OPTIONS = {"logits": {}, "linear": {"chunk_size": 3}}
ROW_OPTIONS = dict(
    weight=draw_uniform(PADDED_COUNT),
    sample_weight=draw_uniform(ROW_COUNT, seed=1) * (np.arange(ROW_COUNT) != 1),
    z_loss=f32(0.05),
)


@pytest.mark.parametrize(
    "implementation, function",
    [("log_softmax", "logits"), ("xla", "linear"), ("mosaic_gpu", "logits")],
    indirect=["implementation"],
)
def test_each_statistic_alone_has_the_formulas_gradient(function, implementation):
    arrays = OPERANDS[function] | ROW_OPTIONS
    static = dict(label=LABEL, return_stats=True, implementation=implementation)
    static |= STATIC_OPTIONS[function]

    @jax.jit
    def compute_all_grads(arrays):
        def sum_field(arrays, field):
            return getattr(call_function(**arrays, **static)[1], field).sum()

        return {field: jax.grad(sum_field)(arrays, field) for field in FLOAT_STATISTICS}

    for field, grads in compute_all_grads(arrays).items():
        cotangents = dict(cotangent=0.0, stats_cotangents={field: 1.0})
        assert any(np.any(grad) for grad in grads.values()), field
        assert_grads_match(grads, compute_reference(**arrays, **static, **cotangents))


@pytest.mark.parametrize(
    "implementation, function, mode, is_soft, reduction",
    [
        (None, "linear", "forward", False, "mean"),
        (None, "logits", "reverse", True, "sum"),
        ("log_softmax", "logits", "forward", False, "mean"),
        ("mosaic_gpu", "logits", "forward", True, "mean"),
        ("mosaic_gpu", "linear", "reverse", False, "mean"),
    ],
    indirect=["implementation"],
)
def test_second_order_in_every_argument(function, mode, is_soft, reduction, implementation):
    assert_second_order_matches(
        mode=mode,
        label=draw_distributions(ROW_COUNT, PADDED_COUNT) if is_soft else LABEL,
        reduction=reduction,
        label_smoothing=f32(0.1),
        logit_scale=f32(0.8),
        softcap=f32(3),
        temperature=f32(1.4),
        num_classes=CLASS_COUNT,
        return_stats=True,
        stats_cotangents=draw_stats_cotangents(ROW_COUNT),
        implementation=implementation,
        **OPERANDS[function] | STATIC_OPTIONS[function] | ROW_OPTIONS,
    )


def test_second_order_of_entropy_with_a_masked_class_and_nan_in_an_ignored_row(implementation):
    assert_second_order_matches(
        input=f32([[2, -np.inf, 0, 1], [np.nan] * 4]),
        label=np.int32([0, -100]),
        temperature=f32(0.7),
        return_stats=True,
        stats_cotangents=draw_stats_cotangents(2),
        implementation=implementation,
    )


def test_forward_mode_through_statistics():
    input = OPERANDS["logits"]["input"]

    def sum_statistics(input):
        _, stats = cross_entropy(input, LABEL, return_stats=True, implementation="log_softmax")
        return (stats.entropy + stats.logsumexp + stats.nll).sum()

    cotangents = dict(entropy=1.0, logsumexp=1.0, nll=1.0)
    expected = oracle.cross_entropy(input, LABEL, cotangent=0.0, stats_cotangents=cotangents)
    oracle.assert_close(jax.jit(jax.jacfwd(sum_statistics))(input), expected.grads["input"])
