"""Runs each example's quick form in a subprocess, and checks what it reports."""

import importlib.util
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NUMBER = r"(-?\d[\d.e+-]*|nan|inf)"


def require_modules(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}: install the `examples` extra")


def run_python(*arguments):
    # The examples do not inherit the test suite's JAX settings.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("JAX_", "XLA_"))}
    env |= {
        "JAX_PLATFORMS": "cpu",
        # These reduce CPU time: no LLVM optimization or module splitting, no spinning BLAS threads,
        # and no page faults from glibc unmapping large buffers between steps.
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**32),
    }
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def parse_reported_value(output, name):
    match = re.search(rf"{re.escape(name)}: {NUMBER}", output)
    assert match, f"no {name!r} in:\n{output}"
    return float(match[1])


def parse_step_losses(output):
    return [float(loss) for loss in re.findall(rf"step +\d+/\d+ +loss {NUMBER}", output)]


def run_quick_scripts(output_directory, *names):
    """Returns the scripts' outputs. One test makes one call, so xdist never repeats a run."""
    run_python("tests/examples/run_scripts.py", str(output_directory), *names)
    return [(output_directory / f"{name}.txt").read_text(encoding="utf-8") for name in names]


def parse_change(output, name):
    return parse_reported_value(output, f"{name} after") - parse_reported_value(
        output, f"{name} before"
    )


def test_image_examples(tmp_path, subtests):
    require_modules("flax", "haiku", "PIL", "sklearn")
    digits, segmentation = run_quick_scripts(tmp_path, "digits", "segmentation")
    with subtests.test("digits"):
        losses = parse_step_losses(digits)
        assert losses[-1] < losses[0] / 2
        assert parse_reported_value(digits, "held-out accuracy") > 0.93
        assert parse_reported_value(digits, "on the rare classes") > 0.8
    with subtests.test("segmentation"):
        losses = parse_step_losses(segmentation)
        assert losses[-1] < losses[0] / 4
        # Predicting the background everywhere scores under 0.1.
        assert parse_reported_value(segmentation, "held-out mean IoU") > 0.35


def test_language_model_examples(tmp_path, subtests):
    require_modules("flax", "huggingface_hub", "safetensors", "tokenizers", "tqdm")
    names = "finetune", "dpo", "grpo", "distill"
    finetune, dpo, grpo, distill = outputs = run_quick_scripts(tmp_path, *names)
    for name, output in zip(names, outputs, strict=True):
        with subtests.test(f"{name} matches the unfused formula"):
            expected = parse_reported_value(output, "unfused loss")
            assert parse_reported_value(output, "jax_ce loss") == pytest.approx(expected, abs=1e-4)
            assert parse_reported_value(output, "relative gradient difference") < 1e-4
            costs = re.findall(rf"time: {NUMBER} s  temporary memory: {NUMBER} MB", output)
            assert len(costs) == 2
            assert all(float(value) > 0 for cost in costs for value in cost)
            assert "training: 100%" in output
    with subtests.test("finetune"):
        expected = parse_reported_value(finetune, "transformers")
        assert parse_reported_value(finetune, "first loss") == pytest.approx(expected, abs=1e-4)
        # The sum over micro-batches equals the mean over the same batch.
        assert parse_reported_value(finetune, "jax_ce loss") == pytest.approx(expected, abs=1e-4)
        assert parse_change(finetune, "held-out loss") < -0.1
    with subtests.test("dpo"):
        # The policy starts equal to the reference, so every margin is 0.
        assert parse_reported_value(dpo, "jax_ce loss") == pytest.approx(math.log(2), abs=1e-4)
        assert parse_change(dpo, "held-out log-odds of the chosen summary") > 0
    with subtests.test("grpo"):
        # Two steps on 8 completions change the reward by less than its standard error.
        assert 0 < parse_reported_value(grpo, "held-out reward before") < 1
        assert 0 < parse_reported_value(grpo, "held-out reward after") < 1
    with subtests.test("distill"):
        assert parse_change(distill, "held-out KL") < -1


def test_sharded():
    output = run_python("examples/sharded.py", "--quick")
    before = parse_reported_value(output, "held-out loss before")
    assert before == pytest.approx(parse_reported_value(output, "on one device"), abs=1e-4)
    assert parse_reported_value(output, "largest relative difference in a gradient") < 1e-4
    assert "the kernel's gradient is float32[64,2048@vocab]" in output
    assert parse_reported_value(output, "held-out loss after") < before - 1.5


def test_notebook(tmp_path):
    require_modules("ipykernel", "matplotlib", "nbclient", "sklearn")
    import nbformat

    executed = tmp_path / "executed.ipynb"
    jupyter_execute = "from nbclient.cli import main; main()"
    run_python("-c", jupyter_execute, "examples/explore.ipynb", f"--output={executed}")
    results = [r for cell in nbformat.read(executed, 4).cells for r in cell.get("outputs", [])]
    assert sum("image/png" in result.get("data", {}) for result in results) == 4

    output = "".join(result.get("text", "") for result in results)
    assert (
        parse_reported_value(output, "at smoothing 0.3")
        < parse_reported_value(output, "at smoothing 0.0") - 0.2
    )
    assert (
        parse_reported_value(output, "recall, weighted")
        > parse_reported_value(output, "recall, unweighted") + 0.1
    )
    assert parse_reported_value(output, "the ensemble") < parse_reported_value(
        output, "the best member"
    )
    assert parse_reported_value(output, "the 20 largest gradients") >= 10
    assert parse_reported_value(output, "the closed form") < 1e-6
