"""Strict JAX settings for every test, and the `implementation` fixture."""

import gc

import jax
import pytest

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 8)
# A GPU multiplies float32 matrices in tf32 by default, which would swamp the tolerances.
jax.config.update("jax_default_matmul_precision", "highest")
# Source locations and frequent collections take about a fifth of the tracing time.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)

pytest.register_assert_rewrite("harness", "mesh_harness", "transformation_harness", "oracle")

# Doctest collection would import the recording script, which needs Paddle.
collect_ignore = ["compatibility/paddle"]


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "interpreted: without a GPU, also run this test in Mosaic's slow interpreter"
    )
    config.addinivalue_line(
        "markers", "unoptimized: on a CPU, compile this test's programs without LLVM optimization"
    )


def _uses_kernel(item):
    return hasattr(item, "callspec") and item.callspec.params.get("implementation") == "mosaic_gpu"


def pytest_collection_modifyitems(config, items):
    """Without a GPU, keeps the kernel only for the tests that ask for the interpreter."""
    selected, deselected = [], []
    for item in items:
        is_too_slow = (
            _uses_kernel(item)
            and not item.get_closest_marker("interpreted")
            and jax.default_backend() != "gpu"
        )
        (deselected if is_too_slow else selected).append(item)
    if deselected:
        config.hook.pytest_deselected(items=deselected)
        items[:] = selected


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of cached programs would hold memory and slow the garbage collector."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _set_llvm_optimization(request):
    """Compiles interpreted kernels and tests marked `unoptimized` without LLVM optimization.

    That takes 40% off the compilation time. XLA's own passes still run.
    """
    is_marked = request.node.get_closest_marker("unoptimized") is not None
    is_enabled = jax.default_backend() == "cpu" and (is_marked or _uses_kernel(request.node))
    jax.config.update("jax_disable_most_optimizations", is_enabled)


@pytest.fixture(scope="module")
def half_precision_matmuls():
    """Multiplies in 16 bits, as accelerators do, even on a CPU that would widen the operands."""
    from jax_ce import _selection

    with pytest.MonkeyPatch.context() as patch:
        tuning = _selection._CPU_TUNING._replace(widens_half_precision=False)
        patch.setattr(_selection, "_CPU_TUNING", tuning)
        yield


@pytest.fixture(params=["log_softmax", "xla", "mosaic_gpu"])
def implementation(request):
    """Each implementation's name. Without a GPU, the kernel runs in Mosaic's interpreter."""
    name = request.param
    if name != "mosaic_gpu" or jax.default_backend() == "gpu":
        yield name
        return
    from interpreter import interpreted

    with interpreted():
        yield name
