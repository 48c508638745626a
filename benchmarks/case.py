"""A benchmark case, and its one-line text format."""

import dataclasses
import math
from typing import Any, Self

DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}
SCALARS = {
    "label_smoothing": 0.1,
    "z_loss": 1e-4,
    "softcap": 30.0,
    "logit_scale": 0.5,
    "temperature": 0.7,
    "normalizer": 1000.0,
    "label_weight": 0.25,
    "beta": 0.3,
    "teacher_softcap": 50.0,
    "teacher_logit_scale": 0.8,
}
_LOGIT_OPTIONS = ("logit_scale", "softcap", "temperature", "num_classes", "mask")
_REDUCTION_OPTIONS = ("sample_weight", "normalizer")
_LOSS_OPTIONS = (
    *_LOGIT_OPTIONS,
    *_REDUCTION_OPTIONS,
    "label_smoothing",
    "z_loss",
    "weight",
    "stats",
)
_PROJECTION_OPTIONS = ("bias", "tied", "frozen", "chunk_size", "precision")
_TEACHER_OPTIONS = (
    "label_weight",
    "beta",
    "teacher_bias",
    "teacher_softcap",
    "teacher_logit_scale",
)
OPTIONS = {
    "loss": (*_LOSS_OPTIONS, "probabilities"),
    "module": (*_LOSS_OPTIONS, "probabilities"),
    "head": (*_LOSS_OPTIONS, *_PROJECTION_OPTIONS),
    "log_probs": (*_LOGIT_OPTIONS, *_PROJECTION_OPTIONS, "entropy", "logsumexp"),
    "distillation": (*_LOGIT_OPTIONS, *_REDUCTION_OPTIONS, *_PROJECTION_OPTIONS, *_TEACHER_OPTIONS),
}
FUSED_FUNCTIONS = ("head", "log_probs", "distillation")
CHUNK_SIZE = 1024  # The value of the `chunk_size` option.
CHOICES = {
    "function": tuple(OPTIONS),
    "divergence": ("forward_kl", "reverse_kl", "jsd"),
    "dtype": tuple(DTYPES),
    "output": ("value", "grad"),
    "labels": ("int", "column", "float", "soft", "sparse"),
    "reduction": ("mean", "sum", "none"),
    "mode": ("jit", "vmap", "per_example", "eager", "step", "compile_only"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A call to measure. `str(case)` and `Case.parse` are inverses.

    Attributes:
        function: `cross_entropy` (loss), `CrossEntropyLoss` (module), `linear_cross_entropy`
            (head), `compute_log_probs` (log_probs) or `compute_distillation_loss` (distillation).
        shape: Of the logits, even where they are never stored.
        output: The loss alone (value), or with its gradient (grad).
        hidden: Hidden size of the projection, for a fused function or a training step.
        teacher_hidden: The teacher's hidden size; 0 means `hidden`.
        k: Indices per row, for sparse labels or log_probs; 0 means no K axis.
        ignored: Percentage of labels, scattered, that are `ignore_index`.
        labels: Integers, integers with a size-1 class axis, whole floats, distributions, or a
            `SparseLabel` with `k` entries.
        mode: vmap differentiates a batch of losses and per_example batches the gradient, both over
            the first axis; step trains a two-layer model; compile_only reports only memory.
        options: From `OPTIONS[function]`. mask is a boolean row mask; probabilities is
            `use_softmax=False`; num_classes makes 1% of the classes padding; precision is
            "highest"; entropy and logsumexp read those fields of `LogProbs`.
    """

    function: str
    shape: tuple[int, ...]
    dtype: str
    output: str = "grad"
    hidden: int = 0
    teacher_hidden: int = 0
    k: int = 0
    axis: int = -1
    ignored: int = 0
    labels: str = "int"
    divergence: str = "forward_kl"
    reduction: str = "mean"
    mode: str = "jit"
    options: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, line: str) -> Self:
        """Reads a line such as "head 8192x50257 bf16 grad hidden=768 ignored=50 z_loss"."""
        field_by_token = {token: field for field, tokens in CHOICES.items() for token in tokens}
        fields: dict[str, Any] = {"options": frozenset()}
        for token in line.split():
            name, _, number = token.partition("=")
            if name in ("hidden", "teacher_hidden", "k", "axis", "ignored"):
                fields[name] = int(number)
            elif token[0].isdigit():
                fields["shape"] = tuple(map(int, token.split("x")))
            elif token in field_by_token:
                fields[field_by_token[token]] = token
            elif any(token in options for options in OPTIONS.values()):
                fields["options"] |= {token}
            else:
                raise ValueError(f"unknown token {token!r} in the case {line!r}")
        case = cls(**fields)
        if unsupported := case.options - set(OPTIONS[case.function]):
            raise ValueError(f"{case.function} has no option {sorted(unsupported)}: {line!r}")
        if case.is_fused and not case.hidden:
            raise ValueError(f"{case.function} needs hidden=H: {line!r}")
        if case.labels == "sparse" and not case.k:
            raise ValueError(f"sparse needs k=K: {line!r}")
        return case

    def __str__(self) -> str:
        tokens = [self.function, "x".join(map(str, self.shape)), self.dtype, self.output]
        for field in dataclasses.fields(self)[4:-1]:
            if (value := getattr(self, field.name)) != field.default:
                tokens.append(value if isinstance(value, str) else f"{field.name}={value}")
        return " ".join(tokens + sorted(self.options))

    @property
    def has_gradient(self) -> bool:
        return self.output == "grad"

    @property
    def class_axis(self) -> int:
        """Counted from the end, so that it also holds inside `vmap`."""
        return self.axis % len(self.shape) - len(self.shape)

    @property
    def class_count(self) -> int:
        return self.shape[self.axis]

    @property
    def num_classes(self) -> int | None:
        """The class count without padding, or None without the option."""
        padding = max(1, self.class_count // 100)
        return self.class_count - padding if "num_classes" in self.options else None

    @property
    def is_fused(self) -> bool:
        return self.function in FUSED_FUNCTIONS

    @property
    def is_half_precision(self) -> bool:
        return self.dtype in ("bf16", "f16")

    @property
    def has_per_row_output(self) -> bool:
        return self.reduction == "none" or self.function == "log_probs"

    @property
    def precision(self) -> str | None:
        return "highest" if "precision" in self.options else None

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[: self.class_axis] + self.shape[self.axis :][1:]

    @property
    def logits_mb(self) -> float:
        return math.prod(self.shape) * int(self.dtype[-2:]) / 8e6

    @property
    def scalars(self) -> dict[str, float]:
        return {name: value for name, value in SCALARS.items() if name in self.options}
