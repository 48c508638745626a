"""What validation passes to the core for valid calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import draw_distributions, draw_normal
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_ce import cross_entropy, linear_cross_entropy
from jax_ce._validation.projection import resolve_precision, validate_projection

pytestmark = pytest.mark.unoptimized

LOGITS = draw_normal(3, 4)
LABEL = np.int32([0, 1, 2])


@pytest.fixture
def validate_call(monkeypatch):
    """`cross_entropy`, which returns its `ValidatedArguments` instead of the loss."""
    monkeypatch.setattr("jax_ce._api.cross_entropy.compute_loss", lambda arguments: arguments)
    return cross_entropy


def test_class_count_excludes_padding(validate_call):
    assert validate_call(LOGITS, LABEL).class_count == 4
    assert validate_call(LOGITS, LABEL, np.ones(4), num_classes=np.int64(3)).class_count == 3


@pytest.mark.parametrize(("axis_name", "expected_count"), [("b", 8), (("a", "b"), 16)])
def test_class_count_is_global_in_shard_map(validate_call, axis_name, expected_count):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"))

    @jax.shard_map(mesh=mesh, in_specs=P(None, axis_name), out_specs=P())
    def get_class_count(logits):
        options = dict(weight=np.ones(4), class_axis_name=axis_name)
        with pytest.raises(ValueError, match=f"label holds {expected_count}"):
            validate_call(logits, [0, 1, expected_count], **options)
        with pytest.raises(ValueError, match=f"1 to {expected_count}"):
            validate_call(logits, LABEL, num_classes=expected_count + 1, **options)
        return jnp.int32(validate_call(logits, [0, 1, expected_count - 1], **options).class_count)

    assert jax.jit(get_class_count)(draw_normal(3, expected_count)) == expected_count


def test_class_count_may_be_symbolic(validate_call):
    shape = jax.export.symbolic_shape("rows, classes")
    arguments = jax.eval_shape(
        lambda logits, label: validate_call(logits, label, sample_weight=label > 0),
        jax.ShapeDtypeStruct(shape, np.float32),
        jax.ShapeDtypeStruct(shape[:1], np.int32),
    )
    assert arguments.class_count == shape[1]


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_masked_row_label_is_not_checked(validate_call, dtype):
    arguments = validate_call(LOGITS, [0, 99, 2], sample_weight=np.array([1, 0, 1], dtype))
    assert arguments.sample_weight.dtype == dtype
    assert arguments.sample_weight_shape == (3, 1)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("axis", [0, 1])
def test_inferred_soft_label_check_skips_masked_rows_and_padding(
    validate_call, convert, dtype, axis
):
    label = draw_distributions(3, 4, dtype=dtype)
    label[1], label[:, 3] = np.nan, -5
    logits, label = np.moveaxis(LOGITS, 1, axis), convert(np.moveaxis(label, 1, axis))
    options = dict(axis=axis, label_smoothing=0.1)
    mask = dict(sample_weight=[1, 0, 1])
    assert validate_call(logits, label, num_classes=3, **mask, **options).is_soft_label_inferred
    with pytest.raises(ValueError, match="holds nan"):
        validate_call(logits, label, num_classes=3, **options)
    with pytest.raises(ValueError, match="holds -5"):
        jax.jit(lambda logits: validate_call(logits, label, **mask, **options))(logits)


def test_declared_soft_label_has_no_range(validate_call):
    arguments = validate_call(LOGITS, 5 * LOGITS, soft_label=True, label_smoothing=0.1)
    assert arguments.is_soft_label
    assert not arguments.is_soft_label_inferred


def test_default_precision_is_resolved_at_trace_time():
    with jax.default_matmul_precision("tensorfloat32"):
        assert resolve_precision(None) == "tensorfloat32"
        assert resolve_precision("highest") == "highest"
    with jax.default_matmul_precision(None):
        assert resolve_precision(None) == "default"


@pytest.mark.parametrize(
    "precision",
    [
        "bfloat16",
        "F32_F32_F32",
        lax.Precision.HIGH,
        ["high", "highest"],
        (lax.Precision.DEFAULT, lax.Precision.HIGH),
        lax.DotAlgorithmPreset.BF16_BF16_F32,
        lax.DotAlgorithm(np.float32, np.float32, np.float32),
    ],
    ids=str,
)
def test_resolved_precision_is_hashable_and_equivalent(precision):
    def get_lowered_precision(precision):
        jaxpr = jax.make_jaxpr(lambda x: lax.dot(x, x.T, precision=precision))(LOGITS)
        return jaxpr.eqns[-1].params["precision"]

    resolved = resolve_precision(precision)
    assert resolved in {resolve_precision(precision)}
    assert get_lowered_precision(resolved) == get_lowered_precision(precision)


@pytest.mark.parametrize("weak_names", ["bias", "hidden", "kernel", "hidden kernel"])
@pytest.mark.parametrize("fill_value", [1.0, 1])
def test_weakly_typed_operand_does_not_promote(weak_names, fill_value):
    shapes = dict(hidden=(3, 2), kernel=(2, 4), bias=(4,))
    with jax.enable_x64(True):
        operands = {
            name: jnp.full(shape, fill_value) if name in weak_names else draw_normal(*shape)
            for name, shape in shapes.items()
        }
        validated = validate_projection(**operands, chunk_size=None, precision=None)
    assert [array.dtype for array in jax.tree.leaves(validated)] == [np.float32] * 3


def test_hidden_size_zero_is_accepted():
    bias = draw_normal(4)
    loss = linear_cross_entropy(draw_normal(3, 0), draw_normal(0, 4), LABEL, bias=bias)
    np.testing.assert_allclose(loss, cross_entropy(np.tile(bias, (3, 1)), LABEL), rtol=1e-6)
