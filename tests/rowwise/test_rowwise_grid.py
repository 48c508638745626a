"""`cross_entropy` against the oracle, on a pairwise covering of the options."""

import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    LOGIT_OPTIONS,
    OPTIONS,
    assert_matches_reference,
    build_options,
    build_parameters,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_uniform,
    generate_pairwise_cases,
)

LAYOUTS = {
    "one_row": ((9,), 0),
    "matrix": ((7, 11), -1),
    "sequence": ((3, 4, 130), 2),
    "image": ((2, 19, 3, 4), 1),
    "wide_image": ((2, 19, 11, 10), 1),  # A CPU reduces slices of the classes, which overlap.
    "classes_first": ((13, 6), -2),
    "vocabulary": ((5, 4099), -1),  # Prime, and more than one block of classes.
    "long_middle": ((2, 4500, 3), 1),
}
FACTORS = {
    "layout": list(LAYOUTS),
    "dtype": ["float32", "bfloat16", "float16", "float64"],
    "probabilities": [None, "probabilities"],
    # The custom derivatives skip work for the inputs that are not differentiated.
    "wrt": [None, "input_only"],
    **OPTIONS,
}


def is_allowed(case):
    if case["probabilities"] and any(case[name] for name in LOGIT_OPTIONS):
        return False
    # A mean over one row cancels every weight, which leaves only rounding noise to compare.
    return not (case["layout"] == "one_row" and case["reduction"] == "mean")


def is_interpreted(index, case):
    return index % 12 == 0 and case["dtype"] != "float64" and not case["probabilities"]


CASES = generate_pairwise_cases(FACTORS, is_allowed)


@pytest.mark.unoptimized
@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("case", build_parameters(CASES, interpreted=is_interpreted))
def test_options(case, implementation):
    assert_case_matches(case, implementation)


@pytest.mark.unoptimized
@pytest.mark.parametrize("case", build_parameters(CASES[::4]))
def test_reference_implementation(case):
    assert_case_matches(case, "log_softmax")


def assert_case_matches(case, implementation):
    (shape, axis), dtype = LAYOUTS[case["layout"]], jnp.dtype(case["dtype"])
    if case["probabilities"]:
        # These need not sum to 1. Near 1 / C, their gradient would overflow float16.
        input = np.sqrt(draw_distributions(*shape, axis=axis)).astype(dtype)
    else:
        input = draw_normal(*shape, scale=3, dtype=dtype)
    assert_matches_reference(
        input=input,
        axis=axis,
        use_softmax=not case["probabilities"],
        wrt=["input"] if case["wrt"] else None,
        implementation=implementation,
        **build_options(case, shape, axis, dtype),
    )


@pytest.mark.parametrize(
    "class_count, dtype",
    [
        (2, "float32"),
        (2047, "bfloat16"),  # Just under, at and just over a power of two, where blocks end.
        (2048, "float32"),
        (2049, "float16"),
        (32000, "float16"),
        (50257, "bfloat16"),  # Odd, so rows are not aligned in memory.
        (151936, "float32"),
        (262144, "bfloat16"),
    ],
)
@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
def test_class_counts(class_count, dtype, implementation):
    label = draw_labels(5, class_count=class_count)
    label[:3] = 0, -100, class_count - 1
    input = draw_normal(5, class_count, scale=3, dtype=jnp.dtype(dtype))
    assert_matches_reference(input=input, label=label, implementation=implementation)


@pytest.mark.parametrize(
    "shape, dtype, soft, extra",
    [
        ((23, 50257), "bfloat16", False, {}),
        ((2, 65536, 9), "float32", True, {}),
        ((43, 100003), "float32", False, {}),
        ((133, 32000), "float16", True, {}),
        ((5, 300, 2999), "bfloat16", False, dict(softcap=5.0, return_stats=True)),
        ((4300, 1000), "float32", False, dict(use_softmax=False)),
        ((4300, 1000), "float32", True, dict(use_softmax=False)),
    ],
    ids=str,
)
def test_large_inputs(shape, dtype, extra, soft):
    row_shape = np.delete(shape, 1)
    label = (
        draw_distributions(*shape, axis=1)
        if soft
        else draw_labels(*row_shape, class_count=shape[1], ignored=0.2)
    )
    draw = draw_normal if extra.get("use_softmax", True) else draw_uniform
    input = draw(*shape, dtype=jnp.dtype(dtype))
    assert_matches_reference(
        input=input, label=label, axis=1, label_smoothing=0.1, wrt=["input"], **extra
    )


def test_many_rows(implementation):
    label = draw_labels(70001, class_count=3, ignored=0.1)
    assert_matches_reference(
        input=draw_normal(70001, 3), label=label, implementation=implementation
    )


@pytest.mark.parametrize(
    "shape, dtype, label_kind",
    [
        ((500, 5), "bfloat16", "sparse"),
        ((40, 9, 2, 3), "float32", "soft"),
        ((3, 400, 2), "float16", "hard"),
        ((1100, 1300, 3), "bfloat16", "hard"),
    ],
    ids=str,
)
def test_short_minor_axis(shape, dtype, label_kind):
    case = dict.fromkeys(OPTIONS) | dict(
        label=label_kind,
        reduction="none",
        ignore_index="ignore_default",
        label_smoothing="smooth",
        temperature="temperature_traced",
        num_classes="padded",
        return_stats="stats",
    )
    input = draw_normal(*shape, scale=3, dtype=jnp.dtype(dtype))
    assert_matches_reference(input=input, axis=1, **build_options(case, shape, 1, input.dtype))
