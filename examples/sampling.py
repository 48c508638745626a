"""Samples from distilgpt2 one token at a time, with a key-value cache."""

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from gpt2 import Params
from jax import Array


@jax.jit
def _compute_probabilities(norm: Params, embedding: Array, x: Array) -> Array:
    return jax.nn.softmax(gpt2.apply_norm(norm, x[:, 0]) @ embedding.T)


def sample_completions(
    pretrained: Params, params: Params, prompts: np.ndarray, length: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Extends `prompts` [B, P], using `params` for the last block and the normalization.

    Returns the tokens [B, length + 1] and the last block's input [B, length, H].
    """
    batch_size, prompt_length = prompts.shape
    tokens = np.pad(prompts, [(0, 0), (0, length + 1 - prompt_length)])
    blocks = [pretrained[f"h_{index}"] for index in range(gpt2.LAST_BLOCK)] + [params["block"]]
    zeros = jnp.zeros((batch_size, length, gpt2.HEAD_COUNT, gpt2.HEAD_SIZE))
    caches, features = [(zeros, zeros)] * len(blocks), []
    for position in range(length):
        x = gpt2.embed_tokens(pretrained, tokens[:, [position]], position)
        for index, block in enumerate(blocks):
            if index == gpt2.LAST_BLOCK:
                features.append(x)
            x, caches[index] = gpt2.apply_block(block, x, caches[index], position)
        if position + 1 >= prompt_length:
            # Inverse transform sampling needs one random number per row, not one per logit.
            embedding = pretrained["wte"]["embedding"]
            probabilities = np.asarray(_compute_probabilities(params["norm"], embedding, x))
            cumulative = probabilities.cumsum(axis=1)
            threshold = rng.random((batch_size, 1), np.float32) * cumulative[:, -1:]
            tokens[:, position + 1] = np.argmax(cumulative >= threshold, axis=1)
    return tokens, np.concatenate(features, axis=1)
