"""The pytrees that pass between the layers, from the public functions down to a backend.

A row is one position of the axes other than the class axis. A per-row array has the shape of the
logits with size 1 along the class axis.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

Reduction = Literal["mean", "sum", "none"]
Implementation = Literal["log_softmax", "xla", "mosaic_gpu"]
Divergence = Literal["forward_kl", "reverse_kl", "jsd"]
AxisName = str | tuple[str, ...]
ArrayInput = ArrayLike | Sequence[Any]

# An array, or None where the job has no use for the field. In `Job.requested`, True or None.
OptionalArray = Array | Any


def static_field(**options: Any) -> Any:
    """Declares a dataclass field that is part of the pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **options)


def get_accumulation_dtype(arrays: Any) -> jnp.dtype:
    """Returns the dtype of all arithmetic on logits that are computed from a pytree of arrays."""
    has_float64 = any(array.dtype == jnp.float64 for array in jax.tree.leaves(arrays))
    return jnp.dtype("float64" if has_float64 else "float32")


class CrossEntropyStats(NamedTuple):
    """The statistics that `return_stats=True` adds to the loss.

    Every float field is differentiable, and under `jax.jit` an unread field costs nothing. The
    per-row fields have the label's shape for hard labels, and no class axis for soft labels. In
    an ignored row, or one whose `sample_weight` is 0, the float fields are 0.

    Attributes:
        logsumexp: Per row, of the scaled and capped logits; 0 with `use_softmax=False`.
        prediction: Per row, the first class with the largest logit; -1 in an ignored row.
        nll: Per row, the loss without smoothing, z-loss or weights.
        z_loss: The part of the loss that `z_loss` adds, reduced like the loss.
        total_weight: The sum of the row weights; with no weights, the count of rows not ignored.
        entropy: Per row, `-sum(exp(logp) * logp)`.
        label_rank: Per row, the count of classes whose logit is above the label's, so top-5
            accuracy is `label_rank < 5`; the class count in an ignored row. For soft labels, the
            label is the first class with the largest target.

    Examples:
        >>> import jax_ce
        >>> logits = [[2.0, 1.0, 0.0], [0.0, 1.0, 3.0]]
        >>> _, stats = jax_ce.cross_entropy(logits, [1, -100], return_stats=True)
        >>> print(stats.prediction, stats.label_rank)
        [ 0 -1] [1 3]
    """

    logsumexp: Array
    prediction: Array
    nll: Array
    z_loss: Array
    total_weight: Array
    entropy: Array
    label_rank: Array


class SparseLabel(NamedTuple):
    """A soft label with K entries per row, as for mixup or a teacher's top K classes.

    It equals the soft label made by adding each probability at its index, and costs about as much
    as a hard label. Both arrays have the shape of the logits with size K along the class axis.

    Attributes:
        indices: Class indices, which may repeat. An entry whose index is `ignore_index` is left
            out, and a row with no other entry is ignored.
        probabilities: The target at each index. They are differentiable, and need not sum to 1.

    Examples:
        >>> import jax_ce
        >>> label = jax_ce.SparseLabel(indices=[[0, 2]], probabilities=[[0.75, 0.25]])
        >>> print(f"{jax_ce.cross_entropy([[2.0, 1.0, 0.0]], label):.4f}")
        0.9076
    """

    indices: ArrayInput
    probabilities: ArrayInput


class LogProbs(NamedTuple):
    """The result of `compute_log_probs`. Every field is differentiable, and 0 in ignored rows.

    Attributes:
        log_probs: The log-probability at each index, in the shape of `label`.
        entropy: Per row, `-sum(exp(logp) * logp)`.
        logsumexp: Per row, of the scaled and capped logits.

    Examples:
        >>> import jax_ce
        >>> log_probs, entropy, _ = jax_ce.compute_log_probs([1.0], [[2.0, 1.0, 0.0]], 0)
        >>> print(f"{log_probs:.4f} {entropy:.4f}")
        -0.4076 0.8324
    """

    log_probs: Array
    entropy: Array
    logsumexp: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection:
    """The output layer: `logits = hidden @ weight_matrix + bias`, unless `is_transposed`.

    Under `vmap` both arrays gain leading example axes. These correspond to the leading axes of
    `hidden`, and have size 1 where the examples share the array. Gradients are per example.
    """

    weight_matrix: Array
    bias: Array | None
    chunk_size: int | None = static_field()
    precision: lax.PrecisionLike = static_field()  # With JAX's default already resolved.
    is_transposed: bool = static_field()  # Whether the matrix is `[C, H]`, like an embedding.
    saves_residuals_per_step: bool = static_field()  # Of a loop that is differentiated as a whole.

    @property
    def example_rank(self) -> int:
        return self.weight_matrix.ndim - 2

    @property
    def column_count(self) -> int:
        return self.weight_matrix.shape[-2 if self.is_transposed else -1]

    @property
    def hidden_size(self) -> int:
        return self.weight_matrix.shape[-1 if self.is_transposed else -2]

    def order_axes[Value](self, of_hidden: Value, of_classes: Value) -> tuple[Value, Value]:
        """Returns a value for H and one for C, in the order of the matrix's last two axes."""
        return (of_classes, of_hidden) if self.is_transposed else (of_hidden, of_classes)

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DistillationArguments:
    teacher_hidden: Array
    teacher_projection: Projection
    teacher_logit_scale: OptionalArray
    teacher_softcap: OptionalArray
    beta: OptionalArray  # Only for "jsd".
    label_weight: OptionalArray
    divergence: Divergence = static_field()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ValidatedArguments:
    """The arguments of a public function. An option that is off is None."""

    input: Array  # Logits, probabilities, or the input of `projection`.
    projection: Projection | None
    label: Array  # Soft labels, or class indices.
    weight: Array | None
    ignore_index: Array
    sample_weight: Array | None
    normalizer: Array | None
    label_smoothing: Array | None
    z_loss: Array | None
    logit_scale: Array | None
    softcap: Array | None
    temperature: Array | None
    sample_weight_shape: tuple[int, ...] = static_field()  # Broadcasts against a per-row array.
    axis: int = static_field()  # Negative, so that `vmap` does not move it.
    class_count: int = static_field()  # Over all devices, without padding.
    class_axis_name: AxisName | None = static_field()
    is_soft_label: bool = static_field()
    is_soft_label_inferred: bool = static_field()  # From its shape; it must then lie in [0, 1].
    use_softmax: bool = static_field()
    reduction: Reduction = static_field()
    return_stats: bool = static_field()
    implementation: Implementation | None = static_field()
    name: str | None = static_field()
    has_index_axis: bool = static_field(default=False)  # `label` has K indices along `axis`.
    label_probabilities: OptionalArray = None  # Those of a `SparseLabel`.
    distillation: DistillationArguments | None = None

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)


class LogitTransform(NamedTuple):
    """`z = scale * tanh(tanh_scale * x)`, with per-row factors. None skips its step."""

    scale: OptionalArray = None
    tanh_scale: OptionalArray = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Teacher:
    """The second model of the `divergence` term. Its logits are constants."""

    input: Array
    projection: Projection | None
    transform: LogitTransform
    inverse_temperature: OptionalArray  # Per row. It scales both models, in this term only.
    beta: OptionalArray  # Per row.
    divergence: Divergence = static_field()

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The operands of the differentiable operation."""

    input: Array  # Logits, probabilities, or the input of `projection`.
    projection: Projection | None
    transform: LogitTransform
    indices: OptionalArray  # The int32 classes of `log_probs`, K of them along `axis`.
    target: OptionalArray  # Soft labels, in the shape of the logits.
    rank_index: OptionalArray  # Per row, the int32 class of `label_rank`.
    row_mask: Array  # False in an ignored row, which may hold anything.
    has_nonzero_weight: Array  # Where this is false, a row that holds NaN or inf is ignored too.
    axis: int = static_field()
    class_count: int = static_field()
    class_axis_name: AxisName | None = static_field()
    use_softmax: bool = static_field()
    teacher: Teacher | None = None
    alignment_padding: int = static_field(default=0)  # Columns added to align the matmuls.
    first_column: OptionalArray = None  # The local index of a slice's first class.
    # Per-row arrays that are derived for the backends, on each device.
    class_limit: OptionalArray = None  # The local index at which padding starts.
    rank_logit: OptionalArray = None  # The untransformed logit at `rank_index`.

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of all arithmetic on the logits."""
        return get_accumulation_dtype((self.input, self.projection))

    @property
    def column_count(self) -> int:
        """The size of the class axis on this device, padding included."""
        if self.projection is None:
            return self.input.shape[self.axis]
        return self.projection.column_count

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)


class RowTerms(NamedTuple):
    """The per-row results of the differentiable operation. Every loss is linear in them.

    The same type holds their cotangents, and their weights in a loss.
    """

    log_probs: OptionalArray = None  # `logp` at `Rows.indices`.
    target_log_prob: OptionalArray = None  # sum(target * logp)
    mean_log_prob: OptionalArray = None
    logsumexp: OptionalArray = None
    squared_logsumexp: OptionalArray = None
    entropy: OptionalArray = None
    divergence: OptionalArray = None  # From `Rows.teacher`.
    prediction: OptionalArray = None
    label_rank: OptionalArray = None


class RowSums(NamedTuple):
    """The reductions over classes from which the terms and the gradient follow.

    With `u = tanh(tanh_scale * x)` or `x`, they are in `shifted = u - shift` and
    `exps = exp(scale * shifted)`. The shift stays a separate number, as a large offset in the
    logits would absorb the other sums. A subset of the fields is the backward pass's residuals.
    """

    row_max: OptionalArray = None  # max(x)
    shift: OptionalArray = None  # `u` at `row_max`.
    exp_sum: OptionalArray = None  # sum(exps)
    entropy_sum: OptionalArray = None  # sum(exps * shifted)
    target_sum: OptionalArray = None  # sum(target * shifted)
    target_mass: OptionalArray = None  # sum(target)
    uniform_sum: OptionalArray = None  # sum(shifted / class_count)
    uniform_mass: OptionalArray = None  # sum(1 / class_count)
    label_logits: OptionalArray = None  # `x` at `Rows.indices`.
    prediction: OptionalArray = None
    label_rank: OptionalArray = None


class Gradients(NamedTuple):
    """The gradients of the float arrays in `Rows`. They are 0 in rows whose cotangents are 0."""

    input: OptionalArray = None
    target: OptionalArray = None
    scale: OptionalArray = None
    tanh_scale: OptionalArray = None
    weight_matrix: OptionalArray = None
    bias: OptionalArray = None
    inverse_temperature: OptionalArray = None
    beta: OptionalArray = None


class Outputs(NamedTuple):
    """What a backend returns. It may return more than was requested."""

    terms: RowTerms = RowTerms()
    sums: RowSums = RowSums()
    gradients: Gradients = Gradients()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """One call of a backend: a forward pass, a backward pass, or both fused."""

    rows: Rows
    requested: Outputs = static_field()
    cotangents: RowTerms = RowTerms()  # Needed for gradients.
    residuals: RowSums = RowSums()  # From an earlier forward pass, if there was one.

    @property
    def has_residuals(self) -> bool:
        return self.residuals.row_max is not None

    @property
    def needs_gradients(self) -> bool:
        return any(self.requested.gradients)

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def replace_rows(self, **fields: Any) -> Self:
        return self.replace(rows=self.rows.replace(**fields))


def map_arrays[Tree](
    tree: Tree,
    on_row_array: Callable[[Any], Any] = lambda array: array,
    on_projection: Callable[[Projection], Any] = lambda projection: projection,
) -> Tree:
    """Maps the arrays of a pytree that have rows, and separately its projections."""

    def apply(node: Any) -> Any:
        return on_projection(node) if isinstance(node, Projection) else on_row_array(node)

    return jax.tree.map(apply, tree, is_leaf=lambda node: isinstance(node, Projection))


def get_projections(tree: Any) -> list[Projection]:
    projections: list[Projection] = []
    map_arrays(tree, on_projection=projections.append)
    return projections


def replace_projections[Tree](tree: Tree, projections: Iterable[Projection]) -> Tree:
    remaining = iter(projections)
    return map_arrays(tree, on_projection=lambda _: next(remaining))


def get_teacher_rows(rows: Rows) -> Rows:
    """Returns the rows with the teacher in place of the student."""
    assert rows.teacher is not None
    teacher = rows.teacher
    return rows.replace(
        input=teacher.input,
        projection=teacher.projection,
        transform=teacher.transform,
        teacher=None,
    )


def get_projection(rows: Rows) -> Projection:
    assert rows.projection is not None
    return rows.projection


def get_differentiable_arrays(rows: Rows) -> Gradients:
    arrays = Gradients(rows.input, rows.target, *rows.transform)
    if rows.teacher is not None:
        arrays = arrays._replace(
            inverse_temperature=rows.teacher.inverse_temperature, beta=rows.teacher.beta
        )
    if rows.projection is None:
        return arrays
    return arrays._replace(weight_matrix=rows.projection.weight_matrix, bias=rows.projection.bias)


def replace_differentiable_arrays(rows: Rows, arrays: Gradients) -> Rows:
    """Returns `rows` with those of the arrays that are not None."""
    pairs = zip(arrays, get_differentiable_arrays(rows), strict=True)
    new = Gradients._make(old if array is None else array for array, old in pairs)
    return rows.replace(
        input=new.input,
        target=new.target,
        transform=LogitTransform(new.scale, new.tanh_scale),
        teacher=rows.teacher
        and rows.teacher.replace(inverse_temperature=new.inverse_temperature, beta=new.beta),
        projection=rows.projection
        and rows.projection.replace(weight_matrix=new.weight_matrix, bias=new.bias),
    )


def get_flags[Tree](tree: Tree) -> Tree:
    """Returns True in place of each array."""
    return jax.tree.map(lambda _: True, tree)


def merge_flags[Fields: (RowTerms, RowSums)](first: Fields, *others: Fields) -> Fields:
    return type(first)._make(any(flags) or None for flags in zip(first, *others, strict=True))


def select_fields[Tree](flags: Any, tree: Tree) -> Tree:
    """Returns `tree` with None in each field whose flag is None."""
    return jax.tree.map(
        lambda flag, value: flag and value, flags, tree, is_leaf=lambda x: x is None
    )


def has_static_shape(tree: Any) -> bool:
    """Returns False if `jax.export` has made the size of any array symbolic."""
    return all(isinstance(size, int) for array in jax.tree.leaves(tree) for size in array.shape)


class LoweringContext(NamedTuple):
    """Where a backend's code will run."""

    platform: str | None  # Such as "cpu" or "cuda". None if the code must suit any.
    partition_count: int = 1  # Over how many devices XLA's partitioner may shard the arrays.
    is_exported: bool = False
    gradient_dtype: jnp.dtype | None = None  # Of the logits' or the weight matrix's gradient.

    @property
    def is_unpartitioned(self) -> bool:
        return self.partition_count == 1


class Backend(Protocol):
    """Computes at least the outputs that `job` requests. Masked rows' terms may be anything."""

    def __call__(self, job: Job, context: LoweringContext, /) -> Outputs: ...
