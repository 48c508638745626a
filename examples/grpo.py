"""Train distilgpt2's last block with group relative policy optimization (GRPO).

    python examples/grpo.py [--quick]

The model continues the first tokens of a function's summary. The reward is programmatic: the
number of distinct words of at least 6 letters, per sampled token.
"""

import re
from collections.abc import Callable

import docstrings
import gpt2
import jax.numpy as jnp
import numpy as np
import sampling
import training
import unfused
from gpt2 import Params
from jax import Array
from training import Batch

import jax_ce

PROMPT_LENGTH, GROUP_SIZE = 2, 8
ENTROPY_WEIGHT = 0.01


def compute_loss(
    compute_log_probs: Callable[..., jax_ce.LogProbs], params: Params, batch: Batch
) -> Array:
    """The policy gradient loss, minus an entropy bonus.

    Each batch is used for one update, so GRPO's probability ratio is 1 and is never clipped.
    """
    hidden = gpt2.compute_hidden(params, batch["features"])
    result = compute_log_probs(hidden, batch["embedding"].T, batch["labels"])
    objective = batch["advantages"][:, None] * result.log_probs + ENTROPY_WEIGHT * result.entropy
    return -objective.sum() / jnp.sum(batch["labels"] != -100)


def compute_reward(completion: np.ndarray) -> float:
    text = docstrings.load_tokenizer().decode(completion.tolist())
    return len(set(re.findall(r"\b[a-z]{6,}\b", text.lower()))) / len(completion)


def sample_batch(
    pretrained: Params, params: Params, prompts: np.ndarray, length: int, seed: int
) -> Batch:
    """Samples a group of completions per prompt, and standardizes the rewards in each group."""
    prompts, rng = prompts.repeat(GROUP_SIZE, axis=0), np.random.default_rng(seed)
    tokens, features = sampling.sample_completions(pretrained, params, prompts, length, rng)
    rewards = np.float32([compute_reward(row) for row in tokens[:, PROMPT_LENGTH:]])
    groups = rewards.reshape(-1, GROUP_SIZE)
    advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)
    tokens[:, :PROMPT_LENGTH] = -100
    return pretrained["wte"] | {
        "features": features,
        "labels": tokens[:, 1:],
        "rewards": rewards,
        "advantages": advantages.ravel(),
    }


def main(step_count: int, prompt_count: int, length: int, repeat_count: int) -> None:
    pretrained, tokenizer = gpt2.load_pretrained(), docstrings.load_tokenizer()
    params = gpt2.get_trainable_params(pretrained)
    encoded = (tokenizer.encode(answer).ids for _, answer in docstrings.load_pairs())
    prefixes = [tuple(ids[:PROMPT_LENGTH]) for ids in encoded if len(ids) >= PROMPT_LENGTH]
    groups = docstrings.split_batches(list(dict.fromkeys(prefixes)), prompt_count, step_count + 1)
    held_out, *prompts = np.int32(groups)
    first_batch = sample_batch(pretrained, params, prompts[0], length, seed=0)

    def get_batch(step: int, params: Params) -> Batch:
        if step == 0:
            return first_batch
        return sample_batch(pretrained, params, prompts[step % len(prompts)], length, seed=step)

    fused = training.jit_gradient(compute_loss, jax_ce.compute_log_probs)
    baseline = training.jit_gradient(compute_loss, unfused.compute_log_probs)
    training.compare_with_unfused(fused, baseline, params, first_batch, repeat_count)

    trained = training.train_params(fused, params, get_batch, step_count, 3e-4)
    for stage, stage_params in ("before", params), ("after", trained):
        batch = sample_batch(pretrained, stage_params, held_out, length, seed=step_count)
        rewards = batch["rewards"]
        error = rewards.std() / np.sqrt(len(rewards))
        print(f"held-out reward {stage}: {rewards.mean():.3f}  standard error: {error:.3f}")
        print(f"  sample: {tokenizer.decode(batch['labels'][0, PROMPT_LENGTH - 1 :].tolist())!r}")


if __name__ == "__main__":
    if training.parse_quick_flag(__doc__):
        main(step_count=2, prompt_count=1, length=4, repeat_count=1)
    else:
        main(step_count=12, prompt_count=16, length=16, repeat_count=2)
