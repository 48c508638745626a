"""Train a next-word model with the batch and the vocabulary split over eight CPU devices.

    python examples/sharded.py [--quick]

The loss takes no sharding argument: it uses its inputs' shardings. The text is the Python
Software Foundation's language reference, which Python ships for `help()`.
"""

import argparse
import collections
import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ce

jax.config.update("jax_num_cpu_devices", 8)

VOCAB_SIZE, CONTEXT_SIZE, HIDDEN_SIZE, BATCH_SIZE = 2048, 3, 64, 1024
SPECS = {"embedding": P(), "projection": P(), "kernel": P(None, "vocab"), "bias": P("vocab")}


def load_windows() -> tuple[np.ndarray, np.ndarray]:
    """Returns contexts [N, CONTEXT_SIZE] and the next words [N], with -100 for a rare word."""
    lines = dict.fromkeys("\n".join(topics.values()).lower().splitlines())  # Topics overlap.
    words = re.findall(r"[a-z_]+|[.,:]", " ".join(lines))
    common = collections.Counter(words).most_common(VOCAB_SIZE - 1)
    index = {word: i for i, (word, _) in enumerate(common, start=1)}
    ids = np.int32([index.get(word, 0) for word in words])
    windows = np.lib.stride_tricks.sliding_window_view(ids, CONTEXT_SIZE + 1)
    return windows[:, :-1], np.where(windows[:, -1] == 0, -100, windows[:, -1])


def init_params(rng: np.random.Generator) -> dict[str, np.ndarray]:
    shapes = {
        "embedding": (VOCAB_SIZE, HIDDEN_SIZE),
        "projection": (CONTEXT_SIZE * HIDDEN_SIZE, HIDDEN_SIZE),
        "kernel": (HIDDEN_SIZE, VOCAB_SIZE),
        "bias": (VOCAB_SIZE,),
    }
    return {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def compute_loss(params: optax.Params, contexts: Array, labels: Array) -> Array:
    # An Explicit mesh requires the output sharding of a gather.
    vectors = params["embedding"].at[contexts].get(out_sharding=P("data"))
    hidden = jnp.tanh(vectors.reshape(len(contexts), -1) @ params["projection"])
    return jax_ce.linear_cross_entropy(hidden, params["kernel"], labels, bias=params["bias"])


def make_mesh(data: int, vocab: int) -> jax.sharding.Mesh:
    devices = jax.devices("cpu")[: data * vocab]
    return jax.make_mesh(
        (data, vocab), ("data", "vocab"), (AxisType.Explicit,) * 2, devices=devices
    )


def main(step_count: int) -> None:
    rng = np.random.default_rng(0)
    contexts, labels = load_windows()
    held_out = np.arange(len(labels)) // 100 % 20 == 0  # Every twentieth passage of 100 words.
    test_rows, train_rows = np.flatnonzero(held_out)[: 2 * BATCH_SIZE], np.flatnonzero(~held_out)
    initial_params = init_params(rng)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, step_count))

    def shard_batch(rows: np.ndarray) -> tuple[Array, Array]:
        return jax.device_put((contexts[rows], labels[rows]), P("data"))

    def compute_held_out_gradient(params: optax.Params) -> tuple[Array, optax.Params]:
        return jax.jit(jax.value_and_grad(compute_loss))(params, *shard_batch(test_rows))

    @jax.jit
    def train_step(
        params: optax.Params, opt_state: optax.OptState, contexts: Array, labels: Array
    ) -> tuple[optax.Params, optax.OptState, Array]:
        loss, grads = jax.value_and_grad(compute_loss)(params, contexts, labels)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    with jax.set_mesh(make_mesh(data=1, vocab=1)):
        params = jax.device_put(initial_params, SPECS)
        expected_loss, expected_grads = jax.device_get(compute_held_out_gradient(params))

    with jax.set_mesh(make_mesh(data=4, vocab=2)):
        params = jax.device_put(initial_params, SPECS)
        loss, grads = compute_held_out_gradient(params)
        error = max(
            np.abs(np.asarray(grads[name]) - grad).max() / np.abs(grad).max()
            for name, grad in expected_grads.items()
        )
        print(f"held-out loss before: {loss:.5f}  on one device: {expected_loss:.5f}")
        print(f"largest relative difference in a gradient: {error:.1e}")
        print(f"the kernel's gradient is {jax.typeof(grads['kernel'])}")

        opt_state = optimizer.init(params)
        for step in range(1, step_count + 1):
            rows = rng.choice(train_rows, BATCH_SIZE)
            params, opt_state, loss = train_step(params, opt_state, *shard_batch(rows))
            loss.block_until_ready()  # One step at a time: the devices share a few cores.
            if step == 1 or step % (step_count // 10) == 0:
                print(f"step {step:3d}/{step_count}  loss {loss:.4f}", flush=True)
        print(f"held-out loss after: {compute_held_out_gradient(params)[0]:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="train for 24 steps, not 300")
    main(step_count=24 if parser.parse_args().quick else 300)
