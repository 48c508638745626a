"""The loss on logits or probabilities."""

from typing import Literal, Unpack, overload

from jax import Array
from jax.typing import ArrayLike

from jax_ce._api.signatures import LossAndStats, LossKeywords
from jax_ce._types import ArrayInput, AxisName, Implementation, Reduction, SparseLabel
from jax_ce._validation.arguments import validate_arguments
from jax_ce._validation.options import validate_options
from jax_ce._weighting import compute_loss


@overload
def cross_entropy(
    input: ArrayInput,
    label: ArrayInput | SparseLabel,
    weight: ArrayInput | None = ...,
    ignore_index: ArrayLike = ...,
    reduction: Reduction = ...,
    soft_label: bool = ...,
    axis: int = ...,
    use_softmax: bool = ...,
    label_smoothing: ArrayLike = ...,
    name: str | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **keywords: Unpack[LossKeywords],
) -> Array: ...


@overload
def cross_entropy(
    input: ArrayInput,
    label: ArrayInput | SparseLabel,
    weight: ArrayInput | None = ...,
    ignore_index: ArrayLike = ...,
    reduction: Reduction = ...,
    soft_label: bool = ...,
    axis: int = ...,
    use_softmax: bool = ...,
    label_smoothing: ArrayLike = ...,
    name: str | None = ...,
    *,
    return_stats: Literal[True],
    **keywords: Unpack[LossKeywords],
) -> LossAndStats: ...


@overload
def cross_entropy(
    input: ArrayInput,
    label: ArrayInput | SparseLabel,
    weight: ArrayInput | None = ...,
    ignore_index: ArrayLike = ...,
    reduction: Reduction = ...,
    soft_label: bool = ...,
    axis: int = ...,
    use_softmax: bool = ...,
    label_smoothing: ArrayLike = ...,
    name: str | None = ...,
    *,
    return_stats: bool,
    **keywords: Unpack[LossKeywords],
) -> Array | LossAndStats: ...


def cross_entropy(
    input: ArrayInput,
    label: ArrayInput | SparseLabel,
    weight: ArrayInput | None = None,
    ignore_index: ArrayLike = -100,
    reduction: Reduction = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: ArrayLike = 0.0,
    name: str | None = None,
    *,
    sample_weight: ArrayInput | None = None,
    normalizer: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    logit_scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    num_classes: int | None = None,
    class_axis_name: AxisName | None = None,
    return_stats: bool = False,
    implementation: Implementation | None = None,
) -> Array | LossAndStats:
    """Computes the cross entropy between `input` and `label`.

    A row is one position of the axes other than `axis`. For a row with logits `x` over `C`
    classes and target `t` (one-hot for a class index)::

        z    = x[:num_classes] * logit_scale
        z    = softcap * tanh(z / softcap)
        z    = z / temperature
        logp = z - logsumexp(z)
        t    = (1 - label_smoothing) * t + label_smoothing / C
        l    = -sum(t * logp) + z_loss * logsumexp(z) ** 2
        r    = (t . weight) * sample_weight * (label != ignore_index)

        none: r * l      sum: sum(r * l)      mean: sum(r * l) / (normalizer, or sum(r))

    An option that is `None` is skipped. An ignored row adds exactly 0 to the loss and to every
    gradient, whatever it holds.

    Args:
        input: Logits of any rank, with the classes along `axis`.
        label: Class indices, in `input`'s shape without `axis` or with size 1 there; or, with
            `soft_label` or smoothing, one number per class in `input`'s shape. Without
            `soft_label`, those numbers must lie in `[0, 1]`. Or a `SparseLabel`.
        weight: One weight per class, `[C]`.
        ignore_index: The class index that marks a row as ignored.
        reduction: `"mean"`, `"sum"` or `"none"`. A mean over nothing is 0. Static.
        soft_label: Whether `label` holds one number per class. Static.
        axis: The class axis. Static.
        use_softmax: If false, `input` holds probabilities and `logp = log(x)`. Static.
        label_smoothing: The fraction of the target, in `[0, 1]`, spread over all classes.
        name: A `jax.named_scope` for profiles. Static.
        sample_weight: One number per row. In a boolean or integer array, 0 marks an ignored row.
        normalizer: A scalar that replaces the mean's denominator, such as the token count of
            all micro-batches.
        z_loss: The weight of the penalty on `logsumexp(z) ** 2`.
        logit_scale: A scalar above 0 that multiplies the logits before `softcap`.
        softcap: A scalar above 0 that bounds the magnitude of the logits.
        temperature: A scalar above 0 that divides the logits after `softcap`.
        num_classes: The class count without padding. Later classes may hold anything, get a
            gradient of 0 and are not valid labels. `weight` and soft labels have the padded
            size. Static.
        class_axis_name: The `shard_map`, `pmap` or `vmap` axis, or a tuple of them, over which
            the classes are sharded in equal contiguous parts. Class indices and `num_classes`
            are global; `weight` and soft labels are the local parts. Static.
        return_stats: Whether to return `(loss, CrossEntropyStats)`. Static.
        implementation: `"log_softmax"`, `"xla"`, `"mosaic_gpu"`, or `None` for the fastest that
            supports the call and is verified on the device. A named implementation runs or
            raises. Forward mode (`jax.jvp`, `jax.jacfwd`) needs `"log_softmax"`: the others raise
            JAX's "can't apply forward-mode autodiff (jvp) to a custom_vjp function". Static.

    Returns:
        The loss, in float64 for float64 input and in float32 otherwise. With `"none"` it has the
        shape of class indices, or `input`'s shape with size 1 along `axis` for soft labels. With
        `return_stats`, the tuple `(loss, CrossEntropyStats)`.

    Raises:
        ValueError: For a wrong shape or option, or a concrete value out of range. A traced value
            out of range makes the loss and its gradient NaN.
        TypeError: For a wrong type or dtype.

    Examples:
        >>> import jax, jax_ce
        >>> logits = jax.numpy.array([[2.0, 1.0, 0.0], [0.0, 1.0, 3.0]])
        >>> print(f"{jax_ce.cross_entropy(logits, [0, 2]):.4f}")
        0.2887

        An ignored row leaves the mean's denominator and gets no gradient:

        >>> loss, gradient = jax.value_and_grad(jax_ce.cross_entropy)(logits, [0, -100])
        >>> print(f"{loss:.4f}", gradient[1])
        0.4076 [0. 0. 0.]

        Classes from `num_classes` on are padding:

        >>> padded = jax.numpy.pad(logits, [(0, 0), (0, 5)])
        >>> print(f"{jax_ce.cross_entropy(padded, [0, 2], num_classes=3):.4f}")
        0.2887
    """
    options = validate_options(
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        soft_label=soft_label,
        axis=axis,
        use_softmax=use_softmax,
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
        input, label, options, sample_weight=sample_weight, normalizer=normalizer
    )
    return compute_loss(arguments)
