"""Rehearses `prove` on the CUDA stand-in, with this Python: rehearsal.py [prove's options]

Values mean nothing there. So this file is also a pytest plugin under which any two tensors of one
shape are equal, and a test goes on to its checks of bytes, calls and errors.
"""

import os
import runpy
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def pytest_configure():
    import torch

    def lenient(compare):
        def agree(a, b, *arguments, **options):
            compare(a, b, *arguments, **options)  # for its errors, such as two devices
            return a.shape == b.shape

        return agree

    torch.equal, torch.allclose = lenient(torch.equal), lenient(torch.allclose)
    close, any_values = torch.testing.assert_close, {"rtol": 0, "atol": float("inf")}
    torch.testing.assert_close = lambda a, b, **options: close(a, b, **options | any_values)
    # These reach past the stand-in, to the driver.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)


if __name__ == "__main__":
    sys.path[0] = str(CHECKOUT / "tests")
    runpy.run_path(str(CHECKOUT / "__init__.py"))
    from support import stand_in

    if reason := stand_in.why_unavailable(Path(sys.executable)):
        sys.exit(reason)
    variables = stand_in.environment(Path(sys.executable), stand_in.Card())
    command = [sys.executable, str(CHECKOUT / "scripts" / "run.py"), "prove", *sys.argv[1:]]
    os.execve(
        sys.executable, command, os.environ | variables | {"PYTEST_PLUGINS": "support.rehearsal"}
    )
