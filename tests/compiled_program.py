"""Reads memory, arithmetic and collectives from compiled programs, which need not be run."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp


def make_spec(*shape, dtype="float32", sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding)


def count_bytes(array):
    return math.prod(array.shape) * array.dtype.itemsize


def compile_function(function, *args, **kwargs):
    return jax.jit(function).lower(*args, **kwargs).compile()


def measure_temporary_bytes(function, *args, **kwargs):
    return compile_function(function, *args, **kwargs).memory_analysis().temp_size_in_bytes


def get_residuals(function, primal, *others):
    """Returns the shapes and dtypes of the residuals of the VJP with respect to `primal`."""

    def compute_residuals(primal, *others):
        return jax.tree.leaves(jax.vjp(lambda primal: function(primal, *others), primal)[1])

    return jax.eval_shape(compute_residuals, primal, *others)


def compile_for_cpu(function, *args):
    """On a CPU the compiled program has no library calls, so all its operations are visible."""
    with jax.default_device(jax.devices("cpu")[0]):
        return compile_function(function, *args)


def count_matmuls(compiled):
    """Returns the count of `dot` instructions; a loop body counts once."""
    return len(re.findall(r" dot\(", compiled.as_text()))


def instrument_matmuls(monkeypatch):
    """Returns a list to which each matmul appends its multiplication count when it executes."""
    counts = []

    def instrument(multiply):
        def wrapper(*args, **kwargs):
            result = multiply(*args, **kwargs)
            left, right = args[-2:]
            # [m, k] times [k, n] takes m k n multiplications.
            size = math.isqrt(left.size * right.size * result.size)

            def record_size(entry):
                counts.append(size)
                return entry

            # The callback is part of the result, so it runs exactly when the matmul does.
            first = (0,) * result.ndim
            return result.at[first].set(
                jax.pure_callback(record_size, result[first], result[first])
            )

        return wrapper

    for name in ("einsum", "matmul"):
        monkeypatch.setattr(jnp, name, instrument(getattr(jnp, name)))
    return counts


class Collective(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    in_loop: bool

    @property
    def size(self):
        return math.prod(self.shape)


def find_collectives(compiled):
    """Returns one `Collective` for each array that the program exchanges between devices."""
    text = compiled.as_text()
    bodies = set(re.findall(r"(?:body|condition)=(%[\w.-]+)", text))
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    collectives = []
    for computation in text.split("\n\n"):
        in_loop = computation.strip().split(" ")[0] in bodies
        for types, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", computation):
            for dims in re.findall(r"\w+\[([\d,]*)\]", types):
                shape = tuple(int(size) for size in dims.split(",") if size)
                collectives.append(Collective(kind, shape, in_loop))
    return collectives
