"""Log-probabilities and entropy from the output layer's operands."""

from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_ce import _weighting
from jax_ce._types import ArrayInput, AxisName, Implementation, LogProbs
from jax_ce._validation.arguments import validate_arguments
from jax_ce._validation.arrays import convert_to_array
from jax_ce._validation.options import validate_options
from jax_ce._validation.projection import validate_projection


def compute_log_probs(
    hidden: ArrayInput,
    kernel: ArrayInput,
    label: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    ignore_index: ArrayLike = -100,
    mask: ArrayInput | None = None,
    logit_scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    num_classes: int | None = None,
    class_axis_name: AxisName | None = None,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
    name: str | None = None,
) -> LogProbs:
    """Computes `log_softmax(hidden @ kernel + bias)` at `label`, and each row's entropy.

    This is the building block of DPO, PPO and GRPO. Only one chunk's logits exist at once, and
    under `jax.jit` a field that is not read costs nothing. Arguments that are not listed here are
    those of `linear_cross_entropy`.

    Args:
        hidden: The output layer's input, `[..., H]`.
        kernel: Its weight matrix, `[H, C]`. Pass a tied embedding as `embedding.T`.
        label: One class index per row, `[...]`, or K of them, `[..., K]`.
        ignore_index: An index whose log-probability is 0. A row with no other is ignored.
        mask: False or 0 in the rows to ignore, `[...]`. They cost no matmul work.

    Returns:
        `LogProbs(log_probs, entropy, logsumexp)`, all differentiable. `log_probs` has the shape of
        `label`, and the others have shape `[...]`. All are 0 in ignored rows.

    Raises:
        ValueError: For a wrong shape or option, or a concrete value out of range. A traced value
            out of range makes the row's results and gradient NaN.
        TypeError: For a wrong type or dtype.

    Examples:
        >>> import jax, jax_ce
        >>> hidden = jax.numpy.array([[1.0, 0.0], [0.0, 1.0]])
        >>> kernel = jax.numpy.array([[2.0, 1.0, 0.0], [0.0, 1.0, 3.0]])
        >>> result = jax_ce.compute_log_probs(hidden, kernel, [0, 2], mask=[True, False])
        >>> print(result.log_probs.round(2), result.entropy.round(2))
        [-0.41  0.  ] [0.83 0.  ]
    """
    hidden, projection = validate_projection(hidden, kernel, bias, chunk_size, precision)
    options = validate_options(
        ignore_index=ignore_index,
        reduction="none",
        name=name,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        num_classes=num_classes,
        class_axis_name=class_axis_name,
        implementation=implementation,
    )
    label = convert_to_array("label", label)
    arguments = validate_arguments(
        hidden,
        label,
        options,
        sample_weight=None if mask is None else convert_to_array("mask", mask).astype(bool),
        sample_weight_name="mask",
        normalizer=None,
        projection=projection,
        has_index_axis=label.ndim == hidden.ndim,
    )
    return _weighting.compute_log_probs(arguments)
