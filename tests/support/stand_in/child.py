"""The other end of `process.run`: child.py MESSAGE TEST_FILE FUNCTION PYTESTS_FOLDER"""

import faulthandler
import importlib.util
import pickle
import runpy
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]


def main(message, file, name, pytests_folder):
    faulthandler.enable()
    sys.path[0] = str(TESTS)
    sys.path.append(pytests_folder)  # ComfyUI's Python has no pytest; last, so that its torch wins
    runpy.run_path(str(TESTS.parent / "__init__.py"))  # registers `memory_mode`
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    result = getattr(module, name)(*pickle.loads(Path(message).read_bytes()))
    Path(message).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
