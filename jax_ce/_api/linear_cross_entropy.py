"""The output layer and the loss as one operation."""

from typing import Literal, Unpack, overload

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_ce._api.signatures import LossAndStats, LossKeywords
from jax_ce._types import ArrayInput, AxisName, Implementation, Reduction, SparseLabel
from jax_ce._validation.arguments import validate_arguments
from jax_ce._validation.options import validate_options
from jax_ce._validation.projection import validate_projection
from jax_ce._weighting import compute_loss


class _LinearKeywords(LossKeywords, total=False):
    bias: ArrayInput | None
    weight: ArrayInput | None
    ignore_index: ArrayLike
    reduction: Reduction
    soft_label: bool
    label_smoothing: ArrayLike
    chunk_size: int | None
    precision: PrecisionLike
    name: str | None


@overload
def linear_cross_entropy(
    hidden: ArrayInput,
    kernel: ArrayInput,
    label: ArrayInput | SparseLabel,
    *,
    return_stats: Literal[False] = ...,
    **keywords: Unpack[_LinearKeywords],
) -> Array: ...


@overload
def linear_cross_entropy(
    hidden: ArrayInput,
    kernel: ArrayInput,
    label: ArrayInput | SparseLabel,
    *,
    return_stats: Literal[True],
    **keywords: Unpack[_LinearKeywords],
) -> LossAndStats: ...


@overload
def linear_cross_entropy(
    hidden: ArrayInput,
    kernel: ArrayInput,
    label: ArrayInput | SparseLabel,
    *,
    return_stats: bool,
    **keywords: Unpack[_LinearKeywords],
) -> Array | LossAndStats: ...


def linear_cross_entropy(
    hidden: ArrayInput,
    kernel: ArrayInput,
    label: ArrayInput | SparseLabel,
    *,
    bias: ArrayInput | None = None,
    weight: ArrayInput | None = None,
    ignore_index: ArrayLike = -100,
    reduction: Reduction = "mean",
    soft_label: bool = False,
    label_smoothing: ArrayLike = 0.0,
    sample_weight: ArrayInput | None = None,
    normalizer: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    logit_scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    num_classes: int | None = None,
    class_axis_name: AxisName | None = None,
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    return_stats: bool = False,
    implementation: Implementation | None = None,
    name: str | None = None,
) -> Array | LossAndStats:
    """Computes `cross_entropy(hidden @ kernel + bias, label, ...)` a chunk of rows at a time.

    Only one chunk's logits exist at once. They are taken from the matmul's float32 accumulator,
    and are never rounded to bfloat16 or float16. Ignored rows cost no matmul work and reach no
    gradient, even if they hold NaN. Arguments that are not listed here are those of
    `cross_entropy`.

    Args:
        hidden: The output layer's input, `[..., H]`.
        kernel: Its weight matrix, `[H, C]` as in a Flax `Dense`. Pass a tied embedding as
            `embedding.T`. `C` includes padding, and is the local size under `class_axis_name`.
            As in `hidden @ kernel`, NaN or inf in its padding reaches the gradient of `hidden`.
        label: Class indices `[...]` or `[..., 1]`, soft labels `[..., C]`, or a `SparseLabel`.
        bias: Its bias, `[C]`.
        chunk_size: The maximum number of rows whose logits a device holds at once. The default
            depends on the device and on `C`. It is ignored if a row of `hidden` takes at least as
            many bytes as its logits and their gradient. Static.
        precision: The precision of the matmuls, as in `jax.numpy.matmul`. `None` follows
            `jax.default_matmul_precision`. Static.
        implementation: As in `cross_entropy`. `"log_softmax"` is the plain formula on all the
            logits at once: it supports forward mode, and saves no memory. Static.

    Returns:
        The loss, in float64 if an operand is float64 and in float32 otherwise. With `"none"` it
        has the shape of class indices, or `[..., 1]` for soft labels. With `return_stats`, the
        tuple `(loss, CrossEntropyStats)`.

    Raises:
        ValueError: For a wrong shape or option, or a concrete value out of range. A traced value
            out of range makes the loss and its gradient NaN.
        TypeError: For a wrong type or dtype, including float8 operands.

    Examples:
        >>> import jax, jax_ce
        >>> hidden = jax.numpy.array([[1.0, 0.0], [0.0, 1.0]])
        >>> kernel = jax.numpy.array([[2.0, 1.0, 0.0], [0.0, 1.0, 3.0]])
        >>> loss, stats = jax_ce.linear_cross_entropy(hidden, kernel, [0, 2], return_stats=True)
        >>> print(f"{loss:.4f}", stats.prediction)
        0.2887 [0 2]
    """
    hidden, projection = validate_projection(hidden, kernel, bias, chunk_size, precision)
    options = validate_options(
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        soft_label=soft_label,
        label_smoothing=label_smoothing,
        name=name,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        num_classes=num_classes,
        class_axis_name=class_axis_name,
        return_stats=return_stats,
        implementation=implementation,
    )
    arguments = validate_arguments(
        hidden,
        label,
        options,
        sample_weight=sample_weight,
        normalizer=normalizer,
        projection=projection,
    )
    return compute_loss(arguments)
