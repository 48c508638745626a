"""The static types of the public functions. mypy checks the `assert_type` calls in this file."""

import inspect
from collections.abc import Callable
from typing import Any, assert_type, get_args, get_overloads

import pytest
from jax import Array

from jax_ce import CrossEntropyLoss, CrossEntropyStats, cross_entropy, linear_cross_entropy

LossAndStats = tuple[Array, CrossEntropyStats]


def check_return_types(x: Array, flag: bool) -> None:
    assert_type(cross_entropy(x, x, None, -100, "sum", temperature=2.0), Array)
    assert_type(cross_entropy(x, x, return_stats=False), Array)
    assert_type(cross_entropy(x, x, return_stats=True), LossAndStats)
    assert_type(cross_entropy(x, x, return_stats=flag), Array | LossAndStats)
    assert_type(linear_cross_entropy(x, x, x, bias=x, num_classes=3), Array)
    assert_type(linear_cross_entropy(x, x, x, return_stats=True), LossAndStats)
    assert_type(linear_cross_entropy(x, x, x, return_stats=flag), Array | LossAndStats)
    assert_type(CrossEntropyLoss(x)(x, x), Array)
    assert_type(CrossEntropyLoss(return_stats=False)(x, x), Array)
    assert_type(CrossEntropyLoss(return_stats=True)(x, x), LossAndStats)
    assert_type(CrossEntropyLoss(return_stats=flag)(x, x), Array | LossAndStats)


@pytest.mark.parametrize("function", [cross_entropy, linear_cross_entropy])
def test_overloads_list_every_parameter(function: Callable[..., Any]) -> None:
    def get_annotations(function: Callable[..., Any]) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters
        return {name: p.annotation for name, p in parameters.items() if name != "return_stats"}

    overloads = get_overloads(function)
    assert len(overloads) == 3
    for overload in overloads:
        annotations = get_annotations(overload)
        (keywords,) = get_args(annotations.pop("keywords"))
        assert annotations | keywords.__annotations__ == get_annotations(function)
