"""What importing the package loads, and the direction of its own imports."""

import ast
import pathlib
import subprocess
import sys
from importlib import resources

import jax_ce

PROBE = """
import sys
import jax
before = set(sys.modules)
import jax_ce
print(*set(sys.modules) - before)
# This raises if the import has started a backend.
jax.config.update("jax_num_cpu_devices", 2)
"""


def test_import_loads_no_gpu_module_and_starts_no_backend():
    probe = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    assert probe.returncode == 0, probe.stderr
    loaded = probe.stdout.split()
    assert "jax_ce" in loaded
    forbidden = (
        "experimental.pallas",
        "experimental.mosaic",
        "triton",
        "optax",
        "flax",
        "haiku",
        "torch",
    )
    assert [name for name in loaded if any(word in name for word in forbidden)] == []


def test_public_names_are_documented():
    names = {"LogProbs", "SparseLabel", "compute_distillation_loss", "compute_log_probs"}
    names |= {"CrossEntropyLoss", "CrossEntropyStats", "cross_entropy", "linear_cross_entropy"}
    assert set(jax_ce.__all__) == names | {"Divergence", "Implementation", "Reduction"}
    assert all(getattr(jax_ce, name).__doc__ for name in names)


LAYERS = [
    "__init__",
    "_api",
    "_validation",
    "_weighting",
    "_autodiff",
    "_primitive",
    "_selection",
    "_linear",
    "_rowwise",
    "_sharding",
    "_class_axis",
    "_fused_reduction",
    "_mosaic_math",
    "_formulas",
    "_jax_internals",
    "_types",
]


def iterate_imports():
    """Yields each file's layer with the dotted name of each thing that it imports."""
    root = pathlib.Path(jax_ce.__file__).parent
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, prefix + alias.name) for alias in node.names)


def test_imports_point_down_the_layers():
    pairs = {
        (layer, name.split(".")[1])
        for layer, name in iterate_imports()
        if name.startswith("jax_ce.")
    }
    assert len(pairs) > len(LAYERS)
    assert [pair for pair in pairs if LAYERS.index(pair[0]) > LAYERS.index(pair[1])] == []


def test_unstable_jax_modules_are_imported_in_one_file():
    unstable = ("jax._src", "jax.extend", "jax.interpreters", "jaxlib")
    assert {layer for layer, name in iterate_imports() if name.startswith(unstable)} == {
        "_jax_internals"
    }


def test_is_marked_as_typed():
    assert (resources.files(jax_ce) / "py.typed").is_file()
