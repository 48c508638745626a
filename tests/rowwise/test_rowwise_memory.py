"""The memory of `cross_entropy`. The programs are not run, so the shapes are realistic."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from compiled_program import (
    compile_for_cpu,
    count_bytes,
    get_residuals,
    make_spec,
    measure_temporary_bytes,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_harness import create_mesh

from jax_ce import SparseLabel, cross_entropy

pytestmark = pytest.mark.unoptimized

OPTIONS = dict(label_smoothing=0.1, z_loss=1e-4, softcap=30.0)


@pytest.mark.parametrize("implementation", [None, "mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((512, 32000), "bfloat16"),
        ((4, 128, 50257), "bfloat16"),
        ((256, 151936), "float16"),
        ((700, 21843), "float32"),
    ],
    ids=str,
)
def test_temporaries_are_under_5_percent_of_the_logits(shape, dtype, options, implementation):
    def loss_fn(x, label, **arrays):
        static = OPTIONS if options else {}
        return cross_entropy(x, label, implementation=implementation, **arrays, **static)

    x, label = make_spec(*shape, dtype=dtype), make_spec(*shape[:-1], dtype="int32")
    arrays = (
        dict(weight=make_spec(shape[-1]), sample_weight=make_spec(*shape[:-1])) if options else {}
    )
    assert measure_temporary_bytes(loss_fn, x, label, **arrays) < 0.05 * count_bytes(x)
    assert measure_temporary_bytes(
        jax.value_and_grad(loss_fn), x, label, **arrays
    ) < 0.05 * count_bytes(x)


@pytest.mark.parametrize(
    "shape, axis", [((64, 1, 50257), 2), ((6, 10, 1, 50257), 3), ((4, 2000, 1, 1024), 1)], ids=str
)
def test_axis_of_size_1_needs_no_copy_of_the_gradient(shape, axis):
    def measure_bytes(shape, axis):
        label = make_spec(*shape[:axis], *shape[axis + 1 :], dtype="int32")
        step = jax.value_and_grad(functools.partial(cross_entropy, axis=axis))
        return measure_temporary_bytes(step, make_spec(*shape), label)

    squeezed = [size for size in shape if size != 1]
    excess = measure_bytes(shape, axis) - measure_bytes(squeezed, squeezed.index(shape[axis]))
    assert excess < 0.05 * count_bytes(make_spec(*shape))


def test_short_minor_axis_needs_no_large_temporary():
    x, label = make_spec(4000, 3000, 3, dtype="bfloat16"), make_spec(4000, 3, dtype="int32")
    step = jax.value_and_grad(functools.partial(cross_entropy, axis=1, implementation="xla"))
    assert measure_temporary_bytes(step, x, label) < 0.05 * count_bytes(x)


@pytest.mark.parametrize("num_classes", [None, 317])
def test_long_inner_axis_needs_one_slice_and_a_few_numbers_per_row(num_classes):
    x, label = make_spec(2, 320, 256, 256), make_spec(2, 256, 256, dtype="int32")
    loss_fn = functools.partial(
        cross_entropy, axis=1, num_classes=num_classes, implementation="xla"
    )
    assert measure_temporary_bytes(loss_fn, x, label) < count_bytes(x) / 32 + 8 * count_bytes(label)


@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
def test_sharded_bfloat16_logits_need_no_large_temporary(axis_types):
    mesh = create_mesh(axis_types)
    x = make_spec(1024, 32000, dtype="bfloat16", sharding=NamedSharding(mesh, P("data", "model")))
    label = make_spec(1024, dtype="int32", sharding=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        temporary_bytes = measure_temporary_bytes(jax.value_and_grad(cross_entropy), x, label)
    assert temporary_bytes < 0.05 * count_bytes(x) / mesh.size


def test_row_losses_need_no_large_temporary():
    def loss_fn(x, label, advantage):
        losses, stats = cross_entropy(x, label, reduction="none", return_stats=True)
        return jnp.vdot(losses, advantage), stats

    x = make_spec(512, 50257, dtype="bfloat16")
    step = jax.value_and_grad(loss_fn, has_aux=True)
    assert measure_temporary_bytes(
        step, x, make_spec(512, dtype="int32"), make_spec(512)
    ) < 0.05 * count_bytes(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("class_count, weighted", [(50257, False), (50257, True), (21843, True)])
def test_soft_labels_need_no_large_temporary(class_count, weighted, dtype):
    x = make_spec(512, class_count, dtype=dtype)
    arrays = dict(weight=make_spec(class_count), sample_weight=make_spec(512)) if weighted else {}
    step = jax.value_and_grad(functools.partial(cross_entropy, soft_label=True))
    assert measure_temporary_bytes(step, x, x, **arrays) < 0.05 * count_bytes(x)


@pytest.mark.parametrize("options", [dict(return_stats=True), dict(use_softmax=False)], ids=str)
def test_float16_soft_labels_need_no_large_temporary(options):
    x = make_spec(512, 50257, dtype="float16")
    loss_fn = functools.partial(cross_entropy, soft_label=True, **options)
    assert measure_temporary_bytes(loss_fn, x, x) < 0.05 * count_bytes(x)


@pytest.mark.parametrize("implementation", ["xla", "mosaic_gpu"], indirect=True)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_saves_one_array_of_the_logits_size(options, reduction, implementation):
    def loss_fn(x, label):
        return cross_entropy(
            x, label, reduction=reduction, implementation=implementation, **options
        )

    row_count = 64
    x = make_spec(row_count, 50257, dtype="bfloat16")
    residuals = get_residuals(loss_fn, x, make_spec(row_count, dtype="int32"))
    assert sum(map(count_bytes, residuals)) <= count_bytes(x) + 16 * count_bytes(
        make_spec(row_count)
    )


@pytest.mark.parametrize("use_softmax", [True, False])
def test_sparse_label_temporaries_do_not_grow_with_the_index_count(use_softmax):
    def loss_fn(x, label):
        return cross_entropy(x, label, use_softmax=use_softmax, label_smoothing=0.1)

    x = make_spec(18, 98304)
    label = SparseLabel(make_spec(18, 64, dtype="int32"), make_spec(18, 64))
    assert measure_temporary_bytes(jax.value_and_grad(loss_fn), x, label) < 2 * count_bytes(x)


def test_sums_over_classes_do_not_fuse_with_the_sum_over_rows():
    # Such a fusion stores its operands in buffers that the memory analysis does not show.
    x = label = make_spec(20, 944, 1981, sharding=NamedSharding(create_mesh("auto"), P("data")))
    step = jax.value_and_grad(functools.partial(cross_entropy, soft_label=True))
    program = compile_for_cpu(step, x, label).as_text()
    assert re.search(r"\(.*f32\[5,944,1981\].*\) -> f32\[5,944\] ", program)
    assert not re.search(r"\(.*f32\[5,944,1981\].*\) -> f32\[\] ", program)


def test_gradient_is_computed_once_for_both_of_the_callers_matmuls():
    def loss_fn(hidden, kernel, label):
        return cross_entropy(hidden @ kernel, label)

    operands = make_spec(8, 64, 128), make_spec(128, 32000), make_spec(8, 64, dtype="int32")
    temporary_bytes = measure_temporary_bytes(jax.value_and_grad(loss_fn, (0, 1)), *operands)
    # The gradient overwrites the logits, and one matmul may read a transposed copy.
    assert temporary_bytes < 2.1 * count_bytes(make_spec(8, 64, 32000))
