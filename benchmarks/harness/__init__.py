"""What the sections share. Importing it makes this checkout and its test support importable."""

import runpy
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1]
CHECKOUT = BENCHMARKS.parent
MB = 1 << 20

sys.path.append(str(CHECKOUT / "tests"))
runpy.run_path(str(CHECKOUT / "__init__.py"))  # registers `memory_mode`, also in ComfyUI's Python
