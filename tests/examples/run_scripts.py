"""Runs example scripts with `--quick` in one process, which shares imports and the model.

Usage: `python run_scripts.py OUTPUT_DIRECTORY NAME...`. Writes each script's output to NAME.txt.
"""

import contextlib
import runpy
import sys
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"

if __name__ == "__main__":
    output_directory, *names = sys.argv[1:]
    sys.path.insert(0, str(EXAMPLES_DIRECTORY))
    for name in names:
        sys.argv = [str(EXAMPLES_DIRECTORY / f"{name}.py"), "--quick"]
        with (
            Path(output_directory, f"{name}.txt").open("w", encoding="utf-8") as output,
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            runpy.run_path(sys.argv[0], run_name="__main__")
