"""`linear_cross_entropy` stays chunked under `vmap`, `scan`, second derivatives and export."""

import functools

import jax
import pytest
from compiled_program import (
    compile_for_cpu,
    compile_function,
    count_bytes,
    count_matmuls,
    make_spec,
    measure_temporary_bytes,
)
from harness import draw_labels, draw_normal, draw_projection, draw_uniform
from mesh_harness import create_mesh
from transformation_harness import assert_transformed_matches

from jax_ce import linear_cross_entropy

pytestmark = pytest.mark.unoptimized

HIDDEN_SIZE, CLASS_COUNT = 64, 32000


def make_operand_specs(*row_shape, hidden_size=HIDDEN_SIZE, class_count=CLASS_COUNT):
    """Returns `hidden`, `kernel` and `label`, and the bytes of their float32 logits."""
    hidden, kernel = make_spec(*row_shape, hidden_size), make_spec(hidden_size, class_count)
    logits = make_spec(*row_shape, class_count)
    return (hidden, kernel, make_spec(*row_shape, dtype="int32")), count_bytes(logits)


def map_examples(**options):
    loss_fn = functools.partial(linear_cross_entropy, reduction="sum", **options)
    return lambda *operands: jax.vmap(loss_fn, (0, None, 0))(*operands).sum()


def test_grad_of_vmap_holds_one_weight_matrix_gradient():
    operands, _ = make_operand_specs(512, hidden_size=256)

    def sum_row_losses(*operands):
        return linear_cross_entropy(*operands, reduction="none").sum()

    mapped_bytes, unmapped_bytes = (
        measure_temporary_bytes(jax.value_and_grad(loss_fn, (0, 1)), *operands)
        for loss_fn in (map_examples(), sum_row_losses)
    )
    assert mapped_bytes <= unmapped_bytes + count_bytes(operands[1])


@pytest.mark.parametrize(
    "loop, reduction, mesh_shape",
    [("scan", "sum", (2, 1)), ("fori_loop", "sum", (1, 1)), ("scan", "none", (1, 1))],
)
def test_grad_of_a_loop_saves_no_weight_matrix_per_step(loop, reduction, mesh_shape):
    step_count, row_count = 32, 8
    (hidden, _, label), _ = make_operand_specs(step_count, row_count)
    mesh = create_mesh("explicit", mesh_shape)
    # Each step gathers the shards of H.
    sharding = jax.NamedSharding(mesh, jax.P(None, "data"))
    embedding = make_spec(CLASS_COUNT, HIDDEN_SIZE, sharding=sharding)

    def loss_fn(hidden, embedding, label):
        outer_kernel = embedding.T

        def compute_step(step):
            kernel = outer_kernel if loop == "fori_loop" else embedding.T
            operands = hidden[step], kernel, label[step]
            return linear_cross_entropy(*operands, reduction=reduction).sum()

        if loop == "scan":
            return jax.lax.map(compute_step, jax.numpy.arange(step_count)).sum()
        return jax.lax.fori_loop(0, step_count, lambda step, total: total + compute_step(step), 0.0)

    with jax.set_mesh(mesh):
        compiled = compile_function(jax.grad(loss_fn, (0, 1)), hidden, embedding, label)
    assert compiled.memory_analysis().temp_size_in_bytes < step_count / 4 * count_bytes(embedding)


@pytest.mark.parametrize("is_frozen", [False, True], ids=["grad_in_scan", "frozen_kernel"])
def test_scan_adds_no_matmul_where_it_saves_no_weight_gradient(is_frozen):
    operands, _ = make_operand_specs(4, 256)
    loss_fn = functools.partial(linear_cross_entropy, chunk_size=64)

    def scan_batches(function, hidden, kernel, label):
        return jax.lax.map(lambda batch: function(batch[0], kernel, batch[1]), (hidden, label))

    if is_frozen:
        step = jax.grad(lambda *operands: scan_batches(loss_fn, *operands).sum())
    else:
        step = functools.partial(scan_batches, jax.grad(loss_fn, (0, 1)))
    assert count_matmuls(compile_for_cpu(step, *operands)) == (2 if is_frozen else 3)


@pytest.mark.parametrize("row_shape", [(8, 2048), (16384,)], ids=["sequences", "single_rows"])
def test_vmap_keeps_chunk_size(row_shape):
    operands, logit_bytes = make_operand_specs(*row_shape)
    loss_fn = map_examples(chunk_size=256)
    for function in (loss_fn, jax.value_and_grad(loss_fn, (0, 1))):
        assert measure_temporary_bytes(function, *operands) < logit_bytes / 8


@pytest.mark.parametrize("chunk_size", [None, 4096])
def test_many_rows_are_chunked_when_classes_do_not_exceed_the_hidden_size(chunk_size):
    operands, logit_bytes = make_operand_specs(524288, hidden_size=1024, class_count=1000)
    loss_fn = functools.partial(linear_cross_entropy, chunk_size=chunk_size)
    step = jax.value_and_grad(loss_fn, (0, 1))
    assert measure_temporary_bytes(step, *operands) < logit_bytes / 8


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_hessian_vector_product_is_chunked(mode):
    (hidden, kernel, label), logit_bytes = make_operand_specs(16384)

    def compute_product(point, direction, label):
        gradient = jax.grad(lambda point: linear_cross_entropy(*point, label, chunk_size=128))
        if mode == "forward":
            return jax.jvp(gradient, (point,), (direction,))[1]
        return jax.vjp(gradient, point)[1](direction)

    point = hidden, kernel
    assert measure_temporary_bytes(compute_product, point, point, label) < logit_bytes / 8


@pytest.mark.parametrize("chunk_size", [None, 256])
def test_export_with_a_symbolic_batch_is_chunked(chunk_size):
    (batch_size,) = jax.export.symbolic_shape("batch_size")
    step = jax.value_and_grad(
        functools.partial(linear_cross_entropy, chunk_size=chunk_size), (0, 1)
    )
    exported = jax.export.export(jax.jit(step))(*make_operand_specs(batch_size)[0])
    operands, logit_bytes = make_operand_specs(131072)
    assert measure_temporary_bytes(exported.call, *operands) < logit_bytes / 8


@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("transformation", ["grad_of_vmap", "vmap_of_grad"])
def test_chunks_that_straddle_examples_give_the_formulas_values(transformation, implementation):
    assert_transformed_matches(
        transformation,
        label=draw_labels(3, 7, class_count=4, ignored=0.3),
        sample_weight=draw_uniform(3, 7),
        reduction="none",
        cotangent=draw_normal(3, 7),
        chunk_size=5,
        implementation=implementation,
        **draw_projection(3, 7, hidden_size=6, class_count=4),
    )
