"""`logit_scale`, `temperature` and `num_classes`. The option grids cover their combinations."""

import functools

import jax
import numpy as np
import pytest
from compiled_program import (
    count_bytes,
    make_spec,
    measure_temporary_bytes,
)
from harness import (
    assert_matches_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_stats_cotangents,
    draw_uniform,
    evaluate_with_grads,
    f32,
)

from jax_ce import cross_entropy, linear_cross_entropy

pytestmark = pytest.mark.unoptimized

TRANSFORM = dict(logit_scale=f32(0.7), softcap=f32(3), temperature=f32(1.6))
PADDING = f32([np.nan, np.inf, -np.inf, 1e30])


def test_scale_precedes_softcap_and_temperature_follows_it(implementation):
    # z = tanh(2 * [2, 1, 0]) / 0.5
    options = dict(logit_scale=2.0, softcap=1.0, temperature=0.5, implementation=implementation)
    loss = cross_entropy([[2.0, 1.0, 0.0]], [0], **options)
    z = 2 * np.tanh([4, 2, 0])
    np.testing.assert_allclose(loss, np.log(np.exp(z).sum()) - z[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "softcap",
    [None, pytest.param(f32(3), marks=pytest.mark.interpreted)],
    ids=["uncapped", "capped"],
)
def test_masked_class_gives_finite_option_gradients(softcap, implementation):
    assert_matches_reference(
        input=f32([[-np.inf, 1, 0], [2, -np.inf, -1]]),
        label=np.int32([1, 2]),
        return_stats=True,
        stats_cotangents=draw_stats_cotangents(2),
        implementation=implementation,
        **TRANSFORM | {"softcap": softcap},
    )


def test_large_offset_survives_scale_and_temperature(implementation):
    # Scaling before the shift by the row maximum would round these logits to multiples of 1/32.
    assert_matches_reference(
        input=draw_normal(3, 7, scale=3) + f32(1e6),
        label=draw_labels(3, class_count=7),
        logit_scale=0.7,
        temperature=1.6,
        implementation=implementation,
    )


@pytest.mark.parametrize("is_linear, is_soft", [(False, False), (False, True), (True, True)])
def test_padding_classes_may_hold_any_value(is_linear, is_soft, implementation):
    row_count, class_count = 5, 7

    def append_padding(array):
        return np.concatenate([array, np.broadcast_to(PADDING, (*array.shape[:-1], 4))], -1)

    if is_linear:
        operands = draw_projection(row_count, hidden_size=3, class_count=class_count)
        # As in `hidden @ kernel`, a NaN in the kernel would reach the gradient of `hidden`.
        operands["kernel"] = np.pad(operands["kernel"], ((0, 0), (0, 4)), constant_values=1e30)
        operands["bias"] = append_padding(operands["bias"])
    else:
        operands = {"input": append_padding(draw_normal(row_count, class_count, scale=2))}
    soft_label = append_padding(draw_distributions(row_count, class_count))
    hard_label = draw_labels(row_count, class_count=class_count, ignored=0.2)

    _, grads = assert_matches_reference(
        label=soft_label if is_soft else hard_label,
        soft_label=is_soft,
        weight=append_padding(draw_uniform(class_count)),
        num_classes=class_count,
        label_smoothing=f32(0.1),
        return_stats=True,
        implementation=implementation,
        **operands | TRANSFORM,
    )
    for name in {"input", "kernel", "bias", "weight", "label"} & set(grads):
        np.testing.assert_array_equal(grads[name][..., class_count:], 0, err_msg=name)


@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_smoothing_is_finite_on_a_vocabulary_padded_with_negative_inf(jit, implementation):
    loss, _ = assert_matches_reference(
        input=f32([[2, 1, 0, -np.inf, -np.inf]]),
        label=np.int32([0]),
        label_smoothing=0.1,
        num_classes=3,
        jit=jit,
        implementation=implementation,
    )
    np.testing.assert_allclose(loss, 0.507606, rtol=0, atol=1e-6)


@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
def test_padding_that_spans_several_class_blocks(implementation):
    input = draw_normal(43, 100003)
    input[:, 50257:] = np.nan
    label = draw_labels(43, class_count=50257)
    label[0] = 50256
    assert_matches_reference(
        input=input,
        label=label,
        num_classes=50257,
        label_smoothing=0.1,
        return_stats=True,
        implementation=implementation,
    )


def test_traced_label_in_the_padding_gives_nan(implementation):
    *losses, grads = evaluate_with_grads(
        wrt=["input"],
        input=draw_normal(2, 5),
        label=np.int32([2, 3]),
        num_classes=3,
        reduction="none",
        implementation=implementation,
    )
    np.testing.assert_array_equal(np.isnan(losses), [[False, True]] * 2)
    np.testing.assert_array_equal(np.isnan(grads["input"])[:, :3], [[False] * 3, [True] * 3])


@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_new_options_make_no_copy_of_the_logits(dtype, implementation):
    options = dict(num_classes=50257, logit_scale=0.5, temperature=0.7, label_smoothing=0.1)
    loss_fn = functools.partial(cross_entropy, implementation=implementation, **options)
    input, label = make_spec(512, 50304, dtype=dtype), make_spec(512, dtype="int32")
    for function in (loss_fn, jax.value_and_grad(loss_fn)):
        assert measure_temporary_bytes(function, input, label) < 0.05 * count_bytes(input)


def test_num_classes_makes_no_copy_of_the_weight_matrix():
    kernel = make_spec(1024, 50304)

    def measure(**options):
        loss_fn = functools.partial(linear_cross_entropy, chunk_size=64, **options)
        step = jax.value_and_grad(loss_fn, (0, 1))
        return measure_temporary_bytes(
            step, make_spec(256, 1024), kernel, make_spec(256, dtype="int32")
        )

    assert measure(num_classes=50257) - measure() < count_bytes(kernel) / 2


@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"], indirect=True)
def test_option_gradients_are_per_row_sums(implementation):
    def loss_fn(options, input, label):
        return cross_entropy(input, label, implementation=implementation, **options)

    input, label = make_spec(4096, 30522), make_spec(4096, dtype="int32")
    step = jax.value_and_grad(loss_fn, (0, 1))
    assert measure_temporary_bytes(step, TRANSFORM, input, label) < 0.05 * count_bytes(input)
