"""The logits of 16-bit operands come from the matmul's float32 accumulator."""

import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_matches_reference, draw_labels, draw_projection, evaluate_with_grads

from jax_ce import linear_cross_entropy

pytestmark = pytest.mark.usefixtures("half_precision_matmuls")


@pytest.mark.unoptimized
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_near_minus_100_are_not_rounded(dtype, implementation):
    # bfloat16 has a spacing of 0.5 there. Multiples of 1/8 make every float32 partial sum exact.
    operands = draw_projection(40, hidden_size=8, class_count=50)
    operands["hidden"][:, 0], operands["kernel"][0] = 10, -10
    operands = {k: (np.round(8 * v) / 8).astype(jnp.dtype(dtype)) for k, v in operands.items()}
    assert_matches_reference(
        label=draw_labels(40, class_count=50, ignored=0.2),
        chunk_size=16,
        return_stats=True,
        wrt=["kernel", "bias"],
        # One rounding of the logits' gradient, and one of the result.
        grad_rtol=2 * oracle.get_tolerance(jnp.dtype(dtype)),
        implementation=implementation,
        **operands,
    )


@pytest.fixture(scope="module")
def distilgpt2_head():
    """Returns bfloat16 `hidden` and `kernel` on real text, the labels, and float64 row losses."""
    for module in ("flax", "huggingface_hub", "safetensors", "tokenizers"):
        pytest.importorskip(module, reason=f"needs {module}: install the `examples` extra")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        gpt2, docstrings = map(importlib.import_module, ("gpt2", "docstrings"))

    params = gpt2.load_pretrained()
    tokens, _ = docstrings.tokenize_pairs(docstrings.load_pairs()[:1])
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        features = gpt2.compute_features(params, tokens[:, :-1])
        hidden = jax.jit(gpt2.compute_hidden)(gpt2.get_trainable_params(params), features)
    hidden = np.asarray(hidden).astype(jnp.bfloat16)
    kernel = np.asarray(params["wte"]["embedding"]).astype(jnp.bfloat16).T

    logits = hidden.astype(np.float64) @ kernel.astype(np.float64)
    assert np.median(logits) < -32  # Where the spacing of bfloat16 is at least 0.25.
    label = tokens[:, 1:]
    return hidden, kernel, label, oracle.cross_entropy(logits, label, reduction="none").loss


def test_distilgpt2_token_losses_match_float64_logits(distilgpt2_head, implementation):
    hidden, kernel, label, expected = distilgpt2_head
    loss_fn = functools.partial(
        linear_cross_entropy, reduction="none", implementation=implementation
    )
    np.testing.assert_allclose(jax.jit(loss_fn)(hidden, kernel, label), expected, rtol=0, atol=1e-3)


def test_distilgpt2_token_losses_match_in_a_training_step(distilgpt2_head):
    hidden, kernel, label, expected = distilgpt2_head
    _, (_, stats), _ = evaluate_with_grads(
        wrt=["hidden"], hidden=hidden, kernel=kernel, label=label, return_stats=True
    )
    np.testing.assert_allclose(stats.nll, expected, rtol=0, atol=1e-3)
