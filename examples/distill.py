"""Distill distilgpt2's six blocks into a student with one block.

    python examples/distill.py [--quick]

The student starts from the teacher's first block and shares its frozen embeddings. It minimizes
the forward KL divergence from the teacher on function signatures and summaries.
"""

from collections.abc import Callable

import docstrings
import gpt2
import training
import unfused
from gpt2 import Params
from jax import Array
from training import Batch

import jax_ce


def compute_loss(compute_divergence: Callable[..., Array], params: Params, batch: Batch) -> Array:
    hidden, kernel = gpt2.compute_hidden(params, batch["features"]), batch["embedding"].T
    return compute_divergence(
        hidden, kernel, batch["teacher_hidden"], kernel, sample_weight=batch["mask"]
    )


def create_batch(pretrained: Params, pairs: list[tuple[str, str]]) -> Batch:
    """Caches the teacher's hidden states: 768 numbers per token, instead of 50,257 logits."""
    tokens = docstrings.tokenize_pairs(pairs)[0][:, :-1]
    teacher = gpt2.get_trainable_params(pretrained)
    return pretrained["wte"] | {
        "features": gpt2.embed_tokens(pretrained, tokens),
        "teacher_hidden": gpt2.compute_hidden(teacher, gpt2.compute_features(pretrained, tokens)),
        "mask": tokens != docstrings.load_tokenizer().token_to_id("<|endoftext|>"),
    }


def main(step_count: int, batch_size: int, repeat_count: int) -> None:
    pretrained = gpt2.load_pretrained()
    params = gpt2.get_trainable_params(pretrained, block_index=0)
    groups = docstrings.split_batches(docstrings.load_pairs(), batch_size, step_count + 1)
    *batches, held_out = (create_batch(pretrained, group) for group in groups)

    fused = training.jit_gradient(compute_loss, jax_ce.compute_distillation_loss)
    baseline = training.jit_gradient(compute_loss, unfused.compute_distillation_loss)
    training.compare_with_unfused(fused, baseline, params, batches[0], repeat_count)

    trained = training.train_params(
        fused, params, lambda step, _: batches[step % len(batches)], step_count, 1e-3
    )
    for stage, stage_params in ("before", params), ("after", trained):
        divergence, _ = fused(stage_params, held_out)
        print(f"held-out KL {stage}: {divergence:.3f}")


if __name__ == "__main__":
    if training.parse_quick_flag(__doc__):
        main(step_count=2, batch_size=2, repeat_count=1)
    else:
        main(step_count=8, batch_size=48, repeat_count=2)
