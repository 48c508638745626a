"""`class_axis_name`: vocabulary parallelism inside `shard_map` and `pmap`."""

import jax
import numpy as np
import oracle
import pytest
from harness import (
    compute_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_stats_cotangents,
    draw_uniform,
    f32,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_harness import CLASS_SHARD_COUNT, assert_class_parallel_matches, create_mesh

from jax_ce import cross_entropy, linear_cross_entropy

pytestmark = pytest.mark.unoptimized

ROW_COUNT, HIDDEN_SIZE, LOCAL_CLASS_COUNT = 24, 8, 520
PADDED_COUNT = CLASS_SHARD_COUNT * LOCAL_CLASS_COUNT
CLASS_COUNT = 3 * LOCAL_CLASS_COUNT - 7  # The last device holds only padding.
OPERANDS = {
    "logits": {"input": draw_normal(ROW_COUNT, PADDED_COUNT, scale=3)},
    "linear": draw_projection(ROW_COUNT, hidden_size=HIDDEN_SIZE, class_count=PADDED_COUNT),
}
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT, ignored=0.25)
LABEL[:4] = 0, LOCAL_CLASS_COUNT - 1, LOCAL_CLASS_COUNT, CLASS_COUNT - 1
ALL_OPTIONS = dict(
    weight=draw_uniform(PADDED_COUNT),
    sample_weight=draw_uniform(ROW_COUNT) * (np.arange(ROW_COUNT) != 5),
    label_smoothing=f32(0.1),
    z_loss=f32(0.01),
    logit_scale=f32(0.8),
    softcap=f32(6),
    temperature=f32(1.2),
    num_classes=CLASS_COUNT,
    return_stats=True,
)
VARIANTS = {
    "smoothed": dict(label=LABEL, label_smoothing=0.1),
    "hard": dict(label=LABEL, **ALL_OPTIONS),
    "soft": dict(label=draw_distributions(ROW_COUNT, PADDED_COUNT), soft_label=True, **ALL_OPTIONS),
    "per_row": dict(
        label=LABEL,
        reduction="none",
        cotangent=draw_normal(ROW_COUNT),
        return_stats=True,
        stats_cotangents=draw_stats_cotangents(ROW_COUNT, fields=["entropy", "logsumexp"]),
    ),
}


@pytest.mark.parametrize(
    "function, wrapper, variant, implementation",
    [
        ("logits", "grad_of_shard_map", "soft", "log_softmax"),
        ("logits", "shard_map", "per_row", None),
        ("logits", "unchecked_shard_map", "smoothed", None),
        ("logits", "pmap", "hard", None),
        ("linear", "grad_of_shard_map", "hard", None),
        ("linear", "shard_map", "soft", "xla"),
        ("linear", "unchecked_shard_map", "per_row", "log_softmax"),
        ("linear", "pmap", "smoothed", None),
    ],
)
def test_global_loss_from_per_row_collectives(wrapper, variant, implementation, function):
    options = VARIANTS[variant] | ({"chunk_size": 10} if function == "linear" else {})
    collectives = assert_class_parallel_matches(
        wrapper, implementation=implementation, **OPERANDS[function], **options
    )
    # At most 32 numbers per row, and the gradient of `hidden`. Both are below one local operand.
    hidden_size = HIDDEN_SIZE if function == "linear" else 0
    assert 0 < sum(c.size for c in collectives) <= ROW_COUNT * (32 + 2 * hidden_size), collectives
    assert not any({LOCAL_CLASS_COUNT, PADDED_COUNT} & set(c.shape) for c in collectives)


def test_masked_shards_ties_and_nan_in_an_ignored_row():
    inf, nan = np.inf, np.nan
    input = f32(
        [
            [-inf, -inf, -inf, -inf, 1, 0, -inf, -inf],  # Three devices hold only masked classes.
            [0, 0, 0, 5, 5, 0, 5, 0],  # Equal maxima on three devices.
            [1e8, 1e8, 1e8, 1e8, 1e8, 1e8, 1e8, 1e8],
            [nan, 0, 0, 0, inf, 0, 0, 0],
        ]
    )
    assert_class_parallel_matches(
        "grad_of_shard_map", input=input, label=np.int32([5, 6, 7, -100]), return_stats=True
    )


def test_zero_weight_hides_nan_on_any_one_device():
    input = draw_normal(3, 8)
    input[1, 6] = np.nan
    arrays = dict(input=input, label=np.int32([0, 1, 7]), sample_weight=f32([1, 0, 2]))
    assert_class_parallel_matches("grad_of_shard_map", reduction="sum", **arrays)


def test_label_beyond_the_global_class_count_gives_nan():
    mesh = create_mesh("auto", (1, CLASS_SHARD_COUNT))
    mapped = jax.shard_map(
        lambda *arrays: cross_entropy(*arrays, reduction="none", class_axis_name="model"),
        mesh=mesh,
        in_specs=(P(None, "model"), P()),
        out_specs=P(),
    )
    arrays = jax.device_put((draw_normal(3, 8), np.int32([7, 8, -1])), NamedSharding(mesh, P()))
    np.testing.assert_array_equal(np.isnan(jax.jit(mapped)(*arrays)), [False, True, True])


def test_second_order_with_data_and_vocabulary_parallelism():
    operands = draw_projection(ROW_COUNT, hidden_size=3, class_count=12)
    direction = draw_projection(ROW_COUNT, hidden_size=3, class_count=12, seed=1)
    label = draw_labels(ROW_COUNT, class_count=12, ignored=0.25)
    specs = dict(hidden=P("data"), kernel=P(None, "model"), bias=P("model"))

    @jax.shard_map(in_specs=(specs, P("data")), out_specs=P())
    def loss_fn(operands, label):
        options = dict(reduction="sum", chunk_size=5, class_axis_name="model")
        return jax.lax.psum(linear_cross_entropy(label=label, **operands, **options), "data")

    @jax.jit
    def compute_product(operands, direction, label):
        return jax.jvp(jax.grad(lambda point: loss_fn(point, label)), (operands,), (direction,))[1]

    with jax.set_mesh(create_mesh("explicit", (2, 4))):
        arrays = jax.device_put((operands, direction, label), (specs, specs, P("data")))
        products = jax.device_get(compute_product(*arrays))
    arguments = dict(label=label, reduction="sum", **operands)
    expected = oracle.compute_hessian_product(compute_reference, arguments, direction)
    jax.tree.map(oracle.assert_close, products, expected)
