"""The row kernels at the sizes where their layout changes. Other files cover their arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_matches_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_uniform,
)

from jax_ce import cross_entropy
from jax_ce._rowwise.mosaic_gpu import row_layout

pytestmark = pytest.mark.parametrize("implementation", ["mosaic_gpu"], indirect=True)
interpreted = pytest.mark.interpreted
OPTIONS = dict(
    label_smoothing=0.1,
    z_loss=1e-3,
    logit_scale=1.5,
    softcap=8.0,
    temperature=0.7,
    return_stats=True,
)


def draw_edge_labels(row_count, class_count):
    """Returns random labels, with the first and last class, and an ignored row between others."""
    label = draw_labels(row_count, class_count=class_count)
    label[:4] = 0, -100, class_count - 1, min(17, class_count - 1)
    return label


@functools.partial(jax.jit, static_argnums=(0, 1))
def draw_on_device(shape, dtype):
    return 3 * jax.random.normal(jax.random.key(0, impl="rbg"), shape, dtype)


@pytest.mark.parametrize(
    "class_count, dtype",
    [
        pytest.param(257, "float32", marks=interpreted),  # The shortest body, without vectors.
        pytest.param(1000, "float16", marks=interpreted),  # A last tile that is moved back.
        pytest.param(1024, "bfloat16", marks=interpreted),  # Exactly one tile.
        pytest.param(2183, "bfloat16", marks=interpreted),  # A head, a moved tile and a tail.
        pytest.param(4641, "float32", marks=interpreted),  # A whole batch of tiles, and one more.
        (32000, "bfloat16"),  # From here on, a cluster shares a row.
        (50257, "bfloat16"),
        (50257, "float32"),
        (100003, "float16"),
        (151936, "bfloat16"),
        (262144, "float32"),
        (600011, "float32"),  # Too long for the cluster's shared memory.
    ],
)
def test_every_row_layout(class_count, dtype, implementation):
    # On a GPU there are enough rows to start at every alignment.
    row_count = 37 if jax.default_backend() == "gpu" else 4
    logits = draw_normal(row_count, class_count, scale=3, dtype=jnp.dtype(dtype))
    logits[1] = np.nan
    logits[2, -1] = logits[3, 0] = 15  # Maxima in the tail and in the head.
    label = draw_edge_labels(row_count, class_count)
    _, grads = assert_matches_reference(input=logits, label=label, implementation=implementation)
    assert not grads["input"][1].any()


@pytest.mark.parametrize("is_soft", [False, True], ids=["hard", "soft"])
@pytest.mark.parametrize("class_count", [pytest.param(1301, marks=interpreted), 50257, 262144])
def test_long_rows_with_every_option(class_count, is_soft, implementation):
    valid_count = class_count * 5 // 7  # In a cluster, whole blocks hold only padding.
    logits = draw_normal(5, class_count, scale=3)
    logits[:, valid_count:] = np.nan
    assert_matches_reference(
        input=logits,
        label=draw_distributions(5, class_count) if is_soft else draw_edge_labels(5, valid_count),
        soft_label=is_soft,
        weight=draw_uniform(class_count),
        num_classes=valid_count,
        implementation=implementation,
        **OPTIONS,
    )


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min], ids=["infinite", "finite"])
@pytest.mark.parametrize("class_count", [pytest.param(5003, marks=interpreted), 100003])
def test_masked_prefix_does_not_break_the_online_maximum(class_count, mask, implementation):
    logits = draw_normal(2, class_count) - 1000
    logits[:, :-300] = mask
    label = np.int32([class_count - 1, class_count - 200])
    assert_matches_reference(
        input=logits, label=label, return_stats=True, implementation=implementation
    )


@interpreted
def test_tiles_that_do_not_fit_in_shared_memory_are_read_again(implementation, monkeypatch):
    monkeypatch.setattr(row_layout, "MAX_CACHE_BYTES", 2048)  # No other test has these shapes.
    for shape in [(4, 1601), (1, 6, 128)]:
        label = draw_labels(*np.delete(shape, 1), class_count=shape[1])
        assert_matches_reference(
            input=draw_normal(*shape), label=label, axis=1, implementation=implementation
        )


@pytest.mark.parametrize(
    "shape, dtype",
    [
        pytest.param((2, 5, 516), "bfloat16", marks=interpreted),  # Vectors; a block moved back.
        pytest.param((1, 9, 131), "float32", marks=interpreted),  # Odd, so no vectors.
        pytest.param((1, 260, 3), "float32", marks=interpreted),  # Too few columns: by rows.
        ((3, 19, 65, 65), "bfloat16"),
        ((2, 150, 64, 64), "float32"),
        ((2, 3000, 256), "float32"),  # Too many classes for shared memory.
    ],
    ids=str,
)
def test_every_column_layout(shape, dtype, implementation):
    label = draw_labels(*np.delete(shape, 1), class_count=shape[1], ignored=0.2)
    logits = draw_normal(*shape, scale=3, dtype=jnp.dtype(dtype))
    assert_matches_reference(
        input=logits, label=label, axis=1, implementation=implementation, **OPTIONS
    )


def assert_rows_match(logits, label, start, nll, gradient):
    rows = slice(start, start + 3)
    expected = oracle.cross_entropy(np.asarray(logits[rows]), label[rows], reduction="none")
    oracle.assert_close(nll[rows], expected.loss)
    oracle.assert_close(gradient[rows], expected.grads["input"])


def create_step(label, implementation):
    """Returns a function of the logits that runs the fused kernel and the forward-only one."""

    def compute_loss(logits):
        loss, stats = cross_entropy(
            logits, label, reduction="sum", return_stats=True, implementation=implementation
        )
        return loss, stats.nll

    return jax.jit(
        lambda logits: (*jax.grad(compute_loss, has_aux=True)(logits), compute_loss(logits)[1])
    )


@pytest.mark.parametrize("block_count", [1, 2, 4, 8])
@pytest.mark.parametrize("parity", [0, 1], ids=["aligned", "odd"])
def test_repeated_launches_are_bitwise_equal(block_count, parity, implementation):
    class_count = block_count * row_layout.PREFERRED_CACHE_BYTES // 2 - 128 + parity
    assert (
        row_layout.RowLayout.create(class_count, [2], needs_cache=True).block_count == block_count
    )
    row_count = 16384 // block_count  # Over 15 times the blocks that an H100 holds at once.
    label = draw_labels(row_count, class_count=class_count, ignored=0.1)
    logits, step = (
        draw_on_device((row_count, class_count), "bfloat16"),
        create_step(label, implementation),
    )
    gradient, nll, forward_nll = first = step(logits)
    assert_rows_match(logits, label, row_count - 3, nll, gradient)
    assert_rows_match(logits, label, row_count - 3, forward_nll, gradient)
    is_equal = jax.jit(lambda *pair: jnp.stack(jax.tree.map(jnp.array_equal, *pair)).all())
    assert all(is_equal(step(logits), first) for _ in range(200))


def test_more_than_2_to_the_31_logits(implementation):
    row_count, class_count = 16384, 151937
    label = draw_labels(row_count, class_count=class_count)
    logits = draw_on_device((row_count, class_count), "bfloat16")
    gradient, nll, forward_nll = create_step(label, implementation)(logits)
    for start in (0, 2**31 // class_count - 1, row_count - 3):
        assert_rows_match(logits, label, start, nll, gradient)
        assert_rows_match(logits, label, start, forward_nll, gradient)
