"""The output layer's Hopper kernel, in each of its modes and operand layouts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_grads_match,
    assert_matches_reference,
    assert_output_matches,
    compute_reference,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_stats_cotangents,
    draw_uniform,
)

from jax_ce import linear_cross_entropy
from jax_ce._linear.mosaic_gpu import matmul

pytestmark = pytest.mark.parametrize("implementation", ["mosaic_gpu"], indirect=True)
interpreted = pytest.mark.interpreted
# Four roundings to bfloat16: the stored matrix, the scaled hidden rows, and the result twice.
GRAD_RTOL = 2 * oracle.get_tolerance(jnp.dtype("bfloat16"))


@pytest.fixture(autouse=True)
def _require_kernel_launch(implementation, monkeypatch):
    launch, calls = matmul.launch, []
    monkeypatch.setattr(
        matmul, "launch", lambda *args, **kwargs: calls.append(0) or launch(*args, **kwargs)
    )
    yield
    assert calls


def draw_head(row_count, hidden_size, class_count, valid_count=None):
    head = draw_projection(
        row_count, hidden_size=hidden_size, class_count=class_count, dtype=jnp.bfloat16
    )
    label = draw_labels(row_count, class_count=valid_count or class_count, ignored=0.2)
    head["hidden"][label == -100] = np.nan
    return head | {"label": label}


SMALL = pytest.param((70, 72, 201), marks=interpreted)  # Every size needs padding.
CASES = {
    "smoothing": dict(
        label_smoothing=0.1, z_loss=1e-3, temperature=0.7, return_stats=True, tied=True
    ),
    "softcap": dict(softcap=4.0, logit_scale=1.5, z_loss=1e-3, return_stats=True),
    "row_losses": dict(reduction="none", softcap=4.0, label_smoothing=0.1, return_stats=True),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shape", [SMALL, (2304, 320, 5003)], ids=str)
def test_options_with_padded_classes(shape, case, implementation):
    row_count, _, class_count = shape
    options = CASES[case] | dict(num_classes=class_count - 80, weight=draw_uniform(class_count))
    if case == "row_losses":
        options["cotangent"] = draw_normal(row_count, seed=3)
        options["stats_cotangents"] = draw_stats_cotangents(row_count)
    head = draw_head(*shape, valid_count=class_count - 80)
    assert_matches_reference(**head, **options, grad_rtol=GRAD_RTOL, implementation=implementation)


@pytest.mark.parametrize(
    "wrt", [["hidden", "kernel", "bias"], ["hidden"]], ids=["trained", "frozen"]
)
@pytest.mark.parametrize("shape", [(1, 8, 3), (1500, 768, 50257), (1024, 4096, 2048)], ids=str)
def test_chunks_and_sizes(shape, wrt, implementation):
    assert_matches_reference(
        **draw_head(*shape),
        wrt=wrt,
        chunk_size=512,
        grad_rtol=GRAD_RTOL,
        implementation=implementation,
    )


@pytest.mark.parametrize("shape", [SMALL, (1000, 256, 32000)], ids=str)
def test_losses_beyond_the_range_of_the_stored_exponentials(shape, implementation):
    head = draw_head(*shape)
    head["kernel"] *= jnp.bfloat16(32)
    loss, _ = assert_matches_reference(**head, grad_rtol=GRAD_RTOL, implementation=implementation)
    assert loss > np.log(np.finfo(np.float32).max)


@pytest.mark.parametrize("function", ["linear_cross_entropy", "compute_log_probs"])
@pytest.mark.parametrize("shape", [SMALL, (1000, 256, 32000)], ids=str)
def test_several_indices_per_row(shape, function, implementation):
    row_count, _, class_count = shape
    head = draw_head(*shape)
    label = draw_labels(row_count, 3, class_count=class_count, ignored=0.2)
    label[:, 2] = label[:, 0]
    label[head["label"] == -100] = -100
    if function == "compute_log_probs":
        cotangents = draw_stats_cotangents(row_count, fields=["entropy", "logsumexp"])
        options = dict(cotangent=draw_normal(row_count, 3), stats_cotangents=cotangents)
    else:
        probabilities = draw_uniform(row_count, 3, low=0.1, high=0.5)
        options = dict(label_probabilities=probabilities, label_smoothing=0.1, return_stats=True)
    assert_matches_reference(
        **head | options | {"label": label},
        function=function,
        grad_rtol=GRAD_RTOL,
        implementation=implementation,
    )


@interpreted
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_classes_sharded_over_devices(implementation):
    head = draw_projection(6, hidden_size=8, class_count=24, dtype=jnp.bfloat16)
    options = dict(num_classes=10, label_smoothing=0.1, return_stats=True)  # One shard is padding.
    label = draw_labels(6, class_count=10, ignored=0.2)
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))

    def loss_fn(head):
        return linear_cross_entropy(label=label, implementation=implementation, **head, **options)

    with jax.set_mesh(mesh):
        specs = dict(hidden=jax.P(), kernel=jax.P(None, "model"), bias=jax.P("model"))
        output, grads = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(
            jax.device_put(head, specs)
        )
    expected = compute_reference(label=label, **head, **options)
    assert_output_matches(output, expected)
    assert_grads_match(grads, expected, rtol=GRAD_RTOL)


def compute_tied_loss(hidden, embedding, label, **options):
    return linear_cross_entropy(hidden, embedding.T, label, **options)


@pytest.mark.parametrize("shape", [SMALL, (3000, 768, 8192)], ids=str)
def test_tied_embedding(shape, implementation):
    head = draw_head(*shape)
    del head["bias"]
    loss_fn = functools.partial(compute_tied_loss, chunk_size=1024, implementation=implementation)
    loss, grads = jax.jit(jax.value_and_grad(loss_fn, (0, 1)))(
        head["hidden"], head["kernel"].T, head["label"]
    )
    expected = compute_reference(**head)
    oracle.assert_close(loss, expected.loss)
    oracle.assert_close(grads[0], expected.grads["hidden"], rtol=GRAD_RTOL)
    oracle.assert_close(grads[1].T, expected.grads["kernel"], rtol=GRAD_RTOL)


@pytest.mark.parametrize("hidden_size", [64, 1024])  # Fewer steps per tile than stages, and more.
def test_repeated_launches_are_bitwise_equal(hidden_size, implementation):
    head = draw_head(4096, hidden_size, 16384)
    operands = jax.device_put((head["hidden"], head["kernel"].T, head["label"]))
    step = jax.jit(
        jax.value_and_grad(functools.partial(compute_tied_loss, implementation=implementation))
    )
    is_equal = jax.jit(lambda *pair: jnp.stack(jax.tree.map(jnp.array_equal, *pair)).all())
    first = step(*operands)
    assert all(is_equal(step(*operands), first) for _ in range(200))
