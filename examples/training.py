"""The command line, training loop and comparison that the distilgpt2 examples share."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from gpt2 import Params
from tqdm import tqdm

type Batch = dict[str, Any]
type GradientFunction = jax.stages.Wrapped  # Maps `(params, batch)` to `(loss, grads)`.


def parse_quick_flag(docstring: str) -> bool:
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="take a few steps on small batches")
    return parser.parse_args().quick


def jit_gradient(compute_loss: Callable[..., jax.Array], *args: Any) -> GradientFunction:
    """Differentiates `compute_loss(*args, params, batch)` with respect to `params`."""
    return jax.jit(jax.value_and_grad(functools.partial(compute_loss, *args)))


def compute_relative_error(actual: Params, expected: Params) -> float:
    """Returns the largest absolute difference, divided by the largest magnitude in `expected`."""
    actual, expected = jax.device_get((actual, expected))
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max(), actual, expected)
    magnitudes = [np.abs(leaf).max() for leaf in jax.tree.leaves(expected)]
    return float(np.max(jax.tree.leaves(errors)) / np.max(magnitudes))


def compare_with_unfused(
    fused: GradientFunction,
    unfused: GradientFunction,
    params: Params,
    batch: Batch,
    repeat_count: int,
) -> None:
    """Prints the loss, time and memory of two jitted gradient functions.

    The time is the minimum of `repeat_count` interleaved calls. The memory is the compiler's
    total of temporary buffers.
    """
    functions = {"jax_ce": fused, "unfused": unfused}
    compiled = {name: f.lower(params, batch).compile() for name, f in functions.items()}
    seconds, losses, grads = {name: [] for name in compiled}, {}, {}
    for _ in tqdm(range(repeat_count), desc="comparing", leave=False):
        for name, function in compiled.items():
            start = time.perf_counter()
            losses[name], grads[name] = jax.block_until_ready(function(params, batch))
            seconds[name].append(time.perf_counter() - start)
    print(f"loss and gradient of the first batch, {np.prod(batch['features'].shape[:-1])} tokens")
    for name, function in compiled.items():
        megabytes = function.memory_analysis().temp_size_in_bytes / 1e6
        print(
            f"{name:>9} loss: {losses[name]:.6f}  time: {min(seconds[name]):.2f} s"
            f"  temporary memory: {megabytes:.0f} MB"
        )
    error = compute_relative_error(grads["jax_ce"], grads["unfused"])
    print(f"  relative gradient difference: {error:.1e}")


@functools.partial(jax.jit, donate_argnums=(1, 2))
def _apply_adam(
    params: Params, grads: Params, state: optax.OptState, learning_rate: float
) -> tuple[Params, optax.OptState]:
    updates, state = optax.adam(learning_rate).update(grads, state)
    return optax.apply_updates(params, updates), state


def train_params(
    compute_gradient: GradientFunction,
    params: Params,
    get_batch: Callable[[int, Params], Batch],
    step_count: int,
    learning_rate: float,
) -> Params:
    """Runs Adam on the batches that `get_batch(step, params)` returns, with a progress bar."""
    state = optax.adam(learning_rate).init(params)
    with tqdm(range(step_count), desc="training") as progress:
        for step in progress:
            loss, grads = compute_gradient(params, get_batch(step, params))
            params, state = _apply_adam(params, grads, state, learning_rate)
            progress.set_postfix(loss=f"{loss:.4f}")
    return params
