"""Train distilgpt2's last block with direct preference optimization (DPO).

    python examples/dpo.py [--quick]

The preferences are programmatic: a function's summary is chosen over the same words shuffled. The
reference is the frozen pretrained model, so its log-probabilities are computed once.
"""

import random
from collections.abc import Callable

import docstrings
import gpt2
import jax
import numpy as np
import training
import unfused
from gpt2 import Params
from jax import Array
from training import Batch

import jax_ce

BETA = 0.1

type LogProbsFunction = Callable[..., jax_ce.LogProbs]


@jax.jit(static_argnums=0)
def compute_log_odds(compute_log_probs: LogProbsFunction, params: Params, batch: Batch) -> Array:
    """Returns `log p(chosen) - log p(rejected)` for each pair."""
    hidden = gpt2.compute_hidden(params, batch["features"])
    result = compute_log_probs(hidden, batch["embedding"].T, batch["labels"])
    chosen, rejected = result.log_probs.sum(axis=-1).reshape(2, -1)  # Ignored tokens add 0.
    return chosen - rejected


def compute_loss(compute_log_probs: LogProbsFunction, params: Params, batch: Batch) -> Array:
    margins = compute_log_odds(compute_log_probs, params, batch) - batch["reference_log_odds"]
    return -jax.nn.log_sigmoid(BETA * margins).mean()


def shuffle_words(text: str) -> str:
    words = text.split()
    random.Random(text).shuffle(words)
    return " " + " ".join(words)


def create_batch(pretrained: Params, chosen: list[tuple[str, str]]) -> Batch:
    """Returns the chosen sequences followed by the rejected ones."""
    rejected = [(prompt, shuffle_words(answer)) for prompt, answer in chosen]
    tokens, labels = docstrings.tokenize_pairs(chosen + rejected)
    features = gpt2.compute_features(pretrained, tokens[:, :-1])
    batch = {"features": features, "labels": labels[:, 1:]} | pretrained["wte"]
    reference = gpt2.get_trainable_params(pretrained)
    log_odds = compute_log_odds(jax_ce.compute_log_probs, reference, batch)
    return batch | {"reference_log_odds": log_odds}


def main(step_count: int, pair_count: int, repeat_count: int) -> None:
    pretrained = gpt2.load_pretrained()
    params = gpt2.get_trainable_params(pretrained)
    groups = docstrings.split_batches(docstrings.load_pairs(), pair_count, min(step_count + 1, 5))
    *batches, held_out = (create_batch(pretrained, group) for group in groups)

    fused = training.jit_gradient(compute_loss, jax_ce.compute_log_probs)
    baseline = training.jit_gradient(compute_loss, unfused.compute_log_probs)
    training.compare_with_unfused(fused, baseline, params, batches[0], repeat_count)

    params = training.train_params(
        fused, params, lambda step, _: batches[step % len(batches)], step_count, 1e-4
    )
    before = held_out.pop("reference_log_odds")
    after = compute_log_odds(jax_ce.compute_log_probs, params, held_out)
    for stage, log_odds in ("before", before), ("after", after):
        print(f"held-out log-odds of the chosen summary {stage}: {np.mean(log_odds):.2f}")


if __name__ == "__main__":
    if training.parse_quick_flag(__doc__):
        main(step_count=2, pair_count=1, repeat_count=1)
    else:
        main(step_count=8, pair_count=32, repeat_count=2)
