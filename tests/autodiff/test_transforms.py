"""Both functions under JAX's transformations, with every option on and traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_matches_reference,
    compute_reference,
    draw_distributions,
    draw_labels,
    draw_normal,
    draw_uniform,
    f32,
)
from mesh_harness import create_mesh

from jax_ce import cross_entropy, linear_cross_entropy

pytestmark = pytest.mark.unoptimized

ROW_COUNT, HIDDEN_SIZE, CLASS_COUNT = 7, 3, 5


def parametrize_implementations(*names):
    return pytest.mark.parametrize("implementation", names, indirect=True)


# The transformations are promised for the default, which differs by device.
default_and_kernel = parametrize_implementations(None, "mosaic_gpu")
each_implementation = parametrize_implementations(None, "log_softmax", "mosaic_gpu")
each_function = pytest.mark.parametrize("function", ["logits", "linear"])
SHARED = ["label", "weight", "ignore_index", "sample_weight", "normalizer"]
SCALARS = ["label_smoothing", "z_loss", "softcap"]


def draw_arrays(function, seed=0, soft=False, row_count=ROW_COUNT):
    """Returns the arrays of one call. Row 1 has weight 0, and some hard labels are ignored."""
    if function == "linear":
        arrays = {
            "hidden": draw_normal(row_count, HIDDEN_SIZE, seed=seed),
            "kernel": draw_normal(HIDDEN_SIZE, CLASS_COUNT, seed=seed + 10),
            "bias": draw_normal(CLASS_COUNT, seed=seed + 20),
        }
    else:
        arrays = {"input": draw_normal(row_count, CLASS_COUNT, seed=seed, scale=2)}
    hard = draw_labels(row_count, class_count=CLASS_COUNT, seed=seed)
    hard[:3] = 0, 4, 1
    return arrays | {
        "label": draw_distributions(row_count, CLASS_COUNT, seed=seed) if soft else hard,
        "ignore_index": np.int32(seed % 2),
        "weight": draw_uniform(CLASS_COUNT, seed=seed),
        "sample_weight": draw_uniform(row_count, seed=seed + 10) * (np.arange(row_count) != 1),
        "label_smoothing": draw_uniform(seed=seed, low=0.1, high=0.3),
        "z_loss": draw_uniform(seed=seed, low=0.01, high=0.1),
        "softcap": draw_uniform(seed=seed, low=2, high=4),
    }


def compute_loss(arrays, **static):
    if "hidden" in arrays:
        return linear_cross_entropy(**arrays, chunk_size=3, **static)
    return cross_entropy(**arrays, **static)


def split_floats(arrays):
    """Returns the float arrays, and the others."""
    floats = {name: array for name, array in arrays.items() if array.dtype == np.float32}
    return floats, {name: array for name, array in arrays.items() if name not in floats}


def compute_loss_and_grads(arrays, wrap=lambda function: function, **static):
    floats, others = split_floats(arrays)
    return jax.value_and_grad(wrap(lambda floats: compute_loss(floats | others, **static)))(floats)


def assert_matches(output, arrays, **static):
    (loss, grads), expected = output, compute_reference(**arrays, **static)
    oracle.assert_close(loss, expected.loss, name="loss")
    for name, grad in grads.items():
        oracle.assert_close(grad, expected.grads[name], size=expected.sizes.get(name), name=name)


def stack_arrays(calls):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *calls)


def assert_each_matches(outputs, calls, **static):
    outputs = jax.device_get(outputs)
    for index, arrays in enumerate(calls):
        assert_matches(jax.tree.map(lambda leaf, i=index: leaf[i], outputs), arrays, **static)


@default_and_kernel
@each_function
def test_new_values_do_not_retrace(function, implementation):
    traces = []

    @jax.jit
    def step(arrays):
        traces.append(None)
        return compute_loss_and_grads(arrays, implementation=implementation)

    for seed in range(3):
        assert_matches(step(draw_arrays(function, seed)), draw_arrays(function, seed))
    assert len(traces) == 1


@each_function
def test_repeated_eager_calls_do_not_compile(function, caplog):
    def list_compilations(seed):
        caplog.clear()
        with jax.log_compiles():
            compute_loss_and_grads(draw_arrays(function, seed, row_count=9))
        return [message for message in caplog.messages if "Compiling" in message]

    assert list_compilations(seed=0)
    assert list_compilations(seed=1) == []


@default_and_kernel
@pytest.mark.parametrize(
    "function, name",
    [("logits", name) for name in ["input", *SHARED, *SCALARS]]
    + [("linear", name) for name in ["hidden", "kernel", "bias", "label", "normalizer", "softcap"]],
)
def test_vmap_over_one_argument(function, name, implementation):
    calls = [draw_arrays(function, seed) for seed in range(2)]
    if name == "normalizer":
        calls = [arrays | {name: f32(3 + i)} for i, arrays in enumerate(calls)]
    calls = [calls[0] | {name: arrays[name]} for arrays in calls]

    def compute_outputs(value):
        return compute_loss_and_grads(calls[0] | {name: value}, implementation=implementation)

    # The batch axis comes last, where a batching rule has to move it.
    batch = np.stack([arrays[name] for arrays in calls], axis=-1)
    assert_each_matches(jax.jit(jax.vmap(compute_outputs, in_axes=-1))(batch), calls)


@each_implementation
@pytest.mark.parametrize(
    "function, soft",
    [pytest.param("logits", False, marks=pytest.mark.interpreted), ("linear", True)],
)
def test_vmap_over_all_arguments(function, soft, implementation):
    calls = [draw_arrays(function, seed, soft) for seed in range(2)]
    compute_outputs = functools.partial(compute_loss_and_grads, implementation=implementation)
    assert_each_matches(jax.jit(jax.vmap(compute_outputs))(stack_arrays(calls)), calls)


@default_and_kernel
@each_function
def test_grad_of_nested_vmap_over_single_rows(function, implementation):
    arrays = draw_arrays(function, row_count=6)
    per_row = {"input", "hidden", "label", "sample_weight"} & set(arrays)
    axes = ({name: 0 if name in per_row else None for name in arrays},)
    floats, others = split_floats(arrays)

    def compute_total(floats):
        loss_fn = functools.partial(compute_loss, reduction="sum", implementation=implementation)
        joined = floats | others
        joined |= {name: joined[name].reshape(2, 3, *joined[name].shape[1:]) for name in per_row}
        return jax.vmap(jax.vmap(loss_fn, axes), axes)(joined).sum()

    assert_matches(jax.jit(jax.value_and_grad(compute_total))(floats), arrays, reduction="sum")


@default_and_kernel
@each_function
def test_grad_of_scan(function, implementation):
    calls = [draw_arrays(function, seed) for seed in range(3)]
    floats, others = split_floats(stack_arrays(calls))

    def compute_total(floats):
        def body(total, arrays):
            loss = compute_loss(arrays, implementation=implementation)
            return total + loss, loss

        return jax.lax.scan(body, jnp.float32(0), floats | others)

    grads, losses = jax.jit(jax.grad(compute_total, has_aux=True))(floats)
    assert_each_matches((losses, grads), calls)


def test_grad_of_scan_on_a_mesh():
    calls = [draw_arrays("linear", seed) for seed in range(2)]
    floats, others = split_floats(stack_arrays(calls))

    def compute_total(floats):
        losses = jax.lax.map(compute_loss, floats | others)
        return losses.sum(), losses

    with jax.set_mesh(create_mesh("explicit", (2, 1))):
        grads, losses = jax.jit(jax.grad(compute_total, has_aux=True))(floats)
    assert_each_matches((losses, grads), calls)


@default_and_kernel
@each_function
def test_checkpoint(function, implementation):
    compute_outputs = functools.partial(
        compute_loss_and_grads, wrap=jax.checkpoint, implementation=implementation
    )
    assert_matches(jax.jit(compute_outputs)(draw_arrays(function)), draw_arrays(function))


@default_and_kernel
@each_function
def test_grad_outside_jit(function, implementation):
    output = compute_loss_and_grads(
        draw_arrays(function), wrap=jax.jit, implementation=implementation
    )
    assert_matches(output, draw_arrays(function))


@default_and_kernel
@each_function
def test_jacobian_of_row_losses(function, implementation):
    arrays, name = draw_arrays(function), "input" if function == "logits" else "kernel"

    def compute_row_losses(value):
        return compute_loss(arrays | {name: value}, reduction="none", implementation=implementation)

    expected = [
        compute_reference(**arrays, reduction="none", cotangent=row) for row in np.eye(ROW_COUNT)
    ]
    jacobian = jax.jit(jax.jacrev(compute_row_losses))(arrays[name])
    oracle.assert_close(jacobian, [result.grads[name] for result in expected])


@each_function
def test_export(function):
    exported = jax.export.export(jax.jit(compute_loss_and_grads))(draw_arrays(function))
    assert_matches(exported.call(draw_arrays(function, seed=1)), draw_arrays(function, seed=1))


@each_function
def test_export_with_a_symbolic_batch(function):
    (batch,) = jax.export.symbolic_shape("batch")
    specs = {
        name: jax.ShapeDtypeStruct(
            [batch if n == ROW_COUNT else n for n in array.shape], array.dtype
        )
        for name, array in draw_arrays(function).items()
    }
    exported = jax.export.export(jax.jit(compute_loss_and_grads))(specs)
    for row_count in (6, 11):
        assert_matches(
            exported.call(draw_arrays(function, row_count=row_count)),
            draw_arrays(function, row_count=row_count),
        )


def forward_over_reverse(function, point, direction):
    return jax.jvp(jax.grad(function), (point,), (direction,))[1]


def reverse_over_reverse(function, point, direction):
    return jax.vjp(jax.grad(function), point)[1](direction)[0]


@default_and_kernel
@pytest.mark.parametrize(
    "function, product, soft, reduction",
    [
        pytest.param("logits", forward_over_reverse, False, "mean", marks=pytest.mark.interpreted),
        ("logits", forward_over_reverse, True, "none"),
        ("logits", reverse_over_reverse, True, "mean"),
        ("logits", reverse_over_reverse, False, "none"),
        ("linear", forward_over_reverse, False, "mean"),
        ("linear", reverse_over_reverse, True, "none"),
    ],
)
def test_second_order_in_every_argument(function, product, soft, reduction, implementation):
    arrays = draw_arrays(function, soft=soft)
    floats, others = split_floats(arrays)
    direction = {
        name: draw_normal(*v.shape, seed=7 + i) for i, (name, v) in enumerate(floats.items())
    }

    def compute_total(floats):
        return compute_loss(
            floats | others, reduction=reduction, implementation=implementation
        ).sum()

    actual = jax.jit(functools.partial(product, compute_total))(floats, direction)
    sizes = compute_reference(**arrays, reduction=reduction).sizes
    for name, expected in oracle.compute_hessian_product(
        compute_reference, arrays | {"reduction": reduction}, direction
    ).items():
        size = np.abs(expected) + sizes.get(name, 0)
        oracle.assert_close(actual[name], expected, size=size, name=name)


@each_implementation
@each_function
@pytest.mark.parametrize("order", ["weight_first", "weight_last"])
def test_mixed_derivative_at_a_zero_row_weight(function, order, implementation):
    # Learning to reweight examples starts every weight at 0 and needs just this derivative.
    arrays = draw_arrays(function) | {"sample_weight": np.zeros(ROW_COUNT, np.float32)}
    name = "input" if function == "logits" else "kernel"

    def compute_total(value, sample_weight):
        changed = {name: value, "sample_weight": sample_weight}
        return compute_loss(arrays | changed, reduction="sum", implementation=implementation)

    inner, outer = (1, 0) if order == "weight_first" else (0, 1)
    mixed = jax.jit(jax.jacrev(jax.grad(compute_total, inner), outer))(
        arrays[name], arrays["sample_weight"]
    )
    rows = [
        compute_reference(**arrays | {"sample_weight": row}, reduction="sum")
        for row in np.eye(ROW_COUNT)
    ]
    expected = np.stack([row.grads[name] for row in rows], axis=0 if inner else -1)
    oracle.assert_close(mixed, expected)


@each_implementation
def test_hessian_with_a_masked_class_and_nan_padding(implementation):
    x = f32([[2, -np.inf, 0, 1], [np.nan] * 4])
    loss_fn = functools.partial(cross_entropy, label=[0, -100], implementation=implementation)
    p = np.exp(np.float64(x[0])) / np.exp(np.float64(x[0])).sum()
    expected = np.zeros((2, 4, 2, 4))
    expected[0, :, 0, :] = np.diag(p) - np.outer(p, p)
    oracle.assert_close(jax.jit(jax.hessian(loss_fn))(x), expected)


@default_and_kernel
def test_hessian_of_the_head_with_nan_padding(implementation):
    hidden, kernel = (
        draw_normal(ROW_COUNT, HIDDEN_SIZE),
        draw_normal(HIDDEN_SIZE, CLASS_COUNT, seed=1),
    )
    label = draw_labels(ROW_COUNT, class_count=CLASS_COUNT, ignored=0.5)
    hidden[label == -100] = np.nan
    arrays = dict(hidden=hidden, kernel=kernel, label=label)

    def compute_total(kernel):
        return compute_loss(arrays | {"kernel": kernel}, implementation=implementation)

    units = np.eye(kernel.size).reshape(-1, *kernel.shape)
    expected = [
        oracle.compute_hessian_product(compute_reference, arrays, {"kernel": unit})["kernel"]
        for unit in units
    ]
    oracle.assert_close(
        jax.jit(jax.hessian(compute_total))(kernel), np.reshape(expected, kernel.shape * 2)
    )


@each_function
@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
def test_forward_mode(function, soft):
    arrays = draw_arrays(function, soft=soft)
    floats, others = split_floats(arrays)

    def compute_total(floats):
        loss = compute_loss(floats | others, implementation="log_softmax")
        return loss, loss

    grads, loss = jax.jit(jax.jacfwd(compute_total, has_aux=True))(floats)
    assert_matches((loss, grads), arrays)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
def test_forward_mode_with_a_masked_class_and_nan_padding(soft, softcap):
    x = f32([[-np.inf, 1, 0], [np.nan] * 3])
    label = f32([[0, 1, 0], [1, 0, 0]]) if soft else np.int32([1, 0])
    options = dict(label=label, soft_label=soft, sample_weight=[True, False], softcap=softcap)
    loss_fn = functools.partial(cross_entropy, implementation="log_softmax", **options)
    expected = oracle.cross_entropy(x, **options)
    oracle.assert_close(jax.jit(jax.jacfwd(loss_fn))(x), expected.grads["input"])


# debug_nans sees every intermediate value only when jit is disabled.
VALID = {
    "ignored_row": dict(label=np.int32([0, -100]), weight=f32([1, 2, 4]), label_smoothing=0.1),
    "all_rows_ignored": dict(label=np.int32([-100, -100])),
    "zero_weight": dict(label=np.int32([0, 1]), sample_weight=f32([1, 0]), z_loss=f32(0.1)),
}
VALID_LOGITS = {
    "masked_class": dict(input=f32([[-np.inf, 1, 0]] * 2), label=np.int32([1, 2]), softcap=f32(3)),
    "masked_soft": dict(
        input=f32([[-np.inf, 1, 0]] * 2), label=f32([[0, 1, 0]] * 2), soft_label=True
    ),
    "masked_padding": dict(input=f32([[2, 1, 0], [-np.inf] * 3]), label=np.int32([0, -100])),
    "zero_probability": dict(input=f32([[0, 1, 0]] * 2), label=np.int32([1, 1]), use_softmax=False),
}


@pytest.mark.parametrize("implementation", ["log_softmax", "xla"])
@pytest.mark.parametrize("name", VALID | VALID_LOGITS)
def test_debug_nans(name, implementation):
    arguments = {"input": draw_normal(2, 3)} | (VALID | VALID_LOGITS)[name]
    with jax.debug_nans(True), jax.disable_jit():
        assert_matches_reference(jit=False, implementation=implementation, **arguments)


@pytest.mark.parametrize("name", VALID)
def test_debug_nans_in_the_head(name):
    with jax.debug_nans(True), jax.disable_jit():
        assert_matches_reference(
            jit=False, hidden=draw_normal(2, 3), kernel=draw_normal(3, 3, seed=1), **VALID[name]
        )
