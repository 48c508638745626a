"""The minimum work of each case: one pass over the logits, or the projection's matmuls."""

import math

import jax

from benchmarks.case import CHUNK_SIZE, Case
from benchmarks.inputs import MASK_TRUE_FRACTION, Arrays, get_weight_matrix
from jax_ce import _selection


def evaluate_floor(case: Case, arrays: Arrays) -> tuple[jax.Array, ...]:
    """Runs the floor of `case`. Only its time is meaningful."""
    if case.hidden:
        return _evaluate_matmuls(case, arrays)
    # One read of each large input, and one write for a gradient.
    x = arrays["logits"]
    if case.labels == "soft":
        x *= arrays["label"]
    return (x * 2 if case.has_gradient else x.sum(case.class_axis),)


def _get_operands(case: Case, arrays: Arrays, prefix: str = "") -> tuple[jax.Array, jax.Array]:
    """Returns the expected number of rows that are not ignored, and the aligned weight matrix."""
    group_count = case.shape[0] if case.mode == "per_example" else 1
    hidden = arrays[f"{prefix}hidden"]
    hidden = hidden.reshape(group_count, -1, hidden.shape[-1])
    fraction = (1 - case.ignored / 100) * (MASK_TRUE_FRACTION if "mask" in case.options else 1)
    name = f"aligned_{prefix}kernel" if f"aligned_{prefix}kernel" in arrays else f"{prefix}kernel"
    return hidden[:, : math.ceil(fraction * hidden.shape[1])], get_weight_matrix(case, arrays, name)


def _needs_recomputation(case: Case, row_count: int) -> bool:
    """Returns whether per-row outputs need a backward pass, over more than one chunk."""
    if not (case.is_fused and case.has_per_row_output):
        return False
    needs_backward_pass = {"bias", "entropy", "logsumexp"} & case.options
    if (
        "frozen" in case.options
        and not needs_backward_pass
        and (case.function != "log_probs" or case.k <= 1)
    ):
        return False
    if "chunk_size" in case.options:
        return row_count > CHUNK_SIZE
    # An upper bound on the rows that jax_ce runs as one chunk.
    is_cpu = jax.default_backend() == "cpu"
    tuning = _selection._CPU_TUNING if is_cpu else _selection._MATMUL_KERNEL_TUNING
    chunk_size = tuning.get_chunk_size(case.class_count)
    return row_count > max(
        chunk_size + (1 if is_cpu else 2) * case.hidden,
        tuning.unchunked_logit_count // case.class_count,
    )


def _evaluate_matmuls(case: Case, arrays: Arrays) -> tuple[jax.Array, ...]:
    """One matmul for a value and three for gradients, plus recomputation and the teacher's."""
    is_widened = (
        case.is_half_precision
        and jax.default_backend() == "cpu"
        and case.hidden < 4 * case.class_count  # A large batch of narrower logits is not widened.
        and _selection._CPU_TUNING.prefers_widening(
            math.prod(case.row_shape), case.hidden, case.class_count
        )
    )

    def multiply(left: jax.Array, right: jax.Array) -> jax.Array:
        if is_widened:
            left, right = left.astype("float32"), right.astype("float32")
        return jax.numpy.matmul(left, right, precision=case.precision)

    outputs = []
    if case.function == "distillation":
        outputs.append(multiply(*_get_operands(case, arrays, "teacher_")))
    hidden, weight_matrix = _get_operands(case, arrays)
    logits = multiply(hidden, weight_matrix)
    if not case.has_gradient:
        return (*outputs, logits)
    outputs.append(hidden_gradient := multiply(logits, weight_matrix.T))
    if _needs_recomputation(case, math.prod(hidden.shape[:2])):
        # The left operand differs from `hidden`, or XLA would reuse the first matmul.
        logits = multiply(hidden_gradient, weight_matrix)
        if "frozen" in case.options:
            outputs.append(logits)
    if "frozen" not in case.options:
        is_tied = "tied" in case.options
        outputs.append(multiply(logits.mT, hidden) if is_tied else multiply(hidden.mT, logits))
    return tuple(outputs)
