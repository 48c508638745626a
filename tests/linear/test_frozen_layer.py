"""Per-row results of a frozen output layer, whose gradients the forward pass writes."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_matches_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_projection,
    evaluate_with_grads,
    f32,
)
from jax.sharding import PartitionSpec as P
from mesh_harness import assert_class_parallel_matches, assert_sharded_matches, create_mesh
from transformation_harness import TRANSFORMATIONS, assert_transformed_matches

pytestmark = pytest.mark.unoptimized

ROW_SHAPE, CLASS_COUNT = (4, 5), 12
LABEL = draw_labels(*ROW_SHAPE, class_count=CLASS_COUNT, ignored=0.3)
COTANGENT = draw_normal(*ROW_SHAPE, seed=3) * (np.arange(5) != 2)
ARGUMENTS = draw_projection(*ROW_SHAPE, hidden_size=3, class_count=CLASS_COUNT) | dict(
    label=LABEL, cotangent=f32(COTANGENT), chunk_size=3, frozen=True
)
LOG_PROBS = ARGUMENTS | {"function": "compute_log_probs"}
TEACHER = draw_projection(
    *ROW_SHAPE, hidden_size=2, class_count=CLASS_COUNT, seed=1, prefix="teacher_"
)
CALLS = {
    "log_probs": LOG_PROBS | dict(softcap=f32(4), temperature=f32(1.3)),
    "entropy": LOG_PROBS | dict(stats_cotangents={"entropy": 0.3}),
    "loss": ARGUMENTS | dict(reduction="none", sample_weight=draw_normal(1, 5), z_loss=f32(0.02)),
    "soft_label": ARGUMENTS
    | dict(
        reduction="none",
        label=draw_distributions(*ROW_SHAPE, CLASS_COUNT),
        soft_label=True,
        cotangent=f32(COTANGENT[..., None]),
    ),
    "distillation": ARGUMENTS | TEACHER | dict(reduction="none", label_weight=0.3),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    _, grads = assert_matches_reference(**CALLS[name])
    assert "hidden" in grads


@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("dtype, loss_scale", [(jnp.bfloat16, 1.0), (jnp.float16, 2.0**10)])
def test_half_precision(dtype, loss_scale, implementation):
    operands = {name: ARGUMENTS[name].astype(dtype) for name in ("hidden", "kernel", "bias")}
    assert_matches_reference(
        **LOG_PROBS | operands | {"cotangent": f32(loss_scale * COTANGENT)},
        implementation=implementation,
        grad_rtol=2 * oracle.get_tolerance(dtype),
    )


def test_nonfinite_rows_and_cotangents_that_meet_a_zero():
    is_ignored, is_unused = LABEL == -100, COTANGENT == 0
    hidden = np.where(is_unused[..., None], np.nan, ARGUMENTS["hidden"])
    cotangent = f32(np.where(is_ignored, np.inf, COTANGENT))
    *_, grads = evaluate_with_grads(
        wrt=["hidden"], **LOG_PROBS | dict(hidden=hidden, cotangent=cotangent)
    )
    _, expected = assert_matches_reference(**LOG_PROBS)
    np.testing.assert_array_equal(grads["hidden"], expected["hidden"])


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformations(transformation):
    assert_transformed_matches(transformation, **LOG_PROBS)


def test_sharded_rows_and_classes():
    specs = dict(hidden=P("data"), label=P("data"), kernel=P(None, "model"), bias=P("model"))
    arguments = {name: value for name, value in LOG_PROBS.items() if name != "cotangent"}
    assert_sharded_matches(create_mesh("explicit"), specs, **arguments)


def test_class_axis_name():
    assert_class_parallel_matches("grad_of_shard_map", **CALLS["log_probs"])
