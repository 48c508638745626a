"""The compiled program computes only the outputs that the caller reads."""

import jax
import pytest
from compiled_program import compile_for_cpu, count_matmuls, make_spec
from harness import call_function

pytestmark = pytest.mark.unoptimized

ROW_COUNT, HIDDEN_SIZE, CLASS_COUNT = 256, 64, 1024
OPERANDS = {
    "logits": {"input": make_spec(ROW_COUNT, CLASS_COUNT)},
    "linear": {
        "hidden": make_spec(ROW_COUNT, HIDDEN_SIZE),
        "kernel": make_spec(HIDDEN_SIZE, CLASS_COUNT),
    },
}
ROW_FIELDS = ("logsumexp", "prediction", "nll", "entropy", "label_rank")


def compile_step(function, logged_fields, *, wrap=lambda loss_fn: loss_fn, **options):
    """Compiles the loss and its gradients; `logged_fields=None` means `return_stats=False`."""
    options |= {"chunk_size": 64} if function == "linear" else {}

    def loss_fn(operands, label):
        if logged_fields is None:
            return call_function(label=label, **operands, **options), []
        loss, stats = call_function(label=label, return_stats=True, **operands, **options)
        return loss, stats

    def step(operands, label):
        (loss, stats), grads = jax.value_and_grad(wrap(loss_fn), has_aux=True)(operands, label)
        return loss, grads, [getattr(stats, field) for field in logged_fields or ()]

    return compile_for_cpu(step, OPERANDS[function], make_spec(ROW_COUNT, dtype="int32"))


def get_costs(compiled):
    costs = compiled.cost_analysis()
    return {name: costs[name] for name in ("flops", "transcendentals", "bytes accessed")}


@pytest.mark.parametrize("implementation", [None, "log_softmax"])
@pytest.mark.parametrize("function", OPERANDS)
def test_unread_statistics_cost_nothing(function, implementation):
    baseline, unread, logged = (
        get_costs(compile_step(function, fields, implementation=implementation))
        for fields in (None, (), ROW_FIELDS)
    )
    for name, cost in unread.items():
        assert cost <= baseline[name], name
    assert logged["flops"] > baseline["flops"]  # The cost model does see the statistics.


def test_reading_nll_and_logsumexp_adds_no_pass_over_the_logits():
    baseline, logged = (
        get_costs(compile_step("logits", fields)) for fields in (None, ("nll", "logsumexp"))
    )
    for name, cost in logged.items():
        assert cost - baseline[name] < ROW_COUNT * CLASS_COUNT / 4, name


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_logged_statistics_keep_three_matmuls(reduction):
    assert count_matmuls(compile_step("linear", ROW_FIELDS, reduction=reduction)) == 3


def test_checkpoint_computes_the_gradients_once():
    # One matmul in the forward pass, and three in the recomputation.
    assert count_matmuls(compile_step("linear", ROW_FIELDS, wrap=jax.checkpoint)) <= 4


def test_differentiated_statistic_drops_the_fused_gradients():
    def add_entropy_bonus(loss_fn):
        def compute_objective(operands, label):
            loss, stats = loss_fn(operands, label)
            return loss - 0.01 * stats.entropy.mean(), stats

        return compute_objective

    assert count_matmuls(compile_step("linear", (), wrap=add_entropy_bonus)) <= 4
