"""The loss as an object that holds its options."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, cast, overload

import jax
import numpy as np
from jax import Array, export
from jax.typing import ArrayLike

from jax_ce._api.cross_entropy import cross_entropy
from jax_ce._api.signatures import LossAndStats
from jax_ce._types import ArrayInput, AxisName, Implementation, Reduction, SparseLabel
from jax_ce._validation.options import validate_options

# The type of `return_stats`, from which a type checker infers the result of a call.
if TYPE_CHECKING:
    import typing_extensions  # `typing.TypeVar` has no `default` before Python 3.13.

    ReturnStats = typing_extensions.TypeVar(
        "ReturnStats", bound=Literal[True, False], default=Literal[False], covariant=True
    )
else:
    ReturnStats = TypeVar("ReturnStats")

# The names of the array options, and the other options with their values.
_Structure = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class CrossEntropyLoss(Generic[ReturnStats]):  # noqa: UP046 (A default needs Python 3.13.)
    """`cross_entropy` with its options bound, as a frozen pytree.

    Close over it, pass it through `jax.jit`, or keep it on a Flax, Equinox or Haiku module.
    Python numbers, lists and strings are static, and an instance that has no arrays compares and
    hashes by value.

    Arrays are its leaves, so a new value does not recompile. They are constants that get a
    gradient of 0; to learn an option such as `temperature`, pass it to `cross_entropy`. Weight
    decay over every leaf of a model, as `optax.adamw` applies to an Equinox model, needs no
    gradient: there, pass `weight` as a list.

    Args:
        weight: One weight per class, `[C]`. This and all other arguments are those of
            `cross_entropy`, except the four that a call takes.

    Returns:
        A callable: `loss(input, label, *, sample_weight=None, normalizer=None)`.

    Raises:
        ValueError: For a wrong option, or a concrete value out of range.
        TypeError: For a wrong type or dtype.

    Examples:
        >>> import jax, jax_ce
        >>> loss = jax_ce.CrossEntropyLoss(weight=[1.0, 2.0, 4.0])
        >>> logits = jax.numpy.array([[2.0, 1.0, 0.0], [0.0, 1.0, 3.0]])
        >>> print(f"{jax.jit(lambda loss, x: loss(x, [0, 2]))(loss, logits):.4f}")
        0.2174
    """

    weight: ArrayInput | None = None
    ignore_index: ArrayLike = -100
    reduction: Reduction = "mean"
    soft_label: bool = False
    axis: int = -1
    use_softmax: bool = True
    label_smoothing: ArrayLike = 0.0
    name: str | None = None
    _: dataclasses.KW_ONLY
    z_loss: ArrayLike = 0.0
    logit_scale: ArrayLike | None = None
    softcap: ArrayLike | None = None
    temperature: ArrayLike | None = None
    num_classes: int | None = None
    class_axis_name: AxisName | None = None
    return_stats: ReturnStats = cast(Any, False)
    implementation: Implementation | None = None
    # Fixed at construction, because `jax.tree.map` may replace a leaf with any object.
    _leaf_names: tuple[str, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        options = self._get_options()
        weight = validate_options(**options).weight
        if isinstance(weight, np.ndarray) and isinstance(self.weight, list | tuple):
            weight = tuple(weight.tolist())
        options["weight"] = weight
        # Static values are stored as Python objects, which can be hashed and serialized.
        vars(self).update(
            {k: v.item() if isinstance(v, np.generic) else v for k, v in options.items()},
            _leaf_names=tuple(k for k, v in options.items() if isinstance(v, Array | np.ndarray)),
        )
        # nnx rejects an attribute that holds arrays unless its type is registered as data. Flax is
        # not a dependency, so this happens only once the program has imported it.
        if register_data_type := getattr(sys.modules.get("flax.nnx"), "register_data_type", None):
            register_data_type(type(self))

    @overload
    def __call__(
        self: "CrossEntropyLoss[Literal[False]]",
        input: ArrayInput,
        label: ArrayInput | SparseLabel,
        *,
        sample_weight: ArrayInput | None = ...,
        normalizer: ArrayLike | None = ...,
    ) -> Array: ...

    @overload
    def __call__(
        self: "CrossEntropyLoss[Literal[True]]",
        input: ArrayInput,
        label: ArrayInput | SparseLabel,
        *,
        sample_weight: ArrayInput | None = ...,
        normalizer: ArrayLike | None = ...,
    ) -> LossAndStats: ...

    @overload
    def __call__(
        self,
        input: ArrayInput,
        label: ArrayInput | SparseLabel,
        *,
        sample_weight: ArrayInput | None = ...,
        normalizer: ArrayLike | None = ...,
    ) -> Array | LossAndStats: ...

    def __call__(
        self,
        input: ArrayInput,
        label: ArrayInput | SparseLabel,
        *,
        sample_weight: ArrayInput | None = None,
        normalizer: ArrayLike | None = None,
    ) -> Array | LossAndStats:
        """Computes `cross_entropy(input, label, ...)` with this object's options.

        Args:
            input: Logits, or probabilities with `use_softmax=False`.
            label: Class indices, soft labels or a `SparseLabel`.
            sample_weight: One number per row, or a mask.
            normalizer: A scalar that replaces the mean's denominator.

        Returns:
            The loss, or `(loss, CrossEntropyStats)` with `return_stats`.

        Raises:
            ValueError: For a wrong shape, or a concrete value out of range.
            TypeError: For a wrong type or dtype.

        Examples:
            >>> import jax_ce
            >>> loss = jax_ce.CrossEntropyLoss(reduction="sum")
            >>> print(f"{loss([[2.0, 1.0, 0.0]], [0], sample_weight=[2.0]):.4f}")
            0.8152
        """
        # Concrete arrays skip `stop_gradient`, whose result under `jit` could not be checked.
        options: dict[str, Any] = {
            name: jax.lax.stop_gradient(value) if isinstance(value, jax.core.Tracer) else value
            for name, value in self._get_options().items()
        }
        return cross_entropy(
            input, label, sample_weight=sample_weight, normalizer=normalizer, **options
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CrossEntropyLoss) or type(other) is not type(self):
            return NotImplemented
        if self._leaf_names or other._leaf_names:
            return self is other
        return self._get_options() == other._get_options()

    def __hash__(self) -> int:
        if self._leaf_names:
            return object.__hash__(self)
        return hash(tuple(self._get_options().values()))

    def _get_options(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Structure]:
        options = self._get_options()
        leaves = [(jax.tree_util.GetAttrKey(name), options.pop(name)) for name in self._leaf_names]
        return leaves, (self._leaf_names, tuple(options.items()))

    @classmethod
    def tree_unflatten(cls, structure: _Structure, leaves: Iterable[Any]) -> Self:
        # Skips validation: the leaves may be gradients, shardings or placeholders.
        leaf_names, static_options = structure
        loss = object.__new__(cls)
        vars(loss).update(static_options, _leaf_names=leaf_names)
        vars(loss).update(zip(leaf_names, leaves, strict=True))
        return loss


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


export.register_pytree_node_serialization(
    CrossEntropyLoss,
    serialized_name="jax_ce.CrossEntropyLoss",
    serialize_auxdata=lambda structure: json.dumps(structure).encode(),
    deserialize_auxdata=lambda data: _convert_lists_to_tuples(json.loads(data)),
)
