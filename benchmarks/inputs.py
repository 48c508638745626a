"""Random inputs for a case, made on the device."""

import jax
import jax.numpy as jnp

from benchmarks.case import DTYPES, Case

Arrays = dict[str, jax.Array]
IGNORE_INDEX = -100
MASK_TRUE_FRACTION = 0.75
PER_ROW_INPUTS = (
    "logits",
    "hidden",
    "teacher_hidden",
    "label",
    "label_probabilities",
    "sample_weight",
    "cotangent",
)


def draw_inputs(case: Case, key: jax.Array) -> Arrays:
    """Returns the arrays that the case needs. Logits have a standard deviation near 2."""
    keys = iter(jax.random.split(key, 20))
    dtype, rows, axis = DTYPES[case.dtype], case.row_shape, case.class_axis
    compute_dtype = "float64" if case.dtype == "f64" else "float32"

    def draw_normal(shape: tuple[int, ...], scale: float) -> jax.Array:
        return (scale * jax.random.normal(next(keys), shape, compute_dtype)).astype(dtype)

    def draw_distributions() -> jax.Array:
        # Scaled by the expected sum, since a softmax would hold a float32 copy.
        samples = jax.random.uniform(next(keys), case.shape, compute_dtype, 0.5, 1.5)
        return (samples / case.class_count).astype(dtype)

    def draw_weights(shape: tuple[int, ...]) -> jax.Array:
        return jax.random.uniform(next(keys), shape, compute_dtype, 0.5, 1.5)

    def draw_projection(prefix: str, hidden_size: int) -> None:
        def draw_matrix(class_count: int) -> jax.Array:
            shape = (hidden_size, class_count)
            return draw_normal(
                shape[::-1] if "tied" in case.options else shape, 2 / hidden_size**0.5
            )

        arrays[f"{prefix}hidden"] = draw_normal((*rows, hidden_size), 1.0)
        arrays[f"{prefix}kernel"] = draw_matrix(case.class_count)
        if jax.default_backend() != "cpu" and case.class_count % 128:  # Read only by the floor.
            arrays[f"aligned_{prefix}kernel"] = draw_matrix(-(-case.class_count // 128) * 128)
        if f"{prefix}bias" in case.options:
            arrays[f"{prefix}bias"] = draw_normal((case.class_count,), 0.5)

    arrays: Arrays = {}
    if case.function == "distillation":
        draw_projection("teacher_", case.teacher_hidden or case.hidden)
    if case.hidden:
        draw_projection("", case.hidden)
    else:
        probabilities = "probabilities" in case.options
        arrays["logits"] = draw_distributions() if probabilities else draw_normal(case.shape, 2.0)

    if case.labels == "soft":
        label = draw_distributions()
    else:
        class_count = case.num_classes or case.class_count
        label = jax.random.randint(next(keys), rows, 0, class_count, jnp.int32)
        is_ignored = jax.random.bernoulli(next(keys), case.ignored / 100, rows)
        if case.k:  # Distinct indices, evenly spaced from a random offset.
            offsets = jnp.arange(case.k, dtype=jnp.int32) * max(1, class_count // case.k)
            label = jnp.moveaxis((label[..., None] + offsets) % class_count, -1, axis)
            is_ignored = jnp.expand_dims(is_ignored, axis)
        label = jnp.where(is_ignored, IGNORE_INDEX, label)
    if case.labels == "sparse":
        arrays["label_probabilities"] = draw_weights(label.shape) / case.k
    if case.labels == "column":
        label = jnp.expand_dims(label, axis)
    arrays["label"] = label.astype(compute_dtype) if case.labels == "float" else label

    if case.mode == "step":
        arrays["layer"] = draw_normal((case.hidden, case.hidden), case.hidden**-0.5)
    if case.has_per_row_output:
        arrays["cotangent"] = draw_weights(rows)
    if "weight" in case.options:
        arrays["weight"] = draw_weights((case.class_count,))
    if "sample_weight" in case.options:
        arrays["sample_weight"] = draw_weights(rows)
    if "mask" in case.options:
        arrays["sample_weight"] = jax.random.bernoulli(next(keys), MASK_TRUE_FRACTION, rows)
    return arrays


def get_weight_matrix(case: Case, arrays: Arrays, name: str = "kernel") -> jax.Array:
    """Returns `arrays[name]` as `[H, C]`. A tied embedding is stored as `[C, H]`."""
    return arrays[name].T if "tied" in case.options else arrays[name]
