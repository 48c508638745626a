"""`CrossEntropyLoss`: the function's options, held in a frozen pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_stats_match,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_uniform,
    f32,
)

from jax_ce import CrossEntropyLoss, CrossEntropyStats

pytestmark = pytest.mark.unoptimized

X = draw_normal(5, 5, scale=2)
Y = np.int32([0, 3, 1, 1, 4])
W = draw_uniform(5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(weight=W),
        dict(weight=W.tolist()),
        dict(ignore_index=1),
        dict(reduction="none"),
        dict(soft_label=True),
        dict(axis=0),
        dict(use_softmax=False),
        dict(label_smoothing=0.1),
        dict(z_loss=0.1),
        dict(softcap=2.0),
        dict(logit_scale=0.5),
        dict(temperature=2.0),
        dict(num_classes=4, ignore_index=4),
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_each_option_survives_jit(options):
    x, label = np.abs(X), draw_distributions(5, 5) if "soft_label" in options else Y
    loss = jax.jit(lambda loss_fn: loss_fn(x, label))(CrossEntropyLoss(**options))
    oracle.assert_close(loss, oracle.cross_entropy(x, label, **options).loss)


def test_positional_options_are_paddles():
    loss = CrossEntropyLoss(W, 1, "sum")(X, Y)
    oracle.assert_close(loss, oracle.cross_entropy(X, Y, W, 1, "sum").loss)


def test_call_arguments_and_stats(implementation):
    loss_fn = CrossEntropyLoss(W, return_stats=True, implementation=implementation)
    batch = dict(sample_weight=draw_uniform(5, seed=1), normalizer=9.0)
    loss, stats = jax.jit(lambda x: loss_fn(x, Y, **batch))(X)
    expected = oracle.cross_entropy(X, Y, W, **batch)
    oracle.assert_close(loss, expected.loss)
    assert_stats_match(stats, expected)


def test_name_becomes_a_scope():
    lowered = jax.jit(lambda x: CrossEntropyLoss(name="caption_loss")(x, Y)).lower(X)
    assert "caption_loss" in lowered.as_text(debug_info=True)


@pytest.mark.parametrize(
    "options",
    [
        dict(reduction="other"),
        dict(implementation="other"),
        dict(label_smoothing=5),
        dict(softcap=0.0),
        dict(logit_scale=-1.0),
        dict(temperature=2.0, use_softmax=False),
        dict(num_classes=0),
        dict(ignore_index=None),
        dict(weight=[[1.0]]),
        dict(axis=0.5),
        dict(class_axis_name=0),
    ],
    ids="-".join,
)
def test_invalid_option_raises_at_construction(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        CrossEntropyLoss(**options)


def test_class_axis_name_is_bound_at_call_time():
    loss_fn = CrossEntropyLoss(class_axis_name="model")
    logits = draw_normal(5, 2, 3)
    losses = jax.vmap(lambda x: loss_fn(x, Y), in_axes=1, axis_name="model")(logits)
    oracle.assert_close(losses, [oracle.cross_entropy(logits.reshape(5, 6), Y).loss] * 2)


def test_compares_and_hashes_by_value_without_arrays():
    first, second = (CrossEntropyLoss([1.0, 2.0], label_smoothing=0.1) for _ in range(2))
    assert first == second
    assert hash(first) == hash(second)
    assert first != CrossEntropyLoss([1.0, 3.0], label_smoothing=0.1)
    assert first != CrossEntropyLoss([1.0, 2.0])
    assert first != "mean"


def test_compares_and_hashes_by_identity_with_arrays():
    first, second = CrossEntropyLoss(W), CrossEntropyLoss(W)
    assert first != second
    assert len({first, first, second}) == 2


def test_is_frozen():
    with pytest.raises(AttributeError):
        CrossEntropyLoss().reduction = "sum"


def test_only_arrays_are_leaves():
    assert jax.tree.leaves(CrossEntropyLoss(label_smoothing=0.1, softcap=30.0, name="a")) == []
    leaves = jax.tree.leaves(CrossEntropyLoss(W, label_smoothing=0.1, z_loss=f32(0.01)))
    assert sorted(leaf.shape for leaf in leaves) == [(), (5,)]


def test_recompiles_only_for_static_options():
    traced_reductions = []

    @jax.jit
    def step(loss_fn):
        traced_reductions.append(loss_fn.reduction)
        return loss_fn(X, Y)

    for seed, reduction in enumerate(["mean", "mean", "sum", "mean"]):
        options = dict(weight=draw_uniform(5, seed=seed), label_smoothing=f32(seed / 10))
        loss = step(CrossEntropyLoss(reduction=reduction, **options))
        oracle.assert_close(loss, oracle.cross_entropy(X, Y, reduction=reduction, **options).loss)
    assert traced_reductions == ["mean", "sum"]


def test_arrays_get_zero_gradient():
    options = dict(weight=W, label_smoothing=f32(0.1), softcap=f32(2))
    # A softcap of 0 is invalid, so rebuilding the module from gradients must not validate them.
    grads = jax.jit(jax.grad(lambda loss_fn: loss_fn(X, Y)))(CrossEntropyLoss(**options))
    for name, value in options.items():
        np.testing.assert_array_equal(getattr(grads, name), np.zeros_like(value))


def test_export_serializes_module_and_stats():
    pytest.importorskip("flatbuffers")
    loss_fn = CrossEntropyLoss(
        W.tolist(), z_loss=f32(0.1), softcap=np.float32(2), return_stats=True
    )
    exported = jax.export.export(jax.jit(lambda loss_fn, x: loss_fn(x, Y)))(loss_fn, X)
    loss, stats = jax.export.deserialize(exported.serialize()).call(loss_fn, X)
    expected = oracle.cross_entropy(X, Y, W, z_loss=0.1, softcap=2.0)
    assert isinstance(stats, CrossEntropyStats)
    oracle.assert_close(loss, expected.loss)
    assert_stats_match(stats, expected)


def test_vmap_over_stacked_modules():
    weights = draw_uniform(3, 5)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(CrossEntropyLoss, weights))
    losses = jax.jit(jax.vmap(lambda loss_fn: loss_fn(X, Y)))(stacked)
    oracle.assert_close(losses, [oracle.cross_entropy(X, Y, weight).loss for weight in weights])


def test_on_a_flax_module():
    nn = pytest.importorskip("flax.linen")

    class Classifier(nn.Module):
        loss_fn: CrossEntropyLoss

        @nn.compact
        def __call__(self, x, label):
            return self.loss_fn(nn.Dense(5, use_bias=False)(x), label)

    model, kernel = Classifier(CrossEntropyLoss(W)), draw_normal(5, 5, seed=1, scale=0.3)
    grads = jax.jit(jax.grad(model.apply))({"params": {"Dense_0": {"kernel": kernel}}}, X, Y)
    expected = oracle.linear_cross_entropy(X, kernel, Y, weight=W)
    oracle.assert_close(grads["params"]["Dense_0"]["kernel"], expected.grads["kernel"])


def test_on_a_haiku_module():
    hk = pytest.importorskip("haiku")

    class Classifier(hk.Module):
        def __init__(self):
            super().__init__(name="net")
            self.loss_fn = CrossEntropyLoss(W)

        def __call__(self, x, label):
            return self.loss_fn(x @ hk.get_parameter("kernel", (5, 5)), label)

    model = hk.transform(lambda x, label: Classifier()(x, label))
    kernel, label = draw_normal(5, 5, seed=1, scale=0.3), draw_labels(5, class_count=5, ignored=0.2)
    grads = jax.jit(jax.grad(model.apply))({"net": {"kernel": kernel}}, None, X, label)
    expected = oracle.linear_cross_entropy(X, kernel, label, weight=W)
    oracle.assert_close(grads["net"]["kernel"], expected.grads["kernel"])


@pytest.mark.parametrize(
    ("weight", "weight_decay"), [(W, 0.0), (W.tolist(), 0.5)], ids=["array", "list_with_decay"]
)
def test_equinox_optimizer_does_not_train_weight(weight, weight_decay):
    eqx, optax = pytest.importorskip("equinox"), pytest.importorskip("optax")

    class Classifier(eqx.Module):
        kernel: jax.Array
        loss_fn: CrossEntropyLoss

    model = Classifier(jnp.eye(5), CrossEntropyLoss(weight))
    optimizer = optax.adamw(0.1, weight_decay=weight_decay)

    @eqx.filter_jit
    def train_step(model):
        grads = eqx.filter_grad(lambda model: model.loss_fn(X @ model.kernel, Y))(model)
        params = eqx.filter(model, eqx.is_array)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return eqx.apply_updates(model, updates)

    with jax.numpy_dtype_promotion("standard"):  # For optax.
        trained = train_step(model)
    np.testing.assert_array_equal(trained.loss_fn.weight, W)
    assert not np.allclose(trained.kernel, model.kernel)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist])
def test_nnx_optimizer_does_not_train_weight(convert):
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")

    class Classifier(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(jnp.eye(5))
            self.loss_fn = CrossEntropyLoss(convert(W))

    @nnx.jit
    def train_step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: m.loss_fn(X @ m.kernel[...], Y))(model)
        optimizer.update(model, grads)
        return loss

    model = Classifier()
    with jax.numpy_dtype_promotion("standard"):  # For optax.
        optimizer = nnx.Optimizer(model, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param)
        loss = train_step(model, optimizer)
    oracle.assert_close(loss, oracle.cross_entropy(X, Y, W).loss)
    np.testing.assert_array_equal(model.loss_fn.weight, W)
    assert not np.allclose(model.kernel[...], np.eye(5))
