"""`linear_cross_entropy` against the oracle, on a pairwise covering of the options."""

import numpy as np
import pytest
from harness import (
    OPTIONS,
    assert_matches_reference,
    build_options,
    build_parameters,
    draw_normal,
    generate_pairwise_cases,
)

HIDDEN_SIZE = 6
pytestmark = pytest.mark.unoptimized

LAYOUTS = {"matrix": (23, 11), "sequence": (3, 7, 130), "vocabulary": (10, 4099)}
FACTORS = {
    "layout": list(LAYOUTS),
    "dtype": ["float32", "float64"],
    "chunk_size": [None, 1, 4, 1000],  # 4 divides no row count, and 1000 exceeds them all.
    "bias": [None, "bias"],
    "tied": [None, "tied"],
    "wrt": [None, "hidden", "kernel"],
    **OPTIONS,
}
CASES = generate_pairwise_cases(FACTORS)


def build_arguments(case):
    shape, dtype = LAYOUTS[case["layout"]], np.dtype(case["dtype"])
    return build_options(case, shape, dtype=dtype) | {
        "hidden": draw_normal(*shape[:-1], HIDDEN_SIZE, dtype=dtype),
        "kernel": draw_normal(HIDDEN_SIZE, shape[-1], seed=6, dtype=dtype),
        "bias": draw_normal(shape[-1], seed=7, dtype=dtype) if case["bias"] else None,
        "chunk_size": case["chunk_size"],
        "tied": case["tied"],
        "wrt": [case["wrt"]] if case["wrt"] else None,
    }


def is_interpreted(index, case):
    return index % 16 == 0 and case["dtype"] == "float32" and case["chunk_size"] != 1


@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("case", build_parameters(CASES, interpreted=is_interpreted))
def test_options(case, implementation):
    assert_matches_reference(implementation=implementation, **build_arguments(case))


@pytest.mark.parametrize("case", build_parameters(CASES[::8]))
def test_reference_implementation(case):
    assert_matches_reference(implementation="log_softmax", **build_arguments(case))
