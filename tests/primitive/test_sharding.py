"""Both functions on eight CPU devices: the values, and what the compiled program exchanges."""

import contextlib

import harness
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from compiled_program import Collective, find_collectives
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ce

pytestmark = pytest.mark.unoptimized

# The sizes differ, and the logits are the largest array, so a shape identifies its array.
BATCH_SIZE, LENGTH, HIDDEN_SIZE, CLASS_COUNT = 8, 160, 24, 208
ROW_COUNT = BATCH_SIZE * LENGTH
OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-2, "softcap": 5.0, "return_stats": True}


def make_mesh(mode, shape=(4, 2)):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def draw_uneven_labels():
    """Returns labels that are all ignored on the first device, and none on the last."""
    label = harness.draw_labels(BATCH_SIZE, LENGTH, class_count=CLASS_COUNT)
    ignored_fraction = np.clip(np.linspace(1.5, -0.5, BATCH_SIZE), 0, 1)[:, None]
    return np.where(
        harness.draw_uniform(BATCH_SIZE, LENGTH, low=0, high=1) < ignored_fraction, -100, label
    )


def assert_step_matches(mode, specs, arrays, mesh=None, **options):
    """Compares a sharded step with the oracle, and returns the compiled program."""
    mesh = mesh or make_mesh(mode)
    function = jax_ce.linear_cross_entropy if "hidden" in arrays else jax_ce.cross_entropy
    shardings = {name: NamedSharding(mesh, specs.get(name, P())) for name in arrays}
    expected = harness.compute_reference(**arrays, **options)
    wrt = [name for name, array in arrays.items() if array.dtype == np.float32]

    def step(arrays):
        def loss(changed):
            output = function(**arrays | changed, **options)
            value, stats = output if options.get("return_stats") else (output, None)
            return value.sum(), stats

        return jax.value_and_grad(loss, has_aux=True)({name: arrays[name] for name in wrt})

    is_mesh_implicit = mode == "in_shardings"
    with contextlib.nullcontext() if is_mesh_implicit else jax.set_mesh(mesh):
        jitted = jax.jit(step, in_shardings=(shardings,)) if is_mesh_implicit else jax.jit(step)
        sharded_arrays = jax.device_put(arrays, shardings)
        compiled = jitted.lower(sharded_arrays).compile()
        (value, stats), gradients = compiled(sharded_arrays)

    oracle.assert_close(value, expected.loss.sum())
    if stats is not None:
        harness.assert_stats_match(stats, expected)
    for name, gradient in gradients.items():
        oracle.assert_close(
            gradient, expected.grads[name], size=expected.sizes.get(name), name=name
        )
        assert gradient.sharding.is_equivalent_to(shardings[name], gradient.ndim), name
    return compiled


def parametrize_layouts(splits):
    """`in_shardings` reaches the same partitioner as an `Auto` mesh, so it gets one split."""
    layouts = [(mode, split) for mode in ("auto", "explicit") for split in splits]
    return pytest.mark.parametrize("mode, split", [*layouts, ("in_shardings", "both")])


LOGIT_SPECS = {
    "rows": P(("data", "model")),
    "rows_twice": P("data", "model"),
    "classes": P(None, None, ("data", "model")),
    "both": P("data", None, "model"),
}


@parametrize_layouts(LOGIT_SPECS)
def test_logits_stay_on_their_devices(mode, split):
    assert_logits_match(mode, split, soft=False)


@pytest.mark.parametrize("mode, split", [("auto", "both"), ("auto", "rows"), ("explicit", "both")])
def test_soft_labels_stay_on_their_devices(mode, split):
    assert_logits_match(mode, split, soft=True)


def assert_logits_match(mode, split, soft):
    spec, shape = LOGIT_SPECS[split], (BATCH_SIZE, LENGTH, CLASS_COUNT)
    arrays = {
        "input": harness.draw_normal(*shape, scale=3),
        "label": harness.draw_distributions(*shape) if soft else draw_uneven_labels(),
        "sample_weight": harness.draw_uniform(BATCH_SIZE, LENGTH),
        "weight": harness.draw_uniform(CLASS_COUNT),
    }
    row_spec = P(*tuple(spec)[:2])
    specs = {"input": spec, "label": spec if soft else row_spec, "sample_weight": row_spec}
    if soft and mode != "explicit":  # XLA is free to leave this gradient split like the labels.
        arrays["weight"] = arrays["weight"].round().astype(np.int32)
    compiled = assert_step_matches(mode, specs, arrays, soft_label=soft, **OPTIONS)

    exchanged = find_collectives(compiled)
    assert exchanged
    if split.startswith("rows"):
        # With hard labels, the gradient of `weight` has a partial sum for each 256 rows.
        larger = {c.shape for c in exchanged if c.size > CLASS_COUNT}
        assert larger == (set() if soft else {(ROW_COUNT // 256, CLASS_COUNT)})
    else:
        assert max(c.size for c in exchanged) <= ROW_COUNT
        # For soft labels, `label_rank` also needs the class with the largest target.
        assert sum(c.size for c in exchanged) <= (10 + 3 * soft) * ROW_COUNT


@pytest.mark.parametrize("implementation", [None, "log_softmax"])
@pytest.mark.parametrize("use_softmax", [True, False])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_unreduced_loss_on_a_split_inner_class_axis(mode, use_softmax, implementation):
    arrays = {
        "input": harness.draw_distributions(BATCH_SIZE, CLASS_COUNT, LENGTH, axis=1),
        "label": draw_uneven_labels(),
    }
    # The labels are replicated, and must be resharded like the logits.
    options = {"use_softmax": use_softmax, "implementation": implementation}
    compiled = assert_step_matches(
        mode, {"input": P("data", "model")}, arrays, axis=1, reduction="none", **options
    )
    assert max(c.size for c in find_collectives(compiled)) <= ROW_COUNT


HEAD_SPECS = {  # The partition specs of the rows and of the kernel.
    "rows": (P(("data", "model")), P(None, None)),
    "rows_on_one_axis": (P("data"), P(None, None)),
    "classes": (P(None), P(None, ("data", "model"))),
    "both": (P("data"), P(None, "model")),
    "fsdp": (P(("data", "model")), P(("data", "model"), None)),
    "fsdp_and_classes": (P("data"), P("data", "model")),
}


def assert_head_matches(mode, split, mesh=None, **options):
    rows, kernel = HEAD_SPECS[split]
    arrays = {
        "hidden": harness.draw_normal(BATCH_SIZE, LENGTH, HIDDEN_SIZE),
        "kernel": harness.draw_normal(HIDDEN_SIZE, CLASS_COUNT, seed=1, scale=0.5),
        "bias": harness.draw_normal(CLASS_COUNT, seed=2),
        "label": draw_uneven_labels(),
    }
    specs = {"hidden": rows, "label": rows, "kernel": kernel, "bias": P(kernel[1])}
    return assert_step_matches(mode, specs, arrays, mesh, **options)


@parametrize_layouts(HEAD_SPECS)
def test_head_keeps_rows_and_logits_on_their_devices(mode, split):
    chunk = 72
    exchanged = find_collectives(assert_head_matches(mode, split, chunk_size=chunk, **OPTIONS))
    assert exchanged
    for collective in exchanged:
        if collective.kind != "all-reduce":  # Only the kernel may be gathered or scattered.
            assert collective.size <= HIDDEN_SIZE * CLASS_COUNT, collective
            assert not collective.in_loop, collective
        elif collective.in_loop:  # Per-row sums, and the gradient of `hidden`.
            assert "classes" in split or split == "both", collective
            assert collective.shape[-1] not in (CLASS_COUNT, CLASS_COUNT // 2, CLASS_COUNT // 8), (
                collective
            )
    kernel_sums = [
        c for c in exchanged if c.kind == "all-reduce" and c.shape[-2:-1] == (HIDDEN_SIZE,)
    ]
    assert len(kernel_sums) <= 1


@pytest.mark.parametrize(
    ("mode", "implementation"), [("auto", None), ("explicit", None), ("explicit", "log_softmax")]
)
def test_unreduced_head(mode, implementation):
    assert_head_matches(mode, "fsdp_and_classes", reduction="none", implementation=implementation)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_head_work_and_memory_fall_with_the_device_count(mode):
    def measure_cost(devices):
        mesh = make_mesh(mode)
        mesh = jax.make_mesh(
            (devices, 1), mesh.axis_names, mesh.axis_types, devices=jax.devices("cpu")[:devices]
        )
        compiled = assert_head_matches(mode, "rows", mesh)
        return np.array(
            [compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes]
        )

    assert (measure_cost(8) < measure_cost(1) / 4).all()


@pytest.mark.parametrize("wrapper", ["shard_map", "unchecked_shard_map", "pmap"])
@pytest.mark.parametrize("fused", [False, True], ids=["loss", "head"])
def test_normalizer_gives_the_global_mean_inside_shard_map_and_pmap(wrapper, fused):
    hidden, label = harness.draw_normal(BATCH_SIZE, LENGTH, HIDDEN_SIZE), draw_uneven_labels()
    kernel = harness.draw_normal(HIDDEN_SIZE, CLASS_COUNT, seed=1)

    def compute_local_loss(kernel, hidden, label):
        count = jax.lax.psum((label != -100).sum(), "data")
        if fused:
            return jax_ce.linear_cross_entropy(
                hidden, kernel, label, normalizer=count, chunk_size=72
            )
        return jax_ce.cross_entropy(hidden @ kernel, label, normalizer=count)

    if wrapper == "pmap":
        step = jax.pmap(
            lambda *args: jax.lax.psum(jax.value_and_grad(compute_local_loss)(*args), "data"),
            "data",
            in_axes=(None, 0, 0),
            out_axes=None,
            devices=jax.devices("cpu"),
        )
    else:
        mean = jax.shard_map(
            lambda *args: jax.lax.psum(compute_local_loss(*args), "data"),
            mesh=make_mesh("auto", (8, 1)),
            in_specs=(P(), P("data"), P("data")),
            out_specs=P(),
            check_vma=wrapper == "shard_map",
        )
        step = jax.jit(jax.value_and_grad(mean)).lower(kernel, hidden, label).compile()
        large = [c for c in find_collectives(step) if c.size > 1]
        assert large == [Collective("all-reduce", (HIDDEN_SIZE, CLASS_COUNT), in_loop=False)]

    value, gradient = step(kernel, hidden, label)
    expected = oracle.linear_cross_entropy(hidden, kernel, label)
    oracle.assert_close(value, expected.loss)
    oracle.assert_close(gradient, expected.grads["kernel"])


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_per_example_gradients_over_a_split_batch(mode):
    hidden, label = harness.draw_normal(BATCH_SIZE, LENGTH, HIDDEN_SIZE), draw_uneven_labels()
    kernel = harness.draw_normal(HIDDEN_SIZE, CLASS_COUNT, seed=1)

    def loss(hidden, kernel, label):
        return jax_ce.linear_cross_entropy(hidden, kernel, label, reduction="sum")

    with jax.set_mesh(make_mesh(mode)):
        sharded_arrays = jax.device_put(
            (hidden, kernel, label), (P("data"), P(None, "model"), P("data"))
        )
        hidden_grads, kernel_grads = (
            jax.jit(jax.vmap(jax.grad(loss, argument), (0, None, 0)))(*sharded_arrays)
            for argument in (0, 1)
        )
    expected = oracle.linear_cross_entropy(hidden[-1], kernel, label[-1], reduction="sum")
    oracle.assert_close(np.asarray(hidden_grads)[-1], expected.grads["hidden"])
    oracle.assert_close(np.asarray(kernel_grads)[-1], expected.grads["kernel"])


def test_second_order_on_an_explicit_mesh():
    logits, label = harness.draw_normal(BATCH_SIZE, LENGTH, CLASS_COUNT), draw_uneven_labels()

    @jax.jit
    def compute_hessian_product(logits, label):
        gradient = jax.grad(lambda logits: jax_ce.cross_entropy(logits, label))
        return jax.jvp(gradient, (logits,), (jnp.sin(logits),))[1]

    expected = np.asarray(compute_hessian_product(logits, label))
    with jax.set_mesh(make_mesh("explicit")):
        sharded_arrays = jax.device_put((logits, label), (P("data", None, "model"), P("data")))
        oracle.assert_close(compute_hessian_product(*sharded_arrays), expected)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_sharded_arrays_need_no_mesh_context(mode):
    logits, label = harness.draw_normal(BATCH_SIZE, LENGTH, CLASS_COUNT), draw_uneven_labels()
    sharded_arrays = jax.device_put(
        logits, NamedSharding(make_mesh(mode), P("data", None, "model"))
    )
    value, gradient = jax.jit(jax.value_and_grad(jax_ce.cross_entropy))(sharded_arrays, label)
    expected = oracle.cross_entropy(logits, label)
    oracle.assert_close(value, expected.loss)
    oracle.assert_close(gradient, expected.grads["input"])
    oracle.assert_close(jax_ce.cross_entropy(sharded_arrays, label), expected.loss)
