"""Hugging Face's distilbert/distilgpt2 in Flax, without its output layer or dropout.

The first call of `load_pretrained` downloads the checkpoint (350 MB, Apache 2.0). The model is a
set of functions, so that a script can cache the output of frozen blocks and train a single one.
"""

import functools
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from docstrings import MODEL
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from jax import Array
from jax.typing import ArrayLike
from safetensors.numpy import load_file

BLOCK_COUNT, HEAD_COUNT, HEAD_SIZE = 6, 12, 64
LAST_BLOCK = BLOCK_COUNT - 1

type Params = dict[str, Any]
type KeyValueCache = tuple[Array, Array]  # Each is [B, T, HEAD_COUNT, HEAD_SIZE].


class Block(nn.Module):
    """Transforms `x` [B, T, H], or with a `cache` the one token [B, 1, H] at `position`."""

    @nn.compact
    def __call__(
        self, x: Array, cache: KeyValueCache | None = None, position: ArrayLike = 0
    ) -> tuple[Array, KeyValueCache]:
        batch_size, length, width = x.shape
        qkv = nn.Dense(3 * width, name="attn_c_attn")(nn.LayerNorm(1e-5, name="ln_1")(x))
        q, k, v = jnp.split(qkv.reshape(batch_size, length, -1, HEAD_SIZE), 3, axis=2)
        if cache is not None:
            k, v = cache[0].at[:, position].set(k[:, 0]), cache[1].at[:, position].set(v[:, 0])
        mask = jnp.arange(k.shape[1]) <= position + jnp.arange(length)[:, None]
        attended = jax.nn.dot_product_attention(q, k, v, mask=mask[None, None])
        x += nn.Dense(width, name="attn_c_proj")(attended.reshape(x.shape))
        expanded = nn.Dense(4 * width, name="mlp_c_fc")(nn.LayerNorm(1e-5, name="ln_2")(x))
        return x + nn.Dense(width, name="mlp_c_proj")(nn.gelu(expanded)), (k, v)


@functools.cache
def load_pretrained() -> Params:
    """Returns the parameters: embeddings `wte` and `wpe`, blocks `h_0` to `h_5`, and `ln_f`."""
    params = {}
    for key, value in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if key.endswith(".attn.bias"):  # A stored causal mask, not a parameter.
            continue
        key = re.sub(r"\b(h|attn|mlp)\.", r"\1_", key.removeprefix("transformer."))
        *block, layer, leaf = key.split(".")  # Such as h_0, attn_c_proj, weight.
        if leaf == "weight":
            is_embedding = layer in ("wte", "wpe")
            leaf = "embedding" if is_embedding else "scale" if value.ndim == 1 else "kernel"
        params[*block, layer, leaf] = jax.device_put(value)
    return unflatten_dict(params)


def get_trainable_params(pretrained: Params, block_index: int = LAST_BLOCK) -> Params:
    """Returns the parameters of one block and of the final layer normalization."""
    return {"block": pretrained[f"h_{block_index}"], "norm": pretrained["ln_f"]}


@jax.jit
def embed_tokens(pretrained: Params, tokens: Array, position: ArrayLike = 0) -> Array:
    """Maps `tokens` [B, T], which start at `position`, to the first block's input [B, T, H]."""
    positions = position + jnp.arange(tokens.shape[1])
    return pretrained["wte"]["embedding"][tokens] + pretrained["wpe"]["embedding"][positions][None]


@jax.jit
def apply_block(
    block: Params, x: Array, cache: KeyValueCache | None = None, position: ArrayLike = 0
) -> tuple[Array, KeyValueCache]:
    return Block().apply({"params": block}, x, cache, position)


def apply_norm(norm: Params, x: Array) -> Array:
    return nn.LayerNorm(1e-5).apply({"params": norm}, x)


def compute_features(pretrained: Params, tokens: ArrayLike) -> Array:
    """Maps `tokens` [B, T] to the last block's input [B, T, H]."""
    x = embed_tokens(pretrained, tokens)
    for index in range(LAST_BLOCK):
        x, _ = apply_block(pretrained[f"h_{index}"], x)
    return x


@jax.jit
def compute_hidden(params: Params, features: Array) -> Array:
    """Applies the trainable block and normalization. The logits are `hidden @ embedding.T`."""
    return apply_norm(params["norm"], apply_block(params["block"], features)[0])
