"""The types that the overloads of the public functions share."""

from typing import TypedDict

from jax import Array, export
from jax.typing import ArrayLike

from jax_ce._types import (
    ArrayInput,
    AxisName,
    CrossEntropyStats,
    Implementation,
    LogProbs,
    SparseLabel,
)

LossAndStats = tuple[Array, CrossEntropyStats]

for _type in (CrossEntropyStats, LogProbs, SparseLabel):
    export.register_namedtuple_serialization(_type, serialized_name=f"jax_ce.{_type.__name__}")


class LossKeywords(TypedDict, total=False):
    """The keyword-only parameters of both loss functions, except `return_stats`."""

    sample_weight: ArrayInput | None
    normalizer: ArrayLike | None
    z_loss: ArrayLike
    logit_scale: ArrayLike | None
    softcap: ArrayLike | None
    temperature: ArrayLike | None
    num_classes: int | None
    class_axis_name: AxisName | None
    implementation: Implementation | None
