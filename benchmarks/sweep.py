"""Random cases over every public function, option, dtype and transformation."""

import math
import random

from benchmarks.case import CHOICES, FUSED_FUNCTIONS, OPTIONS, Case


def draw_sweep_cases(cpu: bool, seed: int, cell_count: int) -> list[Case]:
    """Returns random cases. A larger `cell_count` extends the same sequence."""
    rng = random.Random(seed)
    return [_draw_cell(rng, max_logits=2**24 if cpu else 2**29) for _ in range(cell_count)]


def _draw_cell(rng: random.Random, max_logits: int) -> Case:
    def draw_choice(**weights: int) -> str:
        return rng.choices(list(weights), list(weights.values()))[0]

    def draw_size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))

    function = draw_choice(loss=4, module=1, head=2, log_probs=1, distillation=1)
    is_fused = function in FUSED_FUNCTIONS
    mode = draw_choice(jit=4, vmap=1, per_example=1, eager=1, step=1)
    labels = draw_choice(int=5, column=1, float=1, soft=2, sparse=2)
    if function in ("log_probs", "distillation"):
        labels = "int"
    divergence = rng.choice(CHOICES["divergence"]) if function == "distillation" else "forward_kl"
    is_mapped, has_projection = mode in ("vmap", "per_example"), is_fused or mode == "step"
    # A mean over one example would cancel its weights.
    reduction = "sum" if mode == "per_example" else rng.choice(CHOICES["reduction"])
    output = "grad" if mode in ("per_example", "step") else draw_choice(grad=2, value=1)

    candidates = [*OPTIONS[function], "ignored"]
    options = set(rng.sample(candidates, rng.choice([0, 1, 1, 1, 2, 3, len(candidates)])))
    if has_projection or options & {"z_loss", "softcap", "logit_scale", "temperature", "stats"}:
        options.discard("probabilities")
    if "sample_weight" in options:
        options.discard("mask")
    if function == "log_probs":
        reduction = "mean"  # The default: the function has no reduction.
        options |= {"entropy"} if rng.random() < 0.5 else set()
    if divergence != "jsd":
        options.discard("beta")
    if reduction != "mean":
        options.discard("normalizer")
    ignored = rng.choice([10, 50, 85]) if "ignored" in options and labels != "soft" else 0

    class_count = draw_size(2, 262144)
    hidden = draw_size(8, min(1024, max_logits // 8 // class_count)) if has_projection else 0
    teacher_hidden = rng.choice([0, 2 * hidden]) if function == "distillation" else 0
    has_k_axis = labels == "sparse" or (function == "log_probs" and rng.random() < 0.3)
    k = draw_size(1, min(64, class_count - 1)) if has_k_axis else 0
    cost_per_row = max(class_count, hidden) * max(1, (hidden + teacher_hidden) // 64)
    max_row_count = min(2**20, max(1, max_logits // cost_per_row))
    # The larger of two draws, or the cells would mainly measure dispatch.
    row_count = max(draw_size(1, max_row_count), draw_size(1, max_row_count))
    shape = [row_count]
    if is_mapped or rng.random() < 0.4:
        batch_size = draw_size(1, min(row_count, 8 if is_fused else row_count))
        shape = [batch_size, row_count // batch_size]
    axis = len(shape)
    if not has_projection and rng.random() < 0.4:
        axis = rng.randrange(1 if is_mapped else 0, len(shape))
    shape.insert(axis, class_count)
    return Case(
        function,
        tuple(shape),
        draw_choice(bf16=4, f32=4, f16=1, f64=1),
        output,
        hidden=hidden,
        teacher_hidden=teacher_hidden,
        k=k,
        divergence=divergence,
        axis=-1 if axis == len(shape) - 1 else axis,
        ignored=ignored,
        labels=labels,
        reduction=reduction,
        mode=mode,
        options=frozenset(options - {"ignored"}),
    )
