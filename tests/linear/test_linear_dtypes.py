"""`linear_cross_entropy` resolves dtypes and JAX's context managers as the unfused formula does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_matches_reference, draw_labels, draw_normal, draw_projection

from jax_ce import linear_cross_entropy

pytestmark = pytest.mark.unoptimized

ROW_COUNT, CLASS_COUNT = 9, 7
OPERANDS = draw_projection(ROW_COUNT, hidden_size=4, class_count=CLASS_COUNT)
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT, ignored=0.3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("inner, outer", [("highest", "default"), ("high", "highest")])
def test_matmul_precision_context_inside_jit(inner, outer, reduction, implementation):
    def loss_fn(operands):
        with jax.default_matmul_precision(inner):
            options = dict(reduction=reduction, chunk_size=4, implementation=implementation)
            return linear_cross_entropy(label=LABEL, **operands, **options).sum()

    with jax.default_matmul_precision(outer):
        text = jax.jit(jax.value_and_grad(loss_fn)).lower(OPERANDS).as_text()
    matmuls = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(matmuls) >= 3
    assert all(f"[{inner.upper()}, {inner.upper()}]" in matmul for matmul in matmuls)


@pytest.mark.parametrize("implementation", [None, "log_softmax"])
def test_x64_context_inside_jit(implementation):
    @jax.jit
    def compute_loss_parts(operands):
        """Returns the float64 loss as the sum of two float32 numbers."""
        with jax.enable_x64(True):
            operands = {name: array.astype(jnp.float64) for name, array in operands.items()}
            loss = linear_cross_entropy(
                label=LABEL, chunk_size=4, implementation=implementation, **operands
            )
            assert loss.dtype == jnp.float64
            high = jax.lax.reduce_precision(loss, exponent_bits=8, mantissa_bits=23)
            return high.astype(jnp.float32), (loss - high).astype(jnp.float32)

    loss = np.float64(compute_loss_parts(OPERANDS)).sum()
    oracle.assert_close(loss, oracle.linear_cross_entropy(label=LABEL, **OPERANDS).loss)


def test_weakly_typed_bias_does_not_promote_under_x64(implementation):
    with jax.enable_x64(True):
        operands = OPERANDS | {"bias": jnp.broadcast_to(jnp.asarray(0.5), (CLASS_COUNT,))}
        assert operands["bias"].weak_type and operands["bias"].dtype == jnp.float64
        loss = linear_cross_entropy(label=LABEL, implementation=implementation, **operands)
    assert loss.dtype == np.float32
    oracle.assert_close(loss, oracle.linear_cross_entropy(label=LABEL, **operands).loss)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_hidden_size_zero_leaves_the_bias_as_logits(reduction, implementation):
    operands = OPERANDS | dict(hidden=draw_normal(ROW_COUNT, 0), kernel=draw_normal(0, CLASS_COUNT))
    assert_matches_reference(
        label=LABEL, reduction=reduction, implementation=implementation, **operands
    )


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("names", [["hidden"], ["kernel"], ["hidden", "kernel"]], ids="-".join)
def test_float8_operands_raise(names, dtype, implementation):
    operands = OPERANDS | {name: OPERANDS[name].astype(jnp.dtype(dtype)) for name in names}
    with pytest.raises(TypeError, match=rf"(?s){names[0]}.*{dtype}"):
        linear_cross_entropy(label=LABEL, implementation=implementation, **operands)
