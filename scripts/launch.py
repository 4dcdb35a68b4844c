"""As `python -m MODULE`, from a checkout that is not installed and whose folder has any name.

PYTHONPATH could not do it: the Python of ComfyUI's Windows portable build ignores that.
"""

import runpy
import sys
from pathlib import Path

# Outside the guard, since multiprocessing runs this file again in each process that it spawns.
runpy.run_path(str(Path(__file__).resolve().parents[1] / "__init__.py"))  # makes `memory_mode`

if __name__ == "__main__":
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
