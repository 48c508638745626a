"""A fast, memory-lean cross entropy for JAX."""

from jax_ce._api.compute_distillation_loss import compute_distillation_loss
from jax_ce._api.compute_log_probs import compute_log_probs
from jax_ce._api.cross_entropy import cross_entropy
from jax_ce._api.cross_entropy_loss import CrossEntropyLoss
from jax_ce._api.linear_cross_entropy import linear_cross_entropy
from jax_ce._types import (
    CrossEntropyStats,
    Divergence,
    Implementation,
    LogProbs,
    Reduction,
    SparseLabel,
)

__all__ = [
    "CrossEntropyLoss",
    "CrossEntropyStats",
    "Divergence",
    "Implementation",
    "LogProbs",
    "Reduction",
    "SparseLabel",
    "compute_distillation_loss",
    "compute_log_probs",
    "cross_entropy",
    "linear_cross_entropy",
]
