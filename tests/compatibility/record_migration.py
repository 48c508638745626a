"""Run the Paddle or PyTorch calls in docs/migration.md and record their results.

Each needs only NumPy and its own framework:

    python tests/compatibility/record_migration.py Paddle
    python tests/compatibility/record_migration.py PyTorch
"""

import json
import re
import sys
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"
RECORDING = Path(__file__).with_name("migration_recorded.json")
DIFFERENTIATED = ("x", "p", "maps", "h", "table")
N, C, H = 4, 5, 3


def create_inputs():
    """Returns the arrays in the page. RandomState's stream is the same in every NumPy."""
    rng = np.random.RandomState(0)
    floats = {
        "x": 2 * rng.randn(N, C),
        "p": rng.dirichlet(np.ones(C), N),
        "t": rng.dirichlet(np.ones(C), N),
        "w": rng.uniform(0.5, 3, C),
        "maps": rng.randn(N, C, 1, 2),
        "h": rng.randn(N, H),
        "table": rng.randn(C, H),
        "X": [[2, 1, 0], [0, 1, 3]],
        "W": [1, 2, 4],
    }
    return {name: np.float32(value) for name, value in floats.items()} | {
        "y": np.int64([3, 0, 4, 1]),
        "padded": np.int64([3, -100, 4, 1]),
        "pixels": rng.randint(C, size=(N, 1, 2)).astype(np.int64),
        "mask": np.array([True, True, False, True]),
    }


def parse_table_rows(library):
    """Returns the cells of each table row with calls, in the section on `library`."""
    section = PAGE.read_text().split(f"\n## {library}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|") and "`" in line]
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


def get_differentiated_names(call):
    return [name for name in DIFFERENTIATED if re.search(rf"\b{name}\b", call)]


def record(library):
    if library == "Paddle":
        import paddle as framework

        def tensor(value, needs_grad):
            return framework.to_tensor(value, stop_gradient=not needs_grad)
    else:
        import torch as framework

        def tensor(value, needs_grad):
            return framework.tensor(value, requires_grad=needs_grad)

    results = {"version": framework.__version__}
    for row in parse_table_rows(library):
        call = row[1] if len(row) == 3 else row[0]
        scope = {
            name: tensor(value, name in DIFFERENTIATED) for name, value in create_inputs().items()
        }
        scope |= {framework.__name__: framework, "F": framework.nn.functional}
        loss = eval(call, scope)
        if get_differentiated_names(call):
            loss.sum().backward()
        grads = {name: scope[name].grad.numpy().tolist() for name in get_differentiated_names(call)}
        results[call] = {"loss": loss.detach().numpy().tolist(), **grads}
    return results


if __name__ == "__main__":
    if sys.argv[1:] not in (["Paddle"], ["PyTorch"]):
        sys.exit(__doc__)
    library = sys.argv[1]
    recorded = json.loads(RECORDING.read_text()) if RECORDING.exists() else {}
    recorded = {key: value for key, value in recorded.items() if not key.startswith(library)}
    recorded |= {f"{library}: {key}": value for key, value in record(library).items()}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(recorded.items())]
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
