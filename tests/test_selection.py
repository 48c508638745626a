"""Which backend a call gets, read from programs lowered for hardware that need not be present."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ce import _selection, cross_entropy, linear_cross_entropy

OPTIONS = dict(label_smoothing=0.1, z_loss=1e-4, softcap=30.0)


@pytest.fixture
def hopper(monkeypatch):
    """Makes the selection assume a GPU on which the kernels are verified."""
    monkeypatch.setattr(_selection, "_has_verified_gpu", lambda: True)
    jax.clear_caches()
    yield
    jax.clear_caches()


def create_spec(*shape, dtype="bfloat16", sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding)


def lower_step(function, *arrays, platform="cuda", wrt=0, **options):
    step = jax.value_and_grad(lambda *arrays: function(*arrays, **options).sum(), wrt)
    return jax.jit(step).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


def count_kernel_calls(text):
    return text.count("custom_call @mosaic_gpu")


LOGITS = create_spec(8192, 50257), create_spec(8192, dtype="int32")
HEAD = create_spec(8192, 768), create_spec(768, 50257), create_spec(8192, dtype="int32")


@pytest.mark.parametrize("platform", ["tpu", "cpu", "rocm"])
def test_default_lowers_to_plain_xla_elsewhere(platform, hopper):
    for text in (
        lower_step(cross_entropy, *LOGITS, platform=platform, **OPTIONS),
        lower_step(linear_cross_entropy, *HEAD, platform=platform, wrt=(0, 1), **OPTIONS),
    ):
        # A CPU has its own exponential, which rounds its argument to a power of two.
        assert f"stablehlo.{'round_nearest_even' if platform == 'cpu' else 'exponential'}" in text
        assert "mosaic" not in text


def test_default_avoids_the_kernel_on_an_unverified_gpu(monkeypatch, hopper):
    monkeypatch.setattr(_selection, "_has_verified_gpu", lambda: False)
    assert count_kernel_calls(lower_step(cross_entropy, *LOGITS)) == 0


def get_kernel_results(text):
    """Returns the result types of each kernel call."""
    return re.findall(r"custom_call @mosaic_gpu.* -> (.*)", text)


@pytest.mark.parametrize(
    "dtype, reduction, writes_gradient",
    # The gradient comes with the loss, unless it has to wait for the cotangent.
    [
        ("bfloat16", "mean", True),
        ("float32", "sum", True),
        ("bfloat16", "none", False),
        ("float16", "mean", False),
    ],
)
def test_default_takes_the_kernel_on_a_verified_gpu(dtype, reduction, writes_gradient, hopper):
    logits = create_spec(8192, 50257, dtype=dtype)
    (results,) = get_kernel_results(
        lower_step(cross_entropy, logits, LOGITS[1], reduction=reduction)
    )
    assert (f"<{8192 * 50257}x" in results) == writes_gradient


def test_logged_statistics_keep_the_single_read(hopper):
    loss_fn = functools.partial(cross_entropy, return_stats=True)
    step = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))
    text = step.trace(*LOGITS).lower(lowering_platforms=("cuda",)).as_text()
    (results,) = get_kernel_results(text)
    assert f"<{8192 * 50257}x" in results
    assert not re.search(r"stablehlo.exponential.*8192x50257", text)


def test_unread_statistics_do_not_change_the_kernel(hopper):
    def drop_stats(*arrays):
        return cross_entropy(*arrays, return_stats=True)[0]

    expected = get_kernel_results(lower_step(cross_entropy, *LOGITS))
    assert get_kernel_results(lower_step(drop_stats, *LOGITS)) == expected


def test_single_device_call_takes_the_kernel_on_a_host_with_several(hopper):
    sharding = jax.sharding.make_single_device_sharding(jax.devices("cpu")[3])
    arrays = (create_spec(*x.shape, dtype=x.dtype, sharding=sharding) for x in LOGITS)
    assert count_kernel_calls(lower_step(cross_entropy, *arrays)) == 1


@pytest.mark.parametrize("dtype, has_logits", [("bfloat16", False), ("float32", True)])
def test_head_stores_logits_only_without_the_matmul_kernel(dtype, has_logits, hopper):
    operands = (create_spec(*x.shape, dtype=dtype) for x in HEAD[:2])
    text = lower_step(linear_cross_entropy, *operands, HEAD[2], wrt=(0, 1), chunk_size=4096)
    assert count_kernel_calls(text) > 0
    assert bool(re.search(r"4096x50\d\d\dxf32", text)) == has_logits


@pytest.mark.parametrize("implementation", ["xla", "log_softmax"])
def test_a_named_backend_is_not_replaced(implementation, hopper):
    assert (
        count_kernel_calls(lower_step(cross_entropy, *LOGITS, implementation=implementation)) == 0
    )


def test_export_avoids_the_kernel(hopper):
    step = jax.jit(jax.value_and_grad(cross_entropy))
    exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(*LOGITS)
    assert "mosaic" not in exported.mlir_module()


@pytest.mark.parametrize(
    "shape, dtype, axis, soft",
    [
        ((16384, 151936), "bfloat16", -1, False),  # More than 2**31 logits.
        ((3, 262144), "float32", -1, False),  # A row too long for shared memory.
        ((5, 32001), "bfloat16", -1, True),
        ((7, 50257), "float32", -1, False),
        ((8, 19, 513, 513), "bfloat16", 1, False),
        ((2, 150, 64, 64), "float16", 1, True),
    ],
    ids=str,
)
def test_kernel_lowers_for_cuda(shape, dtype, axis, soft):
    def compute_with_stats(*arrays, **options):
        loss, stats = cross_entropy(
            *arrays, return_stats=True, num_classes=shape[axis] - 1, **options
        )
        return (
            loss
            + (stats.prediction + stats.label_rank).sum().astype(loss.dtype)
            + stats.entropy.sum()
        )

    logits = create_spec(*shape, dtype=dtype)
    rows = jax.eval_shape(functools.partial(jnp.argmax, axis=axis), logits)
    options = dict(OPTIONS, axis=axis, soft_label=soft, implementation="mosaic_gpu")
    assert (
        count_kernel_calls(
            lower_step(compute_with_stats, logits, logits if soft else rows, **options)
        )
        == 1
    )


def test_kernels_lower_with_x64_enabled():
    def count_ranks(function, *arrays):
        loss, stats = function(*arrays, return_stats=True, implementation="mosaic_gpu")
        return loss + stats.label_rank.astype(loss.dtype)

    with jax.enable_x64():
        for function, arrays in (cross_entropy, LOGITS), (linear_cross_entropy, HEAD):
            loss_fn = functools.partial(count_ranks, function)
            small = [
                create_spec(*(min(size, 300) for size in x.shape), dtype=x.dtype) for x in arrays
            ]
            assert count_kernel_calls(lower_step(loss_fn, *small)) > 0


def create_sharded_specs(kind, logits_spec):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    logits = create_spec(8192, 32000, sharding=NamedSharding(mesh, logits_spec))
    return mesh, logits, create_spec(8192, dtype="int32", sharding=NamedSharding(mesh, P("data")))


@pytest.mark.parametrize(
    "kind, logits_spec, calls",
    [
        (AxisType.Explicit, P("data"), 1),
        (AxisType.Explicit, P("data", "model"), 1),
        (AxisType.Auto, P("data"), 0),
    ],
    ids=str,
)
def test_default_takes_the_kernel_only_where_the_sharding_is_known(
    kind, logits_spec, calls, hopper
):
    mesh, *arrays = create_sharded_specs(kind, logits_spec)
    with jax.set_mesh(mesh):
        assert count_kernel_calls(lower_step(cross_entropy, *arrays)) == calls


def test_default_keeps_the_kernel_inside_shard_map(hopper):
    mesh, *arrays = create_sharded_specs(AxisType.Auto, P("data"))
    loss = jax.shard_map(
        lambda *arrays: jax.lax.psum(cross_entropy(*arrays, reduction="sum"), "data"),
        mesh=mesh,
        in_specs=P("data"),
        out_specs=P(),
    )
    assert count_kernel_calls(lower_step(loss, *arrays)) == 1


def test_sharded_head_keeps_the_kernel_on_an_explicit_mesh(hopper):
    mesh, _, label = create_sharded_specs(AxisType.Explicit, P("data"))
    hidden = create_spec(8192, 768, sharding=label.sharding)
    with jax.set_mesh(mesh):
        assert (
            count_kernel_calls(lower_step(linear_cross_entropy, hidden, HEAD[1], label, wrt=(0, 1)))
            > 0
        )


def test_named_kernel_rejects_an_unknown_sharding():
    _, *arrays = create_sharded_specs(AxisType.Auto, P("data"))
    with pytest.raises(ValueError, match="Explicit mesh or inside shard_map"):
        lower_step(cross_entropy, *arrays, implementation="mosaic_gpu")


def test_named_kernel_rejects_a_cpu():
    with pytest.raises(ValueError, match="NVIDIA GPU"):
        lower_step(cross_entropy, *LOGITS, platform="cpu", implementation="mosaic_gpu")
