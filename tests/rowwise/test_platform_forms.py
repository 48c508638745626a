"""The XLA backend writes its sums differently for each platform. This runs every form anywhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_matches_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_uniform,
    f32,
)

from jax_ce import cross_entropy
from jax_ce._rowwise import driver

OPTIONS = dict(
    label_smoothing=f32(0.1),
    z_loss=f32(1e-3),
    softcap=f32(4),
    temperature=f32(0.7),
    num_classes=35,
    return_stats=True,
)


@pytest.fixture(autouse=True, params=["cpu", "cuda", None], ids=["cpu", "gpu", "tpu"])
def _platform(request, monkeypatch):
    compute, contexts = driver.compute, []

    def compute_on_platform(backend, job, context):
        contexts.append(context)
        return compute(backend, job, context._replace(platform=request.param))

    monkeypatch.setattr(driver, "compute", compute_on_platform)
    jax.clear_caches()
    yield
    jax.clear_caches()
    assert contexts


@pytest.mark.unoptimized
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_hard_labels(options):
    logits, label = draw_normal(4, 37, 3, scale=3), draw_labels(4, 3, class_count=35)
    label[0, 0], logits[0, :, 0] = -100, np.nan
    assert_matches_reference(input=logits, label=label, axis=1, implementation="xla", **options)


@pytest.mark.unoptimized
def test_soft_labels():
    arrays = dict(
        input=draw_normal(5, 37, scale=3, dtype=jnp.bfloat16), label=draw_distributions(5, 37)
    )
    assert_matches_reference(
        **arrays, soft_label=True, weight=draw_uniform(37), implementation="xla", **OPTIONS
    )


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_masked_classes_and_large_logits(softcap):
    logits = f32([[-np.inf, 1, 0], [1e6, 1e6 + 1, 1e6 + 2], [-50, 3, -np.inf]])
    assert_matches_reference(
        input=logits, label=np.int32([1, 0, 0]), softcap=softcap, implementation="xla"
    )


def test_nan_in_a_row_that_is_not_ignored_propagates():
    logits = draw_normal(2, 19, 128, 128)
    logits[0, 2] = np.nan
    label = np.ones((2, 128, 128), np.int32)
    loss, gradient = jax.value_and_grad(cross_entropy)(logits, label, axis=1, implementation="xla")
    assert np.isnan(loss) and np.isnan(gradient[0]).all() and np.isfinite(gradient[1]).all()


@pytest.mark.parametrize("one_program", [True, False], ids=["one_program", "two_programs"])
def test_confident_rows_of_scaled_16_bit_logits(one_program):
    """XLA may skip the product's rounding in one pass and not in another. That must not show."""
    label = np.arange(64, dtype=np.int32)
    logits = (draw_normal(64, 64) + 40 * np.eye(64)).astype(jnp.bfloat16)

    def loss_fn(logits, scale):
        return cross_entropy(logits * scale, label, reduction="sum", implementation="xla")

    step = jax.value_and_grad(jax.jit(loss_fn))
    loss, gradient = (jax.jit(step) if one_program else step)(logits, jnp.bfloat16(0.77))
    assert abs(loss) < 1e-6
    assert np.abs(f32(gradient)).max() < 1e-6


@pytest.mark.unoptimized
def test_padding_in_a_dtype_without_infinity():
    logits, label = draw_normal(4, 37, dtype=jnp.float8_e4m3fn), draw_labels(4, class_count=35)
    assert_matches_reference(input=logits, label=label, num_classes=35, wrt=[])
