"""Programs compiled for an H100, down to machine code. It takes JAX's CUDA plugin, but no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from jax_ce import cross_entropy, linear_cross_entropy

pytest.importorskip("jax_cuda13_plugin")

# NVIDIA's figures for the SXM card, in the form that XLA reads.
H100 = """
platform_name: "CUDA"
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 80000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
OPTIONS = dict(label_smoothing=0.1, z_loss=1e-4, softcap=30.0)


def compile_for_h100(function, *shapes):
    """Float arguments are given by shape and are bfloat16. The last argument is the label."""
    jax.devices()  # Loads the plugin.
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "gpu"), jax.P())
    arrays = [
        jax.ShapeDtypeStruct(
            shape, jnp.int32 if len(shape) == 1 else jnp.bfloat16, sharding=sharding
        )
        for shape in shapes
    ]
    return jax.jit(function).lower(*arrays).compile({"xla_gpu_autotune_level": 0})


def compile_step(shape, **options):
    step = jax.value_and_grad(functools.partial(cross_entropy, **options))
    return compile_for_h100(step, shape, shape if options.get("soft_label") else shape[:1])


@pytest.mark.parametrize("name", ["xla", "mosaic_gpu"])
@pytest.mark.parametrize(
    "options", [OPTIONS, dict(OPTIONS, soft_label=True, num_classes=128000)], ids=["hard", "soft"]
)
def test_temporaries_are_under_5_percent_of_the_logits(options, name):
    memory = compile_step((4096, 128256), implementation=name, **options).memory_analysis()
    assert memory.temp_size_in_bytes < 0.05 * 4096 * 128256 * 2


@pytest.mark.parametrize("row_count, class_count", [(8192, 32000), (16384, 151937)])
def test_only_the_kernel_accesses_the_logits(row_count, class_count, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    program = compile_step((row_count, class_count), implementation="mosaic_gpu").as_text()
    # In particular, no pass multiplies the gradient by a cotangent of 1.
    shapes = f"{row_count},{class_count}|{row_count * class_count}"
    operations = re.findall(rf"= \(?.*bf16\[(?:{shapes})\]\S* ([\w-]+)\(", program)
    assert set(operations) - {"parameter", "bitcast", "tuple", "get-tuple-element"} == {
        "custom-call"
    }
    ptx = "".join(capfd.readouterr())
    assert "cp.async.bulk" in ptx
    assert re.search(r"st\S*\.(v4\.b32|v2\.b64)", ptx)
    # The exchange has a barrier that orders memory, unlike the relaxed one at the kernel's start.
    assert re.search(r"barrier\.cluster\.arrive;", ptx)


def test_layer_with_few_classes_needs_no_copy_of_hidden():
    step = jax.value_and_grad(linear_cross_entropy, (0, 1))
    memory = compile_for_h100(step, (2**18, 768), (768, 3), (2**18,)).memory_analysis()
    assert memory.temp_size_in_bytes < 2**18 * 768 * 2 / 8


def test_matmul_kernel_has_no_spills_and_one_stored_matrix(monkeypatch, capfd):
    def compute_loss(hidden, embedding, label):
        options = dict(chunk_size=4096, implementation="mosaic_gpu")
        return linear_cross_entropy(hidden, embedding.T, label, **options)

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    step = jax.value_and_grad(compute_loss, (0, 1))
    memory = compile_for_h100(step, (8192, 768), (131072, 768), (8192,)).memory_analysis()
    assert set(re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))) == {"0"}
    stored_bytes, accumulator_bytes = 4096 * 131072 * 2, 131072 * 768 * 4
    assert memory.temp_size_in_bytes < 1.1 * (stored_bytes + accumulator_bytes)
