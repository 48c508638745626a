"""Train a Flax classifier on handwritten digits, with rare classes and missing labels.

    python examples/digits.py [--quick]

The images are E. Alpaydin and C. Kaynak's (UCI), as shipped with scikit-learn.
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_ce

UNLABELLED = -100  # The default ignore_index.
RARE_CLASSES = [3, 8]


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.relu(nn.Conv(16, (3, 3))(images))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def load_data(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Splits the digits, then masks 20% of the training labels and 80% of the rare classes'."""
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32) / 16
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )
    is_masked = rng.random(len(train_labels)) < np.where(
        np.isin(train_labels, RARE_CLASSES), 0.8, 0.2
    )
    return train_images, np.where(is_masked, UNLABELLED, train_labels), test_images, test_labels


def main(step_count: int) -> None:
    rng = np.random.default_rng(0)
    train_images, train_labels, test_images, test_labels = load_data(rng)
    counts = np.bincount(train_labels[train_labels != UNLABELLED])
    class_weight = (counts.mean() / counts).astype(np.float32)
    print(f"{len(train_labels)} training images, {counts.sum()} labelled; per class: {counts}")

    model = Classifier()
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, step_count))
    key = jax.random.key(0, impl="rbg")  # Compiles faster on a CPU than the default generator.
    params = jax.jit(model.init)(key, train_images[:1])
    opt_state = optimizer.init(params)

    def compute_loss(params: optax.Params, images: Array, labels: Array) -> Array:
        logits = model.apply(params, images)
        return jax_ce.cross_entropy(logits, labels, weight=class_weight, label_smoothing=0.1)

    @jax.jit
    def train_step(
        params: optax.Params, opt_state: optax.OptState, images: Array, labels: Array
    ) -> tuple[optax.Params, optax.OptState, Array]:
        loss, grads = jax.value_and_grad(compute_loss)(params, images, labels)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    for step in range(1, step_count + 1):
        rows = rng.choice(len(train_labels), 128, replace=False)
        params, opt_state, loss = train_step(
            params, opt_state, train_images[rows], train_labels[rows]
        )
        if step == 1 or step % (step_count // 10) == 0:
            print(f"step {step:4d}/{step_count}  loss {loss:.4f}", flush=True)

    correct = np.argmax(jax.jit(model.apply)(params, test_images), axis=-1) == test_labels
    print(f"held-out accuracy: {correct.mean():.3f}")
    print(f"on the rare classes: {correct[np.isin(test_labels, RARE_CLASSES)].mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="train for 70 steps, not 1000")
    main(step_count=70 if parser.parse_args().quick else 1000)
