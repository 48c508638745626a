"""Agreement with optax, where the two overlap."""

import jax
import jax.numpy as jnp
import optax
import oracle
import pytest
from harness import draw_distributions, draw_labels, draw_normal

from jax_ce import cross_entropy

pytestmark = pytest.mark.unoptimized

LOGITS = draw_normal(4, 6, 10, scale=3)
HARD = draw_labels(4, 6, class_count=10)
PADDED = draw_labels(4, 6, class_count=10, ignored=0.4)
PIXELS = draw_labels(4, 10, class_count=6)
SOFT = draw_distributions(4, 6, 10)

integer_loss = optax.softmax_cross_entropy_with_integer_labels


def compute_masked_mean(x):
    mask = PADDED != -100
    return jnp.mean(integer_loss(x, jnp.where(mask, PADDED, 0)), where=mask)


def compute_smoothed_loss(x):
    return optax.softmax_cross_entropy(x, optax.smooth_labels(jax.nn.one_hot(HARD, 10), 0.1)).sum()


PAIRS = {
    "integer": (lambda x: integer_loss(x, HARD), dict(label=HARD, reduction="none")),
    "masked": (compute_masked_mean, dict(label=PADDED)),
    "smoothed": (compute_smoothed_loss, dict(label=HARD, label_smoothing=0.1, reduction="sum")),
    "axis": (lambda x: integer_loss(x, PIXELS, axis=1).mean(), dict(label=PIXELS, axis=1)),
    "soft": (
        lambda x: optax.softmax_cross_entropy(x, SOFT)[..., None],
        dict(label=SOFT, soft_label=True, reduction="none"),
    ),
}


def compute_loss_and_gradient(function):
    loss, pullback = jax.vjp(function, LOGITS)
    return loss, *pullback(draw_normal(*loss.shape, seed=1))


@pytest.mark.parametrize("name", PAIRS)
def test_agrees(name, implementation):
    optax_loss, arguments = PAIRS[name]

    def compute_loss(x):
        return cross_entropy(x, implementation=implementation, **arguments)

    run = jax.jit(compute_loss_and_gradient, static_argnums=0)
    with jax.numpy_dtype_promotion("standard"):
        expected = run(optax_loss)
    jax.tree.map(oracle.assert_close, run(compute_loss), expected)
