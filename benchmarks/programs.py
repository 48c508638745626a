"""Builds each JAX contender's program: its recipe under the case's transformations."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import floors, jax_ce_recipes, peer_recipes
from benchmarks.case import Case
from benchmarks.inputs import PER_ROW_INPUTS, Arrays
from benchmarks.objectives import Loss

Recipe = Callable[[Case, Arrays], Loss]
Program = Callable[[Arrays], Any]
MAX_ONE_HOT_INDICES = 8  # Above this K, K one-hot targets cost more than one gather.


def build_programs(case: Case) -> dict[str, Program]:
    """Returns every JAX contender that supports `case`. The first leaf of a result is the loss."""
    optax_recipe, jax_ce_recipe = peer_recipes.evaluate_optax, jax_ce_recipes.evaluate_jax_ce
    # The peers come first, so that their compilation overlaps the lowering of jax_ce.
    recipes: dict[str, Recipe] = {"optax": optax_recipe}
    reads_label = case.function != "distillation" or "label_weight" in case.options
    if reads_label and case.labels != "soft" and case.k <= MAX_ONE_HOT_INDICES:
        recipes["optax_one_hot"] = functools.partial(optax_recipe, one_hot=True)
    if case.is_half_precision:
        recipes["optax_raw"] = functools.partial(optax_recipe, rounding="forward")
        if case.is_fused and case.has_gradient:
            recipes["optax_half_vjp"] = functools.partial(optax_recipe, rounding="backward")
    is_plain_head = case.function == "head" and case.labels == "int" and case.options <= {"frozen"}
    if is_plain_head and importlib.util.find_spec("tokamax"):
        recipes["tokamax"] = peer_recipes.evaluate_tokamax
    recipes["jax_ce"] = jax_ce_recipe
    recipes["jax_ce_xla"] = functools.partial(jax_ce_recipe, implementation="xla")
    if (
        jax.default_backend() == "gpu"
        and case.dtype != "f64"
        and "probabilities" not in case.options
    ):
        recipes["jax_ce_kernel"] = functools.partial(jax_ce_recipe, implementation="mosaic_gpu")
    programs = {name: _transform_recipe(case, recipe) for name, recipe in recipes.items()}
    return {"floor": functools.partial(floors.evaluate_floor, case)} | programs


def _transform_recipe(case: Case, recipe: Recipe) -> Program:
    """Wraps `recipe` in the case's gradient, `vmap` or training step."""
    trained = {"logits", "kernel", "bias", "layer" if case.mode == "step" else "hidden"}
    if "frozen" in case.options:
        trained.remove("kernel")

    def compute_objective(parameters: Arrays, data: Arrays) -> Loss:
        arrays = parameters | data
        if case.mode == "step":
            arrays["hidden"] = jax.nn.gelu(arrays["hidden"] @ arrays["layer"])
        loss, stats = recipe(case, arrays)
        if case.has_gradient and case.has_per_row_output:
            loss = jnp.vdot(loss, arrays["cotangent"])
        return loss, stats

    def map_examples(function: Callable[[Arrays, Arrays], Any], *trees: Arrays) -> Any:
        axes = [{name: 0 if name in PER_ROW_INPUTS else None for name in tree} for tree in trees]
        return jax.vmap(function, axes)(*trees)

    def compute_batch_objective(parameters: Arrays, data: Arrays) -> Loss:
        losses, stats = map_examples(compute_objective, parameters, data)
        return losses.sum() if case.has_gradient else losses, stats

    def run_program(arrays: Arrays) -> Any:
        parameters = {name: x for name, x in arrays.items() if name in trained}
        data = {name: x for name, x in arrays.items() if name not in trained}
        function: Any = compute_batch_objective if case.mode == "vmap" else compute_objective
        if case.has_gradient:
            function = jax.value_and_grad(function, has_aux=True)
        if case.mode == "per_example":
            return map_examples(function, parameters, data)
        if case.mode == "step" and case.has_gradient:
            loss, grads = function(parameters, data)
            return loss, jax.tree.map(lambda p, g: p - 0.1 * g, parameters, grads)
        return function(parameters, data)

    return run_program
