"""Runs the Python code blocks of the README and the manual. A page's blocks share one namespace."""

import re
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_ce

pytestmark = pytest.mark.unoptimized

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if CODE_BLOCK.search(page.read_text(encoding="utf-8"))
]


def run_code_blocks(page):
    """Returns the page's namespace. Tracebacks show the page's own line numbers."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    # Readers have JAX's default promotion rules, not the strict ones of conftest.py.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for block in CODE_BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
            exec(compile(source, str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page):
    if page.name == "sharding.md" and jax.device_count() < 4:
        pytest.skip("The page's mesh needs 4 devices.")
    namespace = run_code_blocks(page)
    for array in jax.tree.leaves([namespace.get("loss"), namespace.get("gradients")]):
        assert np.isfinite(array).all()


def test_pages_with_code_are_found():
    expected = {"README.md", "semantics.md", "linear.md", "sharding.md", "post-training.md"}
    assert expected <= {page.name for page in PAGES}


def test_api_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.rst").read_text(encoding="utf-8")
    assert set(re.findall(r"\.\. (?:auto\w+|type):: (\w+)", reference)) == set(jax_ce.__all__)
