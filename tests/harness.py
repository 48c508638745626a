"""Runs the package and the oracle on the same arguments, and compares all that they return.

Arguments are given by keyword. NumPy values are traced, and differentiated if they are floats;
Python numbers and strings stay static:

    assert_matches_reference(input=logits, label=labels, z_loss=np.float32(0.01), reduction="sum")
    assert_matches_reference(hidden=hidden, kernel=kernel, label=labels, chunk_size=4)

The operands select the function, unless `function` names it. With `label_probabilities`, the label
is `SparseLabel(label, label_probabilities)`. With `tied`, each weight matrix is a transpose, like
`embedding.T`. With `frozen`, `kernel` and `bias` are not differentiated.
"""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jax_ce

_EXECUTION_OPTIONS = {"implementation", "chunk_size", "precision", "return_stats", "name", "tied"}
ROW_STATISTICS = ("logsumexp", "nll", "entropy")
FLOAT_STATISTICS = (*ROW_STATISTICS, "z_loss", "total_weight")


def f32(value):
    return np.asarray(value, np.float32)


def draw_normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return np.asarray(scale * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def draw_uniform(*shape, seed=0, low=0.5, high=2.0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).uniform(low, high, shape)).astype(dtype)


def draw_labels(*shape, class_count, seed=0, ignored=0.0, ignore_index=-100):
    """Returns random class indices, of which the fraction `ignored` is `ignore_index`."""
    rng = np.random.default_rng(seed)
    label = np.asarray(rng.integers(class_count, size=shape, dtype=np.int32))
    label.flat[rng.permutation(label.size)[: int(ignored * label.size)]] = ignore_index
    return label


def draw_distributions(*shape, axis=-1, seed=0, dtype=np.float32):
    mass = draw_uniform(*shape, seed=seed, dtype=np.float64) ** 4
    return (mass / mass.sum(axis, keepdims=True)).astype(dtype)


def draw_projection(*row_shape, hidden_size, class_count, seed=0, dtype=np.float32, prefix=""):
    """Returns `hidden`, `kernel` and `bias` by name, for logits of magnitude about 2."""
    scale = 2 * hidden_size**-0.5
    operands = {
        "hidden": draw_normal(*row_shape, hidden_size, seed=seed + 100, dtype=dtype),
        "kernel": draw_normal(hidden_size, class_count, seed=seed + 200, scale=scale, dtype=dtype),
        "bias": draw_normal(class_count, seed=seed + 300, dtype=dtype),
    }
    return {prefix + name: array for name, array in operands.items()}


def draw_stats_cotangents(*row_shape, fields=FLOAT_STATISTICS):
    return {
        field: draw_normal(*(row_shape if field in ROW_STATISTICS else ()), seed=40 + index)
        for index, field in enumerate(fields)
    }


def draw_direction(arguments, wrt):
    """Returns a tangent for each name in `wrt`, which leaves zero row weights at 0."""
    direction = {
        name: draw_normal(*arguments[name].shape, seed=60 + index, dtype=arguments[name].dtype)
        for index, name in enumerate(wrt)
    }
    if "sample_weight" in direction:  # The statistics are discontinuous there.
        direction["sample_weight"] *= arguments["sample_weight"] != 0
    return direction


def _get_function_name(arguments):
    if "teacher_hidden" in arguments:
        return "compute_distillation_loss"
    return "linear_cross_entropy" if "hidden" in arguments else "cross_entropy"


def compute_reference(*, function=None, cotangent=None, frozen=False, **arguments):
    """Returns the oracle's `Result` for the package's arguments."""
    arguments = {
        k: v for k, v in arguments.items() if k not in _EXECUTION_OPTIONS and v is not None
    }
    reference_function = getattr(oracle, function or _get_function_name(arguments))
    return reference_function(cotangent=1.0 if cotangent is None else cotangent, **arguments)


def call_function(
    *, function=None, label_probabilities=None, tied=False, frozen=False, **arguments
):
    """Returns the loss or `(loss, stats)`; for `compute_log_probs`, `(log_probs, result)`."""
    if label_probabilities is not None:
        arguments["label"] = jax_ce.SparseLabel(arguments["label"], label_probabilities)
    if tied:
        arguments |= {k: arguments[k].T.T for k in ("kernel", "teacher_kernel") if k in arguments}
    output = getattr(jax_ce, function or _get_function_name(arguments))(**arguments)
    return (output.log_probs, output) if function == "compute_log_probs" else output


def split_output(output):
    """Returns the loss and the statistics, or None, of an output of `call_function`."""
    return output if isinstance(output, tuple) else (output, None)


def split_arrays(arguments):
    """Returns the arguments that are traced, and the others."""
    arrays = {name: value for name, value in arguments.items() if hasattr(value, "dtype")}
    return arrays, {name: value for name, value in arguments.items() if name not in arrays}


def get_float_names(arguments, expected):
    """Returns the names of the float arrays for which the `Result` has a gradient."""
    arrays, _ = split_arrays(arguments)
    names = arrays.keys() - ({"kernel", "bias"} if arguments.get("frozen") else set())
    return [
        name
        for name in expected.grads
        if name in names and jnp.issubdtype(arrays[name].dtype, jnp.floating)
    ]


def compute_grads(function, arrays, wrt, cotangent=None, stats_cotangents=None):
    """Returns the output of `function(arrays)`, and the gradients of the oracle's objective.

    A `cotangent` of None is a constant 1, as under `jax.grad`.
    """
    stats_cotangents = stats_cotangents or {}

    def select_outputs(differentiated):
        output = function(arrays | differentiated)
        loss, stats = split_output(output)
        return (loss, {field: getattr(stats, field) for field in stats_cotangents}), output

    selected, pullback, output = jax.vjp(
        select_outputs, {name: arrays[name] for name in wrt}, has_aux=True
    )
    cotangents = jax.tree.map(
        lambda value, fill_value: jnp.full_like(value, jnp.asarray(fill_value, value.dtype)),
        selected,
        (1.0 if cotangent is None else cotangent, stats_cotangents),
    )
    return output, pullback(cotangents)[0]


def evaluate_with_grads(*, wrt, jit=True, cotangent=None, stats_cotangents=None, **arguments):
    """Returns the undifferentiated output, the output under differentiation, and the gradients.

    There are two outputs because a `custom_vjp` runs different code for each.
    """
    arrays, static = split_arrays(arguments)
    arrays = {name: jnp.asarray(value) for name, value in arrays.items()}
    evaluate = _evaluate_compiled if jit else _evaluate
    return evaluate(tuple(static.items()), tuple(wrt), arrays, cotangent, stats_cotangents)


def _evaluate(static, wrt, arrays, *cotangents):
    def call(arrays):
        return call_function(**arrays, **dict(static))

    return call(arrays), *compute_grads(call, arrays, wrt, *cotangents)


# Tests that differ only in their arrays' values share a program.
_evaluate_compiled = jax.jit(_evaluate, static_argnums=(0, 1))


def assert_matches_reference(*, wrt=None, jit=True, rtol=None, grad_rtol=None, **arguments):
    """Compares a call's loss, statistics and gradients with the oracle's.

    Args:
      wrt: the names to differentiate; by default every float array but a hard label.
      jit: whether to run under `jax.jit` or eagerly.
      rtol: the relative error allowed; by default the tolerance of each result's dtype.
      grad_rtol: overrides `rtol` for the gradients.
      **arguments: those of the function, and the oracle's `cotangent` and `stats_cotangents`.

    Returns:
      The loss, and the gradients by name.
    """
    expected = compute_reference(**arguments)
    wrt = get_float_names(arguments, expected) if wrt is None else wrt
    operands = [arguments[k].dtype for k in ("input", "hidden", "kernel") if k in arguments]
    is_float64 = np.float64 in operands
    if arguments.get("implementation") == "mosaic_gpu" and (
        is_float64 or not arguments.get("use_softmax", True)
    ):
        pytest.skip("the kernel takes neither float64 nor probabilities")

    with jax.enable_x64(is_float64):
        *outputs, grads = evaluate_with_grads(wrt=wrt, jit=jit, **arguments)

    for output in outputs:
        loss, _ = split_output(output)
        assert loss.dtype == (np.float64 if is_float64 else np.float32)
        assert isinstance(output, tuple) or not arguments.get("return_stats")
        assert_output_matches(output, expected, rtol=rtol)
    for name, grad in grads.items():
        assert grad.dtype == arguments[name].dtype
    assert_grads_match(grads, expected, rtol=grad_rtol or rtol)
    return np.asarray(loss), jax.device_get(grads)


def assert_second_order_matches(*, mode="forward", wrt=None, **arguments):
    """Compares the output, the gradients and one Hessian-vector product with the oracle's.

    `mode` is that of the outer derivative, "forward" or "reverse". The other arguments are as in
    `assert_matches_reference`.
    """
    expected = compute_reference(**arguments)
    wrt = get_float_names(arguments, expected) if wrt is None else wrt
    direction = draw_direction(arguments, wrt)
    expected_products = oracle.compute_hessian_product(compute_reference, arguments, direction)
    cotangents = [arguments.pop(name, None) for name in ("cotangent", "stats_cotangents")]
    arrays, static = split_arrays(arguments)

    @jax.jit
    def compute_products(arrays, direction):
        def differentiate(point):
            return compute_grads(
                lambda arrays: call_function(**arrays, **static), arrays | point, wrt, *cotangents
            )[::-1]

        point = {name: arrays[name] for name in wrt}
        if mode == "forward":
            return jax.jvp(differentiate, (point,), (direction,), has_aux=True)
        grads, pullback, output = jax.vjp(differentiate, point, has_aux=True)
        return grads, pullback(direction)[0], output

    grads, products, output = compute_products(arrays, direction)
    assert_output_matches(output, expected)
    assert_grads_match(grads, expected)
    for name, product in expected_products.items():
        size = np.abs(product) + expected.sizes.get(name, 0)
        oracle.assert_close(products[name], product, size=size, name=f"Hessian product of {name}")


def assert_output_matches(output, expected, *, rtol=None):
    """Compares an output of `call_function` with a `Result`."""
    loss, stats = split_output(output)
    oracle.assert_close(loss, expected.loss, rtol=rtol, size=expected.sizes["loss"], name="loss")
    if stats is not None:
        assert_stats_match(stats, expected, rtol=rtol)


def assert_grads_match(grads, expected, *, rtol=None):
    for name, grad in grads.items():
        size = expected.sizes.get(name)
        oracle.assert_close(grad, expected.grads[name], rtol=rtol, size=size, name=f"d/d{name}")


def assert_stats_match(stats, expected, *, rtol=None):
    """Compares a `CrossEntropyStats` or a `LogProbs` with the statistics of a `Result`."""
    for field, value in expected.stats.items():
        name, actual = f"stats.{field}", getattr(stats, field)
        if field in FLOAT_STATISTICS:
            oracle.assert_close(actual, value, rtol=rtol, size=expected.sizes.get(name), name=name)
        else:
            assert jnp.issubdtype(actual.dtype, jnp.signedinteger), name
            assert actual.shape == value.shape, name
            np.testing.assert_array_equal(actual, value, err_msg=name)


def generate_pairwise_cases(factors, is_allowed=lambda case: True, seed=0):
    """Returns a short list of cases that covers every allowed pair of levels of any two factors.

    The full product would take hours to compile, and most faults need no more than two options.
    """
    rng = random.Random(seed)
    drawn = ({name: rng.choice(levels) for name, levels in factors.items()} for _ in range(3000))
    pool = [case for case in drawn if is_allowed(case)]

    def get_pairs(case):
        return set(itertools.combinations(case.items(), 2))

    def score_missing_pairs(case):
        """Weights each pair by its factors' level counts, as the largest factors finish last."""
        pairs = get_pairs(case) & missing
        return sum((len(factors[a]) * len(factors[b])) ** 2 for (a, _), (b, _) in pairs)

    missing = set().union(*map(get_pairs, pool))
    cases = []
    while missing:
        # Greedy choice from a sample, then coordinate ascent over the factors.
        candidates = (case for case in rng.sample(pool, len(pool)) if score_missing_pairs(case))
        case = max(itertools.islice(candidates, 100), key=score_missing_pairs)
        for name, levels in 3 * list(factors.items()):
            variants = (case | {name: level} for level in rng.sample(levels, len(levels)))
            case = max(filter(is_allowed, variants), key=score_missing_pairs)
        missing -= get_pairs(case)
        cases.append(case)
    return cases


def build_parameters(cases, *, interpreted=lambda index, case: False):
    """Returns pytest parameters, with the interpreter's marker where `interpreted` is true."""
    return [
        pytest.param(
            case,
            id="-".join(str(level) for level in case.values() if level),
            marks=[pytest.mark.interpreted] if interpreted(index, case) else [],
        )
        for index, case in enumerate(cases)
    ]


# The options that both losses share. None omits an option.
OPTIONS = {
    "label": ["hard", "hard_column", "hard_float", "soft", "soft_unnormalised"],
    "reduction": ["mean", "sum", "none", "normalizer"],
    "weight": [None, "weight"],
    "ignore_index": [None, "ignore_default", "ignore_class"],
    "sample_weight": [None, "row_numbers", "row_mask", "row_integers", "row_broadcast"],
    "label_smoothing": [None, "smooth", "smooth_traced"],
    "z_loss": [None, "z", "z_traced"],
    "logit_scale": [None, "scale", "scale_traced"],
    "softcap": [None, "cap", "cap_traced"],
    "temperature": [None, "temperature", "temperature_traced"],
    "num_classes": [None, "padded"],
    "return_stats": [None, "stats", "stats_differentiated"],
}
LOGIT_OPTIONS = {"z_loss": 0.02, "logit_scale": 0.7, "softcap": 4.0, "temperature": 1.3}


def _build_label(case, shape, axis, class_count, dtype, option_dtype):
    """Returns the label's arguments, and the shapes of the row losses and the row statistics."""
    row_shape = tuple(np.delete(shape, axis))
    arguments = {"ignore_index": 1} if case["ignore_index"] == "ignore_class" else {}
    index_options = dict(class_count=class_count, seed=1, **arguments)
    ignored = 0.3 if case["ignore_index"] else 0.0

    if case["label"].startswith("soft"):
        label = draw_distributions(*shape, axis=axis, seed=1, dtype=np.float64)
        if case["label"] == "soft_unnormalised":
            label *= np.expand_dims(draw_uniform(*row_shape, seed=2), axis)
        arguments |= {"label": label.astype(dtype), "soft_label": True}
        return arguments, label.sum(axis, keepdims=True).shape, row_shape
    if case["label"] == "sparse":
        indices = draw_labels(*row_shape, 3, ignored=2 * ignored, **index_options)
        probabilities = draw_uniform(*row_shape, 3, seed=2, low=0.1, high=0.5, dtype=option_dtype)
        arguments["label"] = np.moveaxis(indices, -1, axis)
        arguments["label_probabilities"] = np.moveaxis(probabilities, -1, axis)
        return arguments, row_shape, row_shape
    label = draw_labels(*row_shape, ignored=ignored, **index_options)
    if case["label"] == "hard_column":
        label = np.expand_dims(label, axis)
    arguments["label"] = label.astype(option_dtype) if case["label"] == "hard_float" else label
    return arguments, label.shape, label.shape


def _build_sample_weight(case, row_shape, dtype):
    if case["sample_weight"] == "row_mask":
        return draw_labels(*row_shape, class_count=2, seed=5, ignored=0.3) >= 0
    if case["sample_weight"] == "row_integers":
        return draw_labels(*row_shape, class_count=3, seed=5)
    if case["sample_weight"] == "row_broadcast":
        row_shape = (*row_shape[:-1], 1)[: len(row_shape)]
    sample_weight = draw_uniform(*row_shape, seed=5, dtype=dtype)
    if case["reduction"] != "mean":
        sample_weight.flat[::3] *= -1
    sample_weight.flat[2::4] = 0
    return sample_weight


def build_options(case, shape, axis=-1, dtype=np.float32):
    """Returns the label and the keyword arguments of a case of `OPTIONS`, for such logits."""
    option_dtype = np.float64 if dtype == np.float64 else np.float32
    class_count = shape[axis] - (2 if case["num_classes"] else 0)
    arguments, loss_shape, stats_shape = _build_label(
        case, shape, axis, class_count, dtype, option_dtype
    )
    arguments |= {"reduction": case["reduction"], "return_stats": bool(case["return_stats"])}

    if case["num_classes"]:
        arguments["num_classes"] = class_count
    if case["return_stats"] == "stats_differentiated":
        arguments["stats_cotangents"] = draw_stats_cotangents(*stats_shape)
    if case["reduction"] == "normalizer":
        arguments |= {"reduction": "mean", "normalizer": option_dtype(7.5)}
    if case["reduction"] == "none":
        arguments["cotangent"] = draw_normal(*loss_shape, seed=3)
    if case["reduction"] == "sum":
        arguments["cotangent"] = f32(-1.7)
    if case["weight"]:
        arguments["weight"] = draw_uniform(shape[axis], seed=4, dtype=option_dtype)
    if case["sample_weight"]:
        row_shape = tuple(np.delete(shape, axis))
        arguments["sample_weight"] = _build_sample_weight(case, row_shape, option_dtype)

    for name, value in ({"label_smoothing": 0.15} | LOGIT_OPTIONS).items():
        if case[name]:
            arguments[name] = option_dtype(value) if case[name].endswith("traced") else value
    return arguments
