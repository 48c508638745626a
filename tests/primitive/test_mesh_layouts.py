"""Values, temporary memory and collective bytes over meshes and partition specs."""

import math

import jax
import numpy as np
import oracle
import pytest
from compiled_program import compile_function, find_collectives, make_spec
from harness import (
    OPTIONS,
    build_options,
    build_parameters,
    draw_labels,
    draw_normal,
    draw_projection,
    generate_pairwise_cases,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_harness import AXIS_TYPES, assert_sharded_matches, create_mesh

from jax_ce import SparseLabel, cross_entropy, linear_cross_entropy

pytestmark = pytest.mark.unoptimized

BATCH_SIZE, LENGTH, HIDDEN_SIZE, CLASS_COUNT, CHUNK_SIZE = 8, 192, 8, 1024, 12
FLOAT_BYTES = 4
LABEL = draw_labels(BATCH_SIZE, LENGTH, class_count=CLASS_COUNT, ignored=0.25)
LABEL[0] = LABEL[:, : LENGTH // 8] = -100  # The first device has no row, on either row axis.
PROJECTION = draw_projection(BATCH_SIZE, LENGTH, hidden_size=HIDDEN_SIZE, class_count=CLASS_COUNT)

# "data" and "model" give the array dimension that each mesh axis shards.
FACTORS = {
    "function": ["logits", "linear", "linear_fsdp"],
    "mesh_shape": [(1, 8), (8, 1), (2, 4), (2, 2)],
    "axis_types": list(AXIS_TYPES),
    "data": ["batch", "sequence"],
    "model": ["batch", "sequence", "classes"],
    "reduction": ["mean", "none"],
    "tied": [None, "tied"],
}


@pytest.mark.parametrize("case", build_parameters(generate_pairwise_cases(FACTORS, seed=1)))
def test_sweep(case):
    mesh = create_mesh(case["axis_types"], case["mesh_shape"])
    batch_axes, sequence_axes, class_axes = (
        tuple(axis for axis in mesh.axis_names if case[axis] == dimension) or None
        for dimension in ("batch", "sequence", "classes")
    )
    class_shard_count = math.prod(mesh.shape[axis] for axis in class_axes or ())
    local_row_count = BATCH_SIZE * LENGTH * class_shard_count // mesh.size
    local_class_count = CLASS_COUNT // class_shard_count
    row_spec = P(batch_axes, sequence_axes)
    specs = {
        "input": P(batch_axes, sequence_axes, class_axes),
        "hidden": row_spec,
        "label": row_spec,
        "kernel": P("data" if case["function"] == "linear_fsdp" else None, class_axes),
        "bias": P(class_axes),
    }

    # The budgets are in elements per device. Each row has up to 32 per-row numbers.
    memory_budget = 32 * local_row_count
    collective_budget = 32 * (local_row_count if class_shard_count > 1 else 1)
    if case["function"] == "logits":
        operands = {"input": draw_normal(BATCH_SIZE, LENGTH, CLASS_COUNT, scale=2)}
        memory_budget += 2 * local_row_count * local_class_count
    else:
        operands = PROJECTION | {"chunk_size": CHUNK_SIZE, "tied": case["tied"]}
        hidden_count = local_row_count * HIDDEN_SIZE
        weight_count = (HIDDEN_SIZE + 1) * local_class_count
        memory_budget += 4 * (CHUNK_SIZE * local_class_count + hidden_count + weight_count)
        # One all-reduce of the gradient; with FSDP, also an all-gather in each pass.
        collective_budget += weight_count * (3 if case["function"] == "linear_fsdp" else 1)
        collective_budget += hidden_count if class_shard_count > 1 else 0
        auto_sequence_axes = set(sequence_axes or ()) & set(mesh.auto_axes)
        if math.prod(mesh.shape[axis] for axis in auto_sequence_axes) > 1:
            # All-to-alls of `hidden` in each pass, of its gradient, and of 12 numbers per row.
            collective_budget += 3 * hidden_count + 12 * local_row_count

    compiled = assert_sharded_matches(
        mesh, specs, label=LABEL, reduction=case["reduction"], label_smoothing=0.1, **operands
    )
    assert compiled.memory_analysis().temp_size_in_bytes <= FLOAT_BYTES * memory_budget
    collectives = find_collectives(compiled)
    assert sum(collective.size for collective in collectives) <= collective_budget, collectives


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
def test_sequence_sharding_and_vmap_cost_as_much_as_batch_sharding(axis_types):
    mesh = create_mesh(axis_types, (8, 1))
    hidden_size, class_count = 256, 32000

    def compile_step(row_spec, **vmap_options):
        def loss_fn(*operands):
            def sum_rows(*operands):
                return linear_cross_entropy(*operands, reduction="sum", chunk_size=512)

            mapped = jax.vmap(sum_rows, **vmap_options) if vmap_options else sum_rows
            return mapped(*operands).sum()

        rows, replicated = NamedSharding(mesh, row_spec), NamedSharding(mesh, P())
        with jax.set_mesh(mesh):
            return compile_function(
                jax.value_and_grad(loss_fn, (0, 1)),
                make_spec(8, 4096, hidden_size, sharding=rows),
                make_spec(hidden_size, class_count, sharding=replicated),
                make_spec(8, 4096, dtype="int32", sharding=rows),
            )

    in_axes = 0, None, 0
    programs = {
        "sequence": compile_step(P(None, "data")),
        "vmap": compile_step(P("data"), in_axes=in_axes),
    }
    if axis_types == "auto":
        programs["spmd"] = compile_step(P("data"), in_axes=in_axes, spmd_axis_name="data")
    baseline_bytes = compile_step(P("data")).memory_analysis().temp_size_in_bytes
    for name, compiled in programs.items():
        assert compiled.memory_analysis().temp_size_in_bytes <= 1.25 * baseline_bytes, name
        collectives = [c for c in find_collectives(compiled) if c.size > 8]
        if (name, axis_types) == ("sequence", "auto"):  # Whole rows move there and back, once.
            moves = [c for c in collectives if c.kind == "all-to-all" and not c.in_loop]
            assert sum(c.size for c in moves) <= 2.1 * 4096 * hidden_size
            collectives = [c for c in collectives if c not in moves]
        exchanged = [(c.kind, c.size) for c in collectives]
        assert exchanged == [("all-reduce", hidden_size * class_count)], name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("function", ["logits", "linear"])
def test_several_indices_stay_on_their_device(function, dtype):
    mesh = create_mesh("auto")
    rows, replicated = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
    label = SparseLabel(
        make_spec(32, 64, 8, dtype="int32", sharding=rows), make_spec(32, 64, 8, sharding=rows)
    )
    if function == "logits":
        operands, expected = [make_spec(32, 64, 1000, dtype=dtype, sharding=rows)], []
        step = jax.value_and_grad(cross_entropy)
    else:
        hidden = make_spec(32, 64, 16, dtype=dtype, sharding=rows)
        operands = [hidden, make_spec(16, 1000, dtype=dtype, sharding=replicated)]
        step, expected = jax.value_and_grad(linear_cross_entropy, (0, 1)), [("all-reduce", 16000)]
    collectives = find_collectives(compile_function(step, *operands, label))
    assert [(c.kind, c.size) for c in collectives if c.size > 8] == expected


@pytest.mark.parametrize(
    "axis_types, hidden_spec, tied",
    [
        ("auto", P("data"), None),
        ("auto", P("data", "model"), "tied"),
        ("auto", P("data", None, "model"), None),
        ("explicit", P("data", None, "model"), None),
        ("mixed", P("model", None, "data"), "tied"),
    ],
    ids=str,
)
def test_few_classes_neither_copy_nor_move_hidden(axis_types, hidden_spec, tied):
    shape = 16, 1022  # Enough rows for the weight gradient to take several blocks.
    operands = draw_projection(*shape, hidden_size=768, class_count=5)
    label = draw_labels(*shape, class_count=5, ignored=0.25)
    operands["hidden"][label == -100] = np.nan
    specs = dict(hidden=hidden_spec, label=P(*hidden_spec[:2]), kernel=P(*hidden_spec[2:]))
    mesh = create_mesh(axis_types)
    compiled = assert_sharded_matches(mesh, specs, label=label, tied=tied, **operands)
    local_size = math.prod(NamedSharding(mesh, hidden_spec).shard_shape((*shape, 768)))
    assert compiled.memory_analysis().temp_size_in_bytes < FLOAT_BYTES * local_size * 0.6
    assert sum(collective.size for collective in find_collectives(compiled)) < local_size / 16


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_few_classes_keep_their_row_axes_with_all_options(dtype):
    case = {name: levels[-1] for name, levels in OPTIONS.items()} | {"label": "soft"}
    assert_sharded_matches(
        create_mesh("auto"),
        dict(hidden=P("data", "model"), label=P("data", "model")),
        **draw_projection(4, 6, 3, hidden_size=32, class_count=6, dtype=dtype),
        **build_options(case, (4, 6, 3, 6)),
    )


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "partly_manual"])
def test_few_classes_with_sharded_features_keep_their_explicit_shardings(is_manual):
    operands = draw_projection(8, 4, hidden_size=32, class_count=3)
    arrays = operands["hidden"], operands["kernel"], draw_labels(8, 4, class_count=3, ignored=0.25)

    def compute_losses(*arrays):
        return linear_cross_entropy(*arrays, reduction="none")

    if is_manual:
        specs = dict(in_specs=(P("data"), P(), P("data")), out_specs=P("data"))
        compute_losses = jax.shard_map(compute_losses, axis_names={"data"}, **specs)
    with jax.set_mesh(create_mesh("explicit")):
        sharded = jax.device_put(arrays, (P("data", None, "model"), P("model"), P("data")))
        losses = jax.jit(compute_losses)(*sharded)
        grad = jax.jit(jax.grad(lambda *arrays: compute_losses(*arrays).sum(), 1))(*sharded)
    assert jax.typeof(losses).sharding.spec == P("data", None)
    assert jax.typeof(grad) == jax.typeof(sharded[1])
    expected = oracle.linear_cross_entropy(*arrays, reduction="none")
    oracle.assert_close(np.asarray(losses), expected.loss)
    oracle.assert_close(np.asarray(grad), expected.grads["kernel"])


SMALL_PROJECTION = draw_projection(8, 16, hidden_size=4, class_count=24)
SMALL_LABEL = draw_labels(8, 16, class_count=24, ignored=0.25)


@pytest.mark.parametrize("implementation", [None, "log_softmax"])
def test_rows_sharded_over_an_explicit_axis_of_size_one(implementation):
    specs = dict(hidden=P("data"), label=P("data"), kernel=P(None, "model"), bias=P("model"))
    assert_sharded_matches(
        create_mesh("explicit", (1, 8)),
        specs,
        label=SMALL_LABEL,
        chunk_size=20,
        implementation=implementation,
        **SMALL_PROJECTION,
    )


@pytest.mark.parametrize("function", ["logits", "linear"])
def test_mask_sharded_unlike_the_labels(function):
    operands = SMALL_PROJECTION if function == "linear" else {"input": draw_normal(8, 16, 24)}
    specs = dict(input=P("data"), hidden=P("data"), label=P("data"), sample_weight=P(None, "data"))
    assert_sharded_matches(
        create_mesh("explicit"),
        specs,
        label=SMALL_LABEL,
        sample_weight=draw_normal(8, 16, seed=1) > 0,
        return_stats=True,
        **operands,
    )


def test_reduced_weight_matrix_gets_an_unreduced_gradient():
    hidden, kernel = SMALL_PROJECTION["hidden"], SMALL_PROJECTION["kernel"]

    @jax.jit
    def step(hidden, kernel, label):
        kernel = jax.reshard(kernel, P(None, None, reduced={"data"}))
        loss, grad = jax.value_and_grad(linear_cross_entropy, 1)(hidden, kernel, label)
        assert jax.typeof(grad).sharding.spec.unreduced == {"data"}
        return loss, jax.reshard(grad, P())

    with jax.set_mesh(create_mesh("explicit")):
        arrays = jax.device_put((hidden, kernel, SMALL_LABEL), (P("data"), P(), P("data")))
        loss, grad = map(np.asarray, step(*arrays))
    expected = oracle.linear_cross_entropy(hidden, kernel, SMALL_LABEL)
    oracle.assert_close(loss, expected.loss)
    oracle.assert_close(grad, expected.grads["kernel"])
