"""Agreement with real Paddle, as recorded by paddle/record.py."""

import json
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
from harness import evaluate_with_grads, f32

from jax_ce import CrossEntropyLoss, cross_entropy

pytestmark = pytest.mark.unoptimized

RECORDING_DIRECTORY = Path(__file__).parent / "paddle"
RECORDED = json.loads((RECORDING_DIRECTORY / "recorded.json").read_text())
CALLS = [name for name in RECORDED if name != "paddle"]


def assert_agrees(call, loss, grad):
    # Paddle holds label_smoothing / C in float32, even for float64 input.
    rtol = oracle.get_tolerance(np.float32) if "label_smoothing" in call["options"] else None
    oracle.assert_close(loss, call["loss"], rtol=rtol, name="loss")
    oracle.assert_close(grad, call["grad"], rtol=rtol, name="gradient")


@pytest.mark.parametrize("name", CALLS)
def test_oracle_agrees(name):
    call = RECORDED[name]
    expected = oracle.cross_entropy(**call["arrays"], **call["options"])
    assert_agrees(call, expected.loss, expected.grads["input"])


# The oracle carries the other reductions over, without a compilation for each.
@pytest.mark.parametrize("name", [name for name in CALLS if name.endswith("mean")])
def test_default_agrees_in_float64(name):
    call = RECORDED[name]
    arrays = {key: np.array(value) for key, value in call["arrays"].items()}
    with jax.enable_x64(True):
        loss, _, grads = evaluate_with_grads(wrt=["input"], **arrays, **call["options"])
    assert loss.dtype == np.float64
    assert_agrees(call, loss, grads["input"])


@pytest.fixture(scope="module")
def printed_examples():
    with np.load(RECORDING_DIRECTORY / "printed_examples.npz") as arrays:
        return {k: f32(v) if v.dtype.kind == "f" else v for k, v in arrays.items()}


def test_printed_hard_labels(printed_examples, implementation):
    loss_fn = CrossEntropyLoss(
        printed_examples["hard_weight"], reduction="mean", implementation=implementation
    )
    oracle.assert_close(
        loss_fn(printed_examples["hard_input"], printed_examples["hard_label"]), 5.35419278
    )


def test_printed_soft_labels(printed_examples, implementation):
    input, label = printed_examples["soft_input"], printed_examples["soft_label"]
    loss = cross_entropy(input, label, soft_label=True, implementation=implementation)
    oracle.assert_close(loss, 1.12801195)


@pytest.mark.parametrize("one_hot", [False, True])
def test_printed_smoothing(printed_examples, one_hot, implementation):
    input, label = printed_examples["smoothed_input"], printed_examples["smoothed_label"]
    label = np.eye(3, dtype=np.float32)[label] if one_hot else label
    loss = cross_entropy(input, label, label_smoothing=0.4, implementation=implementation)
    oracle.assert_close(loss, 1.08317309)
