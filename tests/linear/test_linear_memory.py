"""The memory of `linear_cross_entropy`. Nothing is run, so the shapes are realistic."""

import jax
import pytest
from compiled_program import (
    count_bytes,
    get_residuals,
    make_spec,
    measure_temporary_bytes,
)

from jax_ce import linear_cross_entropy

pytestmark = pytest.mark.unoptimized

OPTIONS = dict(label_smoothing=0.1, z_loss=1e-4, softcap=30.0)
HIDDEN_SIZE, CLASS_COUNT = 64, 50257


def measure_step_bytes(loss_fn, row_count):
    arrays = (
        make_spec(row_count, HIDDEN_SIZE),
        make_spec(HIDDEN_SIZE, CLASS_COUNT),
        make_spec(row_count, dtype="int32"),
    )
    return measure_temporary_bytes(jax.value_and_grad(loss_fn, (0, 1)), *arrays)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_head_logits_do_not_grow_with_the_tokens(reduction):
    def loss_fn(*arrays):
        return linear_cross_entropy(*arrays, reduction=reduction, chunk_size=512, **OPTIONS).sum()

    # A few copies of hidden may grow. The extra logits would be 785 times as large as one.
    growth = measure_step_bytes(loss_fn, 16384) - measure_step_bytes(loss_fn, 8192)
    assert growth < 8 * count_bytes(make_spec(8192, HIDDEN_SIZE))


def test_default_chunks_hold_an_eighth_of_the_unfused_temporaries():
    # Unfused, the logits and their gradient both exist.
    unfused = 2 * count_bytes(make_spec(65536, CLASS_COUNT))
    assert measure_step_bytes(linear_cross_entropy, 65536) <= unfused / 8


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_head_saves_no_logits(reduction):
    def loss_fn(hidden, kernel, label):
        return linear_cross_entropy(hidden, kernel, label, reduction=reduction, chunk_size=512)

    hidden, kernel = make_spec(8192, HIDDEN_SIZE), make_spec(HIDDEN_SIZE, CLASS_COUNT)
    residuals = get_residuals(loss_fn, hidden, kernel, make_spec(8192, dtype="int32"))
    assert sum(map(count_bytes, residuals)) <= 2 * (count_bytes(hidden) + count_bytes(kernel))


@pytest.mark.parametrize("has_gradient", [False, True], ids=["value", "gradient"])
@pytest.mark.parametrize("row_shape", [(4, 16), (4, 1024)], ids=["one_chunk", "loop"])
def test_bias_needs_no_second_array_of_logits(row_shape, has_gradient):
    def measure_bytes(bias):
        def loss_fn(hidden, kernel, bias, label):
            return linear_cross_entropy(hidden, kernel, label, bias=bias)

        operands = make_spec(*row_shape, 16), make_spec(16, CLASS_COUNT), bias
        step = jax.value_and_grad(loss_fn, (0, 1, 2)) if has_gradient else loss_fn
        return measure_temporary_bytes(step, *operands, make_spec(*row_shape, dtype="int32"))

    assert measure_bytes(make_spec(CLASS_COUNT)) < 1.1 * measure_bytes(None)


def test_axis_of_size_1_needs_no_copy_of_the_hidden_gradient():
    def measure_bytes(*row_shape):
        operands = make_spec(*row_shape, 768), make_spec(768, 2000)
        step = jax.value_and_grad(linear_cross_entropy, (0, 1))
        return measure_temporary_bytes(step, *operands, make_spec(*row_shape, dtype="int32"))

    assert measure_bytes(40000, 1) - measure_bytes(40000) < count_bytes(make_spec(40000, 768)) / 8


def test_narrow_logits_are_not_chunked():
    def loss_fn(hidden, kernel, label):
        return linear_cross_entropy(hidden, kernel, label, chunk_size=1024)

    hidden, kernel, label = (
        make_spec(5, 400, 1000),
        make_spec(1000, 3),
        make_spec(5, 400, dtype="int32"),
    )
    step = jax.vmap(jax.value_and_grad(loss_fn), (0, None, 0))
    # A chunk would copy its rows of `hidden`, and their gradient.
    assert measure_temporary_bytes(step, hidden, kernel, label) < count_bytes(hidden) / 8


@pytest.mark.parametrize(
    "row_count, hidden_size, class_count, dtype",
    [(2**18, 768, 40, "bfloat16"), (2**18, 768, 100, "float32"), (53704, 112, 53, "bfloat16")],
)
def test_few_classes_need_no_copy_of_hidden(row_count, hidden_size, class_count, dtype):
    hidden = make_spec(row_count, hidden_size, dtype=dtype)
    kernel = make_spec(hidden_size, class_count, dtype=dtype)
    step = jax.value_and_grad(linear_cross_entropy, (0, 1))
    label, logits = make_spec(row_count, dtype="int32"), make_spec(row_count, class_count)
    temporary_bytes = measure_temporary_bytes(step, hidden, kernel, label)
    assert temporary_bytes < 2 * count_bytes(logits) + count_bytes(hidden) / 8


def test_two_passes_share_one_float32_copy_of_float16_hidden():
    hidden, kernel = make_spec(8192, 512, dtype="float16"), make_spec(512, 10, dtype="float16")
    step = jax.value_and_grad(
        lambda *arrays: (linear_cross_entropy(*arrays, reduction="none") ** 2).sum(), (0, 1)
    )
    temporary_bytes = measure_temporary_bytes(step, hidden, kernel, make_spec(8192, dtype="int32"))
    assert temporary_bytes < 1.6 * count_bytes(make_spec(*hidden.shape))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's chunks are larger")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chunk_size_counts_the_copies_of_hidden(dtype):
    hidden, kernel = make_spec(8192, 384, dtype=dtype), make_spec(384, 256, dtype=dtype)
    step = jax.value_and_grad(linear_cross_entropy, (0, 1))
    temporary_bytes = measure_temporary_bytes(step, hidden, kernel, make_spec(8192, dtype="int32"))
    assert temporary_bytes < count_bytes(make_spec(8192, 256))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tied_embedding_is_not_copied(reduction):
    def step(transpose):
        @jax.jit  # The backward pass is then another function.
        def loss_fn(hidden, embedding, label):
            kernel = embedding.T if transpose else embedding
            options = dict(reduction=reduction, chunk_size=64)
            return linear_cross_entropy(hidden, kernel, label, **options).sum()

        return jax.value_and_grad(loss_fn, (0, 1))

    hidden, label, kernel = (
        make_spec(256, 1024),
        make_spec(256, dtype="int32"),
        make_spec(1024, 32000),
    )
    untied = measure_temporary_bytes(step(False), hidden, kernel, label)
    tied = measure_temporary_bytes(step(True), hidden, make_spec(32000, 1024), label)
    assert tied - untied < count_bytes(kernel) / 2
