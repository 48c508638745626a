"""The multiplications that `linear_cross_entropy` executes, counted at run time."""

import jax
import numpy as np
import pytest
from compiled_program import instrument_matmuls
from harness import draw_labels, draw_normal

from jax_ce import linear_cross_entropy

pytestmark = pytest.mark.unoptimized

ROW_COUNT, HIDDEN_SIZE, CLASS_COUNT, CHUNK_SIZE = 512, 6, 50, 128
OPERANDS = dict(
    hidden=draw_normal(ROW_COUNT, HIDDEN_SIZE), kernel=draw_normal(HIDDEN_SIZE, CLASS_COUNT, seed=1)
)
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT)


@pytest.fixture
def count_executed_matmuls(monkeypatch):
    """Runs a call, and returns its multiplications in units of one `hidden @ kernel`."""
    counts = instrument_matmuls(monkeypatch)

    def run_and_count(wrt, label=LABEL, **options):
        def loss_fn(changed):
            static = dict(chunk_size=CHUNK_SIZE, implementation="xla")
            return linear_cross_entropy(
                **OPERANDS | changed, label=label, **static, **options
            ).sum()

        step = jax.jit(jax.value_and_grad(loss_fn) if wrt else loss_fn)
        jax.block_until_ready(step({name: OPERANDS[name] for name in wrt}))
        return sum(counts) / (ROW_COUNT * HIDDEN_SIZE * CLASS_COUNT)

    return run_and_count


@pytest.mark.parametrize(
    "wrt, reduction, expected",
    [
        ([], "mean", 1),
        (["hidden"], "mean", 2),
        (["kernel"], "sum", 2),
        (["hidden", "kernel"], "mean", 3),
        (["hidden"], "none", 2),
        # The weight gradient needs each row's cotangent, so the logits are recomputed.
        (["hidden", "kernel"], "none", 4),
    ],
    ids=str,
)
def test_one_matmul_for_the_logits_and_one_per_gradient(
    wrt, reduction, expected, count_executed_matmuls
):
    assert count_executed_matmuls(wrt, reduction=reduction) == expected


@pytest.mark.parametrize("reduction, dense_count", [("mean", 3), ("none", 4)])
@pytest.mark.parametrize("masking", ["ignore_index", "mask", "zero_weight"])
def test_scattered_ignored_rows_cost_nothing(
    masking, reduction, dense_count, count_executed_matmuls
):
    row_mask = np.arange(ROW_COUNT) % 4 == 1
    options = {
        "ignore_index": dict(label=np.where(row_mask, LABEL, -100)),
        "mask": dict(sample_weight=row_mask),
        "zero_weight": dict(sample_weight=np.float32(row_mask)),
    }[masking]
    assert count_executed_matmuls(list(OPERANDS), reduction=reduction, **options) == dense_count / 4
