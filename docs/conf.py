"""Sphinx configuration. The source directory is the repository, so relative links work in both."""

from pathlib import Path

project = "jax_ce"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*"]
exclude_patterns = [".*", "site"]
html_theme = "furo"
html_title = project
html_copy_source = False
html_show_copyright = False

default_role = "code"  # Docstrings put code between single backticks, as Markdown does.
autodoc_typehints = "none"  # Shows each function's full signature instead of its overloads.
napoleon_use_ivar = True
myst_heading_anchors = 3

TABLE_OF_CONTENTS = """
```{toctree}
:hidden:

docs/semantics
docs/linear
docs/post-training
docs/sharding
docs/migration
docs/examples
docs/performance
docs/api
docs/internals
CHANGELOG
```
"""


def append_table_of_contents(app, document_name, source):
    """Keeps Sphinx directives out of README.md, which is also read as plain Markdown."""
    if document_name == root_doc:
        source[0] += TABLE_OF_CONTENTS


def write_index_page(app, exception):
    if exception is None and app.builder.name == "html":
        Path(app.outdir, f"{root_doc}.html").copy(Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", append_table_of_contents)
    app.connect("build-finished", write_index_page)
