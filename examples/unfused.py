"""The post-training functions of jax_ce written with `jax.nn`, which materializes the logits."""

import jax
import jax.numpy as jnp
from jax import Array

import jax_ce


def compute_log_probs(hidden: Array, kernel: Array, label: Array) -> jax_ce.LogProbs:
    mask, logits = label != -100, hidden @ kernel
    log_probs = jax.nn.log_softmax(logits)
    selected = jnp.take_along_axis(log_probs, jnp.where(mask, label, 0)[..., None], axis=-1)
    entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
    fields = selected[..., 0], entropy, jax.nn.logsumexp(logits, axis=-1)
    return jax_ce.LogProbs(*(jnp.where(mask, field, 0) for field in fields))


def compute_distillation_loss(
    hidden: Array,
    kernel: Array,
    teacher_hidden: Array,
    teacher_kernel: Array,
    *,
    sample_weight: Array,
) -> Array:
    student = jax.nn.log_softmax(hidden @ kernel)
    teacher = jax.nn.log_softmax(teacher_hidden @ teacher_kernel)
    divergence = jnp.sum(jnp.exp(teacher) * (teacher - student), axis=-1)
    return jnp.sum(divergence * sample_weight) / jnp.sum(sample_weight)
