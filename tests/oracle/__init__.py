"""The reference for every test: the formulas and their derivatives, in float64 NumPy.

It uses no JAX and shares no code with the package. Each function takes the package's arguments,
assumes that they are valid, and returns a `Result`:

    expected = oracle.cross_entropy(logits, labels, label_smoothing=0.1)
    oracle.assert_close(loss, expected.loss)
    oracle.assert_close(gradient, expected.grads["input"])
"""

from .arrays import Result
from .comparison import assert_close, compute_relative_error, get_tolerance
from .cross_entropy_loss import cross_entropy
from .distillation import compute_distillation_loss
from .linear import compute_log_probs, linear_cross_entropy
from .second_order import compute_hessian_product

__all__ = [
    "Result",
    "assert_close",
    "compute_distillation_loss",
    "compute_hessian_product",
    "compute_log_probs",
    "compute_relative_error",
    "cross_entropy",
    "get_tolerance",
    "linear_cross_entropy",
]
