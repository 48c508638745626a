"""Runs the GPU kernels on a CPU, in Mosaic's interpreter."""

import contextlib
import functools
import threading
from unittest import mock

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ce import _selection
from jax_ce._linear.mosaic_gpu import matmul
from jax_ce._rowwise import mosaic_gpu
from jax_ce._rowwise.mosaic_gpu import program, row_layout

_INTERPRETER_LOCK = threading.Lock()  # Its memory is global, and devices call it concurrently.


def _interpret_in_callback(function):
    """The interpreter has side effects that the program being lowered has not declared."""

    # Shared by all tests, so that each distinct kernel is traced and compiled once.
    @functools.partial(jax.jit, static_argnums=(1, 2))
    def run_kernel(arrays, arguments, options):
        return function(arrays, *arguments, **dict(options))

    def wrapper(arrays, *arguments, **options):
        static = arguments, tuple(options.items())

        def interpret(arrays):
            with _INTERPRETER_LOCK, plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
                return jax.device_get(run_kernel(jax.device_get(arrays), *static))

        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
            types = run_kernel.eval_shape(arrays, *static)
        return jax.pure_callback(interpret, types, arrays)

    return wrapper


def _load_values(ref, shape):
    return ref[...].reshape(shape)


def _store_values(ref, values):
    ref[...] = values.astype(ref.dtype).reshape(ref.shape)


_compute_rows = _interpret_in_callback(mosaic_gpu.compute)
_launch_matmul = _interpret_in_callback(matmul.launch)


@contextlib.contextmanager
def interpreted():
    with (
        mock.patch.object(_selection, "_check_kernel_context", lambda context: None),
        mock.patch.object(mosaic_gpu, "compute", _compute_rows),
        mock.patch.object(matmul, "launch", _launch_matmul),
        mock.patch.object(matmul, "get_multiprocessor_count", lambda: 2),
        # The interpreter can neither reshape a ref nor access another block's shared memory.
        mock.patch.multiple(program, load_values=_load_values, store_values=_store_values),
        mock.patch.object(row_layout, "MAX_BLOCK_COUNT", 1),
    ):
        yield
