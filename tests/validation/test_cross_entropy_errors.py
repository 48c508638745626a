"""Invalid calls to `cross_entropy` raise errors that name the argument and the fix."""

import functools

import chex
import jax
import numpy as np
import pytest
from harness import draw_distributions, draw_labels, draw_normal, evaluate_with_grads, f32

from jax_ce import cross_entropy

pytestmark = pytest.mark.unoptimized

VALID_ARGUMENTS = dict(input=draw_normal(8, 10), label=draw_labels(8, class_count=10))
SOFT_LABEL = draw_distributions(8, 10)
SIGNED_WEIGHTS = f32([1, 1, 1, -1, 1, 1, 1, 1])

# Each entry is a change to a valid call, then the substrings expected in the message.
TRACE_TIME_ERRORS = {
    "scalar_input": (dict(input=f32(1), label=np.int32(0)), "input"),
    "complex_input": (dict(input=np.ones((8, 10), np.complex64)), "input", "complex64"),
    "no_classes": (dict(input=draw_normal(8, 0)), "input", "class"),
    "soft_label_not_declared": (dict(label=SOFT_LABEL), "label", "(8, 10)", "soft_label=True"),
    "hard_label_declared_soft": (dict(soft_label=True), "label", "(8,)", "soft_label"),
    "label_rows": (dict(label=draw_labels(7, class_count=10)), "label", "(7,)", "(8,)"),
    "label_would_broadcast": (dict(label=draw_labels(1, class_count=10)), "label", "(1,)"),
    "label_transposed": (dict(label=draw_labels(1, 8, class_count=10)), "label", "(1, 8)"),
    "soft_label_classes": (
        dict(label=SOFT_LABEL[:, :9], soft_label=True),
        "label",
        "(8, 9)",
        "(8, 10)",
    ),
    "smoothed_label_shape": (dict(label=SOFT_LABEL[:, :9], label_smoothing=0.1), "label", "(8, 9)"),
    "complex_label": (dict(label=np.ones(8, np.complex64)), "label", "complex64"),
    "weight_size": (dict(weight=draw_normal(8)), "weight", "(8,)", "10"),
    "weight_rank": (dict(weight=draw_normal(1, 10)), "weight", "(1, 10)"),
    "row_weight_size": (dict(sample_weight=np.ones(10, bool)), "sample_weight", "(10,)", "(8,)"),
    "row_weight_rank": (
        dict(
            input=draw_normal(8, 8, 10),
            label=draw_labels(8, 8, class_count=10),
            sample_weight=SIGNED_WEIGHTS**2,
        ),
        "sample_weight",
        "(8,)",
    ),
    "normalizer_shape": (dict(normalizer=f32([1, 2])), "normalizer", "(2,)", "scalar"),
    "normalizer_with_sum": (dict(normalizer=4, reduction="sum"), "normalizer", "mean"),
    "normalizer_with_none": (dict(normalizer=4, reduction="none"), "normalizer", "mean"),
    "reduction": (dict(reduction="avg"), "reduction", "avg", "mean", "sum", "none"),
    "axis_too_large": (dict(axis=2), "axis", "2"),
    "axis_too_small": (dict(axis=-3), "axis", "-3"),
    "axis_not_an_integer": (dict(axis=1.5), "axis"),
    "implementation": (dict(implementation="triton"), "implementation", "triton", "xla"),
    "smoothing_shape": (dict(label_smoothing=f32([0.1] * 10)), "label_smoothing", "scalar"),
    "z_loss_shape": (dict(z_loss=f32([0.1] * 8)), "z_loss", "scalar"),
    "softcap_shape": (dict(softcap=f32([1] * 10)), "softcap", "scalar"),
    "ignore_index_shape": (dict(ignore_index=np.arange(8)), "ignore_index"),
    "z_loss_on_probabilities": (dict(z_loss=0.1, use_softmax=False), "z_loss", "use_softmax"),
    "softcap_on_probabilities": (dict(softcap=5.0, use_softmax=False), "softcap", "use_softmax"),
    "scale_on_probabilities": (
        dict(logit_scale=2.0, use_softmax=False),
        "logit_scale",
        "use_softmax",
    ),
    "temperature_on_probabilities": (
        dict(temperature=2.0, use_softmax=False),
        "temperature",
        "use_softmax",
    ),
    "logit_scale_shape": (dict(logit_scale=f32([1] * 10)), "logit_scale", "scalar"),
    "temperature_shape": (dict(temperature=f32([1] * 8)), "temperature", "scalar"),
    "ignore_index_none": (dict(ignore_index=None), "ignore_index=None", "integer", "-100"),
    "label_none": (dict(label=None), "label is None"),
    "num_classes_zero": (dict(num_classes=0), "num_classes=0"),
    "num_classes_too_large": (dict(num_classes=11), "num_classes=11", "1 to 10"),
    "num_classes_float": (dict(num_classes=9.0), "num_classes", "int"),
    "num_classes_bool": (dict(num_classes=True), "num_classes", "int"),
    "unpadded_weight": (dict(num_classes=9, weight=np.ones(9, bool)), "weight", "padding", "(10,)"),
    "axis_name_unbound": (dict(class_axis_name="model"), "class_axis_name='model'", "shard_map"),
    "axis_name_type": (dict(class_axis_name=1), "class_axis_name=1", "axis name"),
    "axis_name_repeated": (dict(class_axis_name=("a", "a")), "class_axis_name", "distinct"),
    "binary_logits": (dict(input=draw_normal(8)), "(8,)", "sigmoid_binary_cross_entropy"),
    "swapped_hard_label": (dict(input=VALID_ARGUMENTS["label"], label=SOFT_LABEL), "swapped"),
    "class_axis_in_middle": (
        dict(input=draw_normal(2, 10, 4), label=draw_labels(2, 4, class_count=10)),
        "axis=1",
    ),
    "label_one_position_short": (
        dict(input=draw_normal(2, 4, 10), label=draw_labels(2, 3, class_count=10)),
        "(2, 3)",
        "shifted",
        "logits[:, :-1]",
    ),
}

VALUE_ERRORS = {
    "label": (dict(label=np.int32([0, 1, 2, 37, 4, 5, 6, 7])), "label", "37", "ignore_index"),
    "smoothing_below_0": (dict(label_smoothing=f32(-0.5)), "label_smoothing", "-0.5"),
    "smoothing_above_1": (dict(label_smoothing=f32(1.5)), "label_smoothing", "1.5"),
    "smoothing_nan": (dict(label_smoothing=f32(np.nan)), "label_smoothing", "nan"),
    "softcap_zero": (dict(softcap=f32(0)), "softcap", "0"),
    "softcap_negative": (dict(softcap=f32(-2)), "softcap", "-2"),
    "logit_scale_zero": (dict(logit_scale=f32(0)), "logit_scale", "above 0"),
    "temperature_negative": (dict(temperature=f32(-1)), "temperature", "-1", "above 0"),
    "temperature_nan": (dict(temperature=f32(np.nan)), "temperature", "nan"),
    "label_in_padding": (
        dict(label=np.int32([0, 1, 2, 8, 4, 5, 6, 7]), num_classes=8),
        "label holds 8",
        "[0, 8)",
    ),
    "swapped_soft_label": (
        dict(label=draw_normal(8, 10), label_smoothing=0.1),
        "swapped",
        "[0, 1]",
    ),
    "indices_in_logits_shape": (
        dict(label=draw_labels(8, 10, class_count=10), label_smoothing=0.1),
        "class indices",
        "(8,)",
    ),
    "signed_mean": (dict(sample_weight=SIGNED_WEIGHTS), "sample_weight", "normalizer", "sum"),
}


def assert_error_contains(call, substrings):
    with pytest.raises((ValueError, TypeError)) as error:
        call()
    message = str(error.value).lower()
    assert [text for text in substrings if text.lower() not in message] == [], error.value
    assert "chex" not in message


@pytest.mark.parametrize("name", TRACE_TIME_ERRORS | VALUE_ERRORS)
def test_concrete_arguments_raise(name):
    change, *substrings = (TRACE_TIME_ERRORS | VALUE_ERRORS)[name]
    assert_error_contains(lambda: cross_entropy(**VALID_ARGUMENTS | change), substrings)


@pytest.mark.parametrize("name", TRACE_TIME_ERRORS)
def test_traced_shapes_and_options_raise(name):
    change, *substrings = TRACE_TIME_ERRORS[name]
    assert_error_contains(
        lambda: evaluate_with_grads(wrt=[], **VALID_ARGUMENTS | change), substrings
    )


@pytest.mark.parametrize("name", VALUE_ERRORS)
def test_traced_values_give_nan(name, implementation):
    arguments = VALID_ARGUMENTS | VALUE_ERRORS[name][0]
    *losses, grads = evaluate_with_grads(wrt=["input"], implementation=implementation, **arguments)
    assert np.isnan(losses).all()
    assert np.isnan(grads["input"][3, : arguments.get("num_classes")]).all()


@pytest.mark.parametrize("name", VALUE_ERRORS)
@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_concrete_values_raise_with_traced_logits(name, transform):
    change, *substrings = VALUE_ERRORS[name]
    function = transform(lambda input: cross_entropy(**VALID_ARGUMENTS | change | {"input": input}))
    assert_error_contains(lambda: function(VALID_ARGUMENTS["input"]), substrings)


def test_int64_label_does_not_wrap_to_a_class():
    # Without x64, JAX would narrow this label to 1.
    with pytest.raises(ValueError, match="label"):
        cross_entropy(draw_normal(1, 3), np.array([2**32 + 1]))


def test_results_and_errors_do_not_depend_on_chex_asserts():
    expected = cross_entropy(**VALID_ARGUMENTS)
    chex.disable_asserts()
    try:
        assert cross_entropy(**VALID_ARGUMENTS) == expected
        for change, *substrings in TRACE_TIME_ERRORS.values():
            assert_error_contains(
                functools.partial(cross_entropy, **VALID_ARGUMENTS | change), substrings
            )
    finally:
        chex.enable_asserts()


def test_kernel_never_falls_back():
    with pytest.raises(ValueError, match="mosaic_gpu"):
        cross_entropy(
            SOFT_LABEL, VALID_ARGUMENTS["label"], use_softmax=False, implementation="mosaic_gpu"
        )
    with jax.enable_x64(True), pytest.raises(ValueError, match="mosaic_gpu"):
        cross_entropy(
            draw_normal(8, 10, dtype=np.float64),
            VALID_ARGUMENTS["label"],
            implementation="mosaic_gpu",
        )


def test_single_logit_suggests_binary_loss():
    with pytest.raises(ValueError, match="sigmoid_binary_cross_entropy"):
        cross_entropy(draw_normal(2, 1), [0, 1])


def test_traced_num_classes_raises():
    with pytest.raises(TypeError, match="num_classes is traced"):
        jax.jit(lambda count: cross_entropy(**VALID_ARGUMENTS, num_classes=count))(10)
