"""Fine-tune distilgpt2 to summarise Python functions, without materializing the logits.

    python examples/finetune.py [--quick]

Trains the last block and the output layer, which starts as a copy of the token embedding.
"""

import functools
import json
import zlib
from collections.abc import Callable
from pathlib import Path

import docstrings
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import training
from gpt2 import Params
from jax import Array
from training import Batch

import jax_ce

MICRO_BATCH_COUNT = 2


def compute_fused_loss(hidden: Array, embedding: Array, labels: Array, normalizer: Array) -> Array:
    return jax_ce.linear_cross_entropy(hidden, embedding.T, labels, normalizer=normalizer)


def compute_unfused_loss(
    hidden: Array, embedding: Array, labels: Array, normalizer: Array
) -> Array:
    mask = labels != -100
    logits = hidden @ embedding.T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(mask, labels, 0))
    return jnp.sum(losses, where=mask) / normalizer


def accumulate_gradients(
    compute_head_loss: Callable[..., Array], params: Params, batch: Batch
) -> tuple[Array, Params]:
    """Returns the loss and gradient of `batch`, summed over its micro-batches."""
    # Micro-batches have unequal numbers of answer tokens. Dividing each by the whole batch's
    # count makes their sum the batch's mean, which a mean of their means would not be.
    normalizer = jnp.sum(batch["labels"] != -100)

    def compute_loss(params: Params, micro_batch: Batch) -> Array:
        hidden = gpt2.compute_hidden(params, micro_batch["features"])
        return compute_head_loss(hidden, params["embedding"], micro_batch["labels"], normalizer)

    def add_gradient(total: Params, micro_batch: Batch) -> tuple[Params, Array]:
        loss, grads = jax.value_and_grad(compute_loss)(params, micro_batch)
        return jax.tree.map(jnp.add, total, grads), loss

    micro_batches = jax.tree.map(lambda x: x.reshape(MICRO_BATCH_COUNT, -1, *x.shape[1:]), batch)
    grads, losses = jax.lax.scan(add_gradient, optax.tree.zeros_like(params), micro_batches)
    return losses.sum(), grads


@jax.jit
def compute_metrics(params: Params, batch: Batch) -> tuple[Array, Array]:
    """Returns the loss and the accuracy on the answer tokens."""
    hidden, labels = gpt2.compute_hidden(params, batch["features"]), batch["labels"]
    kernel = params["embedding"].T
    loss, stats = jax_ce.linear_cross_entropy(hidden, kernel, labels, return_stats=True)
    return loss, jnp.sum(stats.prediction == labels) / stats.total_weight


def create_batch(pretrained: Params, pairs: list[tuple[str, str]]) -> Batch:
    tokens, labels = docstrings.tokenize_pairs(pairs)
    # Each position predicts the next token.
    return {"features": gpt2.compute_features(pretrained, tokens[:, :-1]), "labels": labels[:, 1:]}


def check_first_loss(loss: Array, pairs: list[tuple[str, str]]) -> None:
    """Compares `loss` with the one that record_first_loss.py computed with transformers."""
    record = json.loads(Path(__file__).with_name("first_loss.json").read_text())
    expected = record["loss_by_text_checksum"].get(str(zlib.crc32(repr(pairs).encode())))
    if expected is None:
        print("first loss not checked: the text's checksum is unknown; run record_first_loss.py")
        return
    print(f"first loss: {loss:.5f}  transformers: {expected:.5f}")
    np.testing.assert_allclose(loss, expected, rtol=1e-3)  # A GPU multiplies float32 in tf32.


def main(step_count: int, batch_size: int, check_size: int, repeat_count: int) -> None:
    pretrained, pairs = gpt2.load_pretrained(), docstrings.load_pairs()
    params = gpt2.get_trainable_params(pretrained) | pretrained["wte"]
    loss, _ = compute_metrics(params, create_batch(pretrained, pairs[:check_size]))
    check_first_loss(loss, pairs[:check_size])

    groups = docstrings.split_batches(pairs, batch_size, limit=step_count + 1)
    *batches, held_out = (create_batch(pretrained, group) for group in groups)
    fused = jax.jit(functools.partial(accumulate_gradients, compute_fused_loss))
    unfused = jax.jit(functools.partial(accumulate_gradients, compute_unfused_loss))
    training.compare_with_unfused(fused, unfused, params, batches[0], repeat_count)

    trained = training.train_params(
        fused, params, lambda step, _: batches[step % len(batches)], step_count, 2e-4
    )
    for stage, stage_params in ("before", params), ("after", trained):
        loss, accuracy = compute_metrics(stage_params, held_out)
        print(f"held-out loss {stage}: {loss:.4f}  accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    if training.parse_quick_flag(__doc__):
        main(step_count=2, batch_size=4, check_size=4, repeat_count=1)
    else:
        main(step_count=8, batch_size=96, check_size=16, repeat_count=2)
