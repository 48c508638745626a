"""Runs the calls in docs/migration.md, as they are written there."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from record_migration import (
    RECORDING,
    C,
    N,
    create_inputs,
    get_differentiated_names,
    parse_table_rows,
)

import jax_ce

pytestmark = pytest.mark.unoptimized

LIBRARIES = ("Paddle", "PyTorch", "optax")
ROWS = [
    (library, *row) for library in (*LIBRARIES, "TRL", "Liger") for row in parse_table_rows(library)
]
EQUAL = [pytest.param(*row, id=f"{row[0]}: {row[1]}") for row in ROWS if len(row) == 4]
DIFFERENT = [row for row in ROWS if len(row) != 4]


# TRL and Liger are not installed: these functions state their formulas, with their parameter names.
def compute_selected_log_probs(logits, index):
    indices = index.reshape(len(logits), -1)
    return jnp.take_along_axis(jax.nn.log_softmax(logits), indices, -1).reshape(index.shape)


def compute_entropy(logits):
    return jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1)


def compute_generalized_jsd(student_logits, teacher_logits, labels, beta=0.5, temperature=1.0):
    student, teacher = (jax.nn.softmax(x / temperature) for x in (student_logits, teacher_logits))
    mixture = beta * teacher + (1 - beta) * student
    weights = {0: (1, 0), 1: (0, 1)}.get(beta, (beta, 1 - beta))
    divergences = (x * jnp.log(x / mixture) for x in (teacher, student))
    total = sum(weight * value for weight, value in zip(weights, divergences, strict=True))
    return total.sum(-1).mean(where=labels != -100)


def create_liger_cross_entropy(lse_square_scale=0.0, softcap=None):
    def compute_loss(table, hidden, labels):
        logits = hidden @ table.T
        logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
        penalty = lse_square_scale * jax.nn.logsumexp(logits, -1) ** 2
        losses = penalty - compute_selected_log_probs(logits, labels.clip(0))
        return losses.mean(where=labels != -100)

    return compute_loss


def create_liger_jsd(weight_hard_loss=0.5, weight_soft_loss=0.5, **options):
    def compute_loss(hidden, table, teacher_hidden, teacher_table, labels):
        logits = hidden @ table.T, teacher_hidden @ teacher_table.T
        divergence = compute_generalized_jsd(*logits, labels, **options)
        nll = create_liger_cross_entropy()(table, hidden, labels)
        return weight_hard_loss * nll + weight_soft_loss * divergence

    return compute_loss


SCOPE = {
    "selective_log_softmax": compute_selected_log_probs,
    "entropy_from_logits": compute_entropy,
    "generalized_jsd_loss": compute_generalized_jsd,
    "LigerFusedLinearCrossEntropyLoss": create_liger_cross_entropy,
    "LigerFusedLinearJSDLoss": create_liger_jsd,
    "teacher_h": np.random.default_rng(0).standard_normal((N, 2), np.float32),
    "teacher_table": np.random.default_rng(1).standard_normal((C, 2), np.float32),
    "top_k": np.random.default_rng(2).integers(C, size=(N, 2), dtype=np.int32),
    "C": C,
    "jax": jax,
    "np": np,
    "optax": optax,
    "hard": optax.softmax_cross_entropy_with_integer_labels,
    "soft": optax.softmax_cross_entropy,
    **{name: getattr(jax_ce, name) for name in jax_ce.__all__},
}


def evaluate_call(call):
    """Returns a call's loss, and the gradients of its sum by name."""
    arrays = {name: jnp.asarray(value) for name, value in create_inputs().items()}

    @jax.jit
    def compute_results(operands):
        loss, pullback = jax.vjp(lambda varied: eval(call, SCOPE | arrays | varied), operands)
        return {"loss": loss, **pullback(jnp.ones_like(loss))[0]}

    return compute_results({name: arrays[name] for name in get_differentiated_names(call)})


def get_library_result(library, call):
    if library not in ("Paddle", "PyTorch"):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return evaluate_call(call)
    recorded = json.loads(RECORDING.read_text())
    key = f"{library}: {call}"
    assert key in recorded, f"run `python tests/compatibility/record_migration.py {library}`"
    return recorded[key]


@pytest.mark.parametrize(("library", "task", "theirs", "ours"), EQUAL)
def test_pair_agrees(library, task, theirs, ours):
    expected, actual = get_library_result(library, theirs), evaluate_call(ours)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == np.shape(value), name
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("library", "theirs", "their_value", "ours", "our_value"), DIFFERENT)
def test_difference_is_as_printed(library, theirs, their_value, ours, our_value):
    their_loss = float(get_library_result(library, theirs)["loss"])
    np.testing.assert_allclose(their_loss, float(their_value), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(evaluate_call(ours)["loss"], float(our_value), rtol=1e-6, atol=1e-6)


def test_every_table_is_found():
    expected = {(library, size) for library in LIBRARIES for size in (4, 5)}
    assert {(row[0], len(row)) for row in ROWS} == expected | {("TRL", 4), ("Liger", 4)}
