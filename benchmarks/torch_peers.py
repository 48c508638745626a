"""The PyTorch contenders, on the same inputs as the JAX ones. Importing this needs PyTorch.

Each keeps its own rule for class weights with smoothing, which does the same work as ours.
"""

import functools
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks.case import Case
from benchmarks.inputs import IGNORE_INDEX, Arrays
from benchmarks.timing import Runner

Tensors = dict[str, torch.Tensor]
Recipe = Callable[[Case, Tensors], torch.Tensor]


def get_recipes(case: Case, on_gpu: bool) -> dict[str, Recipe]:
    """Returns every installed PyTorch contender that supports `case`."""
    supported_options = {"weight", "label_smoothing", "z_loss", "softcap", "frozen", "tied"}
    is_supported = (case.mode, case.reduction) == ("jit", "mean") and case.labels in ("int", "soft")
    if case.function not in ("loss", "module", "head"):
        return {}
    if not (is_supported and case.options <= supported_options) or (
        on_gpu and not torch.cuda.is_available()
    ):
        return {}
    is_flat = case.labels == "int" and len(case.shape) == 2 and case.class_axis == -1
    recipes: dict[str, Recipe] = {}
    if case.function != "head":
        recipes |= {"torch": _evaluate_eager, "torch_compile": _build_compiled_recipe()}
    elif is_flat and case.options <= {"frozen", "tied"}:
        recipes["torch_compile"] = _build_compiled_recipe()
        if hasattr(F, "linear_cross_entropy"):
            recipes["torch_chunked"] = _evaluate_chunked
        if on_gpu and importlib.util.find_spec("cut_cross_entropy"):
            # By default it drops small gradients, so its time depends on the data.
            recipes |= {
                "cce": _evaluate_cce,
                "cce_exact": functools.partial(_evaluate_cce, filter_eps=None),
            }
    if is_flat and on_gpu and importlib.util.find_spec("liger_kernel"):
        recipes["liger"] = _evaluate_liger
    return recipes


def build_runner(case: Case, recipe: Recipe, arrays: Arrays) -> Runner:
    """Binds a recipe to the arrays, each in the layout and dtype that PyTorch prefers."""
    tensors = {
        name: torch.from_dlpack(x) for name, x in arrays.items() if not name.startswith("aligned_")
    }
    on_gpu = tensors["label"].is_cuda
    if case.labels == "int":
        tensors["label"] = tensors["label"].long()
    if "kernel" in tensors and "tied" not in case.options:
        tensors["kernel"] = tensors["kernel"].T.contiguous()
    if recipe is _evaluate_liger and "logits" in tensors:  # It writes the gradient over its input.
        tensors["logits"] = tensors["logits"].clone()
    trained = ("logits", "hidden") if "frozen" in case.options else ("logits", "hidden", "kernel")
    leaves = [
        tensors[name].requires_grad_(case.has_gradient) for name in trained if name in tensors
    ]

    def call() -> tuple[torch.Tensor, ...]:
        loss = recipe(case, tensors)
        grads = torch.autograd.grad(loss, leaves) if case.has_gradient else ()
        return loss.detach(), *grads

    def measure_temp_mb() -> float:
        torch.cuda.reset_peak_memory_stats()
        _outputs = call()  # Referenced, so that they are not counted as temporary.
        return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6

    return Runner(
        call,
        wait=lambda _: torch.cuda.synchronize() if on_gpu else None,
        get_loss=lambda outputs: outputs[0].item(),
        measure_temp_mb=measure_temp_mb if on_gpu else None,
    )


def release_memory() -> None:
    """Returns cached memory to the device, for JAX to use."""
    torch.cuda.empty_cache()


def _evaluate_eager(case: Case, tensors: Tensors) -> torch.Tensor:
    """On a float32 upcast, as for optax."""
    compute_dtype = torch.float64 if case.dtype == "f64" else torch.float32
    logits = tensors["logits"] if "logits" in tensors else tensors["hidden"] @ tensors["kernel"].T
    x, label, scalars = logits.to(compute_dtype), tensors["label"], case.scalars
    x = x.movedim(case.axis, 1)
    if case.labels == "soft":
        label = label.to(compute_dtype).movedim(case.axis, 1)
    if cap := scalars.get("softcap"):
        x = cap * torch.tanh(x / cap)
    smoothing = scalars.get("label_smoothing", 0.0)
    loss = F.cross_entropy(x, label, tensors.get("weight"), label_smoothing=smoothing)
    if "z_loss" in scalars:
        squares = x.logsumexp(1).square()
        row_mask = torch.ones_like(squares) if case.labels == "soft" else label != IGNORE_INDEX
        loss = loss + scalars["z_loss"] * (squares * row_mask).sum() / row_mask.sum()
    return loss


def _build_compiled_recipe() -> Recipe:
    @functools.cache
    def compile_once() -> Recipe:
        torch.compiler.reset()  # Above the recompilation limit, it would silently run eagerly.
        return torch.compile(_evaluate_eager, fullgraph=True, dynamic=False)

    return lambda case, tensors: compile_once()(case, tensors)


def _evaluate_chunked(case: Case, tensors: Tensors) -> torch.Tensor:
    options = torch.nn.LinearCrossEntropyOptions()  # Without these it stores all the logits.
    return F.linear_cross_entropy(*_get_head_operands(tensors), options=options)


def _evaluate_cce(case: Case, tensors: Tensors, **options: None) -> torch.Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(*_get_head_operands(tensors), **options)


def _evaluate_liger(case: Case, tensors: Tensors) -> torch.Tensor:
    from liger_kernel.transformers import functional as liger

    weight, scalars = tensors.get("weight"), case.scalars
    options = {
        "label_smoothing": scalars.get("label_smoothing", 0.0),
        "lse_square_scale": scalars.get("z_loss", 0.0),
        "softcap": scalars.get("softcap"),
    }
    if case.function == "head":
        return liger.liger_fused_linear_cross_entropy(
            *_get_head_operands(tensors), ce_weight=weight, **options
        )
    return liger.liger_cross_entropy(tensors["logits"], tensors["label"], weight, **options)


def _get_head_operands(tensors: Tensors) -> tuple[torch.Tensor, ...]:
    return tensors["hidden"], tensors["kernel"], tensors["label"]
