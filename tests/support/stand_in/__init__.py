"""The CUDA stand-in: torch's real CUDA code on a runtime that does no work, with no GPU.

Allocators, streams, events and pinning are torch's own. Bytes, calls and host time are real, and
values mean nothing: whatever is read from the device is zero. Events measure a virtual clock, on
which uploads move 12 GB/s (half that from pageable memory) and matrix products run at 50 TFLOPS.
Under ComfyUI, comfy-kitchen's CUDA backend is on, and its kernels do nothing and take no time.
It has no cuDNN, Triton or CUDA graphs, sees no races, and its pool does not fragment.

The runtime must be preloaded, so it needs a process of its own:

    run(function, card=Card(...))                    a function of the library's tests
    Server(..., device="stand-in", card=Card(...))   ComfyUI; see `prompts` and `checkpoints`

Inside that process, `machine` has the figures and the settings.
"""

from .process import Card, environment, find_python, run, why_unavailable

__all__ = ["Card", "environment", "find_python", "run", "why_unavailable"]
