"""The cases of each suite, sized for a CPU or for an 80 GB accelerator."""

import itertools
import random

from benchmarks.case import Case
from benchmarks.sweep import draw_sweep_cases

ALL_OPTIONS = "ignored=10 weight label_smoothing z_loss softcap"
MAX_UNFUSED_LOGITS = 2_500_000_000  # 10 GB in float32; optax holds up to three such arrays.
ACCURATE_OPTAX = ("optax", "optax_one_hot", "optax_half_vjp")
_IMPLEMENTATIONS = ("jax_ce_xla", "jax_ce_kernel")
_BASELINES = ("floor", *ACCURATE_OPTAX, "optax_raw")
CONTENDERS = {
    "loss": (
        "jax_ce",
        *_IMPLEMENTATIONS,
        "floor",
        "optax",
        "optax_one_hot",
        "optax_raw",
        "torch",
        "torch_compile",
        "liger",
    ),
    "head": (
        "jax_ce",
        *_IMPLEMENTATIONS,
        *_BASELINES,
        "tokamax",
        "torch_compile",
        "torch_chunked",
        "liger",
        "cce",
        "cce_exact",
    ),
    "random_heads": ("jax_ce", *_BASELINES, "torch_compile"),
    "post_training": ("jax_ce", *_BASELINES),
    "sweep": ("jax_ce", "floor", *ACCURATE_OPTAX),
    "scaling": ("jax_ce", "floor", "optax"),
}
CONTENDER_NAMES = tuple(dict.fromkeys(itertools.chain(*CONTENDERS.values())))


def list_loss_cases(cpu: bool) -> list[Case]:
    def format_shape(classes: int) -> str:
        # Large enough that logits and gradient together overflow the caches.
        rows = 20_000_000 // classes if cpu else 8192 if classes < 200_000 else 4096
        return f"{rows}x{classes}"

    sizes = (32000, 50257, 100003, 128256, 151936, 262144)  # 100003 is prime.
    images = ("8x19x256x256", "2x150x256x256") if cpu else ("8x19x512x1024", "8x150x256x512")
    variants = (
        "label_smoothing",
        "label_smoothing z_loss softcap",
        ALL_OPTIONS,
        "soft",
        "ignored=50",
        "none",
    )
    lines = [
        *(f"{format_shape(classes)} {dtype}" for dtype in ("bf16", "f32") for classes in sizes),
        *(f"{format_shape(128256)} bf16 {variant}" for variant in variants),
        f"{format_shape(32000)} f32 label_smoothing",
        f"{format_shape(128256)} f16",
        *(f"{image} {dtype} axis=1" for image in images for dtype in ("bf16", "f32")),
        *(f"{4096 if cpu else 65536}x{classes} bf16" for classes in (1000, 4096)),
        *(f"{4096 if cpu else 65536}x{classes} f32" for classes in (10, 100, 1000)),
        "32x10 f32",
        "4x32000 bf16",
    ]
    return [Case.parse(f"loss {line} {output}") for output in ("grad", "value") for line in lines]


def list_head_cases(cpu: bool) -> list[Case]:
    if cpu:
        base, memory_case = "2048x32000 f32 hidden=256", "x32000 f32 hidden=256"
        others = ["2048x32000 bf16 hidden=256", "1024x50257 f32 hidden=384"]
    else:
        base, memory_case = "16384x128256 bf16 hidden=4096 tied", "x50257 bf16 hidden=768 tied"
        others = [
            "32768x50257 bf16 hidden=768 tied",
            "16384x151936 bf16 hidden=1024 tied",
            "8192x256000 bf16 hidden=2304 tied",
        ]
    variants = ("", "value", "ignored=50") if not cpu else ("",)
    lines = [
        *(f"{line} {variant}" for variant in variants for line in (base, *others)),
        *(f"{base} {variant}" for variant in ("ignored=50",) * cpu + ("ignored=85", ALL_OPTIONS)),
        *(f"{tokens}{memory_case} compile_only" for tokens in (16384, 163840)),
    ]
    return [Case.parse(f"head {line}") for line in lines]


def list_scaling_cases(cpu: bool) -> list[Case]:
    """Returns each base case, then the same with ten times the rows and ten times the classes."""
    # The base case overflows the caches, and its buffers need fresh pages, as the others' do.
    rows, hidden = (1000, 64) if cpu else (4096, 1024)
    projection = f"{'f32' if cpu else 'bf16'} hidden={hidden}"
    fused = (f"{name} {projection}" for name in ("head", "log_probs entropy", "distillation"))
    return [
        Case.parse(f"{kind} {shape}")
        for kind in ("loss bf16", "loss f32", "loss bf16 sparse k=2", *fused)
        for shape in (f"{rows}x20000", f"{10 * rows}x20000", f"{rows}x200000")
    ]


def list_random_head_cases(cpu: bool, seed: int) -> list[Case]:
    """Returns four language model heads, drawn from `seed`."""
    rng = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < 4:
        row_count = rng.randint(256, 2048) if cpu else rng.randint(4096, 32768)
        hidden = 128 * (rng.randint(1, 3) if cpu else rng.randint(6, 32))
        class_count = rng.randint(32_000, 65_536 if cpu else 262_144)
        options = frozenset(rng.choice([(), ("tied",)]))
        if row_count * class_count <= MAX_UNFUSED_LOGITS:
            shape, dtype = (row_count, class_count), "f32" if cpu else "bf16"
            cases.append(Case("head", shape, dtype, hidden=hidden, options=options))
    return cases


def list_post_training_cases(cpu: bool) -> list[Case]:
    """Returns log-probability, distillation and sparse-label cases, with hard-label baselines."""
    if cpu:
        logits, teacher = "625x32000 bf16", "teacher_hidden=512"
        head, large_head = "1024x32000 f32 hidden=256", "65536x32000 bf16 hidden=256"
    else:
        logits, teacher = "8192x128256 bf16", "teacher_hidden=4096"
        head, large_head = (f"{rows}x128256 bf16 hidden=2048 tied" for rows in (8192, 65536))
    labels = ("", "sparse k=2", "sparse k=64")
    outputs = ("value entropy", "grad entropy")
    log_probs = (
        *outputs,
        "value",
        "grad",
        "grad frozen",
        "grad k=8",
        "grad entropy temperature ignored=50",
    )
    distillation = ("", "reverse_kl", "jsd", "label_weight temperature", teacher)
    lines = [
        *(f"log_probs {head} {variant}" for variant in log_probs),
        *(f"distillation {head} {variant}" for variant in distillation),
        *(f"head {head} {variant}" for variant in labels),
        *(f"loss {logits} {variant}" for variant in labels),
        *(f"log_probs {large_head} {variant} compile_only" for variant in outputs),
        f"distillation {large_head} compile_only",
        *(f"head {large_head} {variant} compile_only" for variant in labels),
    ]
    return [Case.parse(line) for line in lines]


def list_cases(suite: str, cpu: bool, seed: int, cell_count: int) -> list[Case]:
    """Returns the cases of `suite`, a key of `CONTENDERS`."""
    if suite == "sweep":
        return draw_sweep_cases(cpu, seed, cell_count)
    if suite == "random_heads":
        return list_random_head_cases(cpu, seed)
    return {
        "loss": list_loss_cases,
        "head": list_head_cases,
        "post_training": list_post_training_cases,
        "scaling": list_scaling_cases,
    }[suite](cpu)


def list_default_contenders(suite: str, cpu: bool) -> list[str]:
    """Omits torch.compile on a CPU, and the named implementations of the head on an accelerator."""
    omitted = ("torch_compile",) if cpu else _IMPLEMENTATIONS if suite == "head" else ()
    return [name for name in CONTENDERS[suite] if name not in omitted]
