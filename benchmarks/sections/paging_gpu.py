"""A video-sized step on a real GPU, with less and less room for its activations."""

import torch
from harness import MB

from memory_mode import paged_activations
from memory_mode.demo.transformer import Shape, Transformer, noise

SHAPE, TOKENS, DTYPE = Shape(3072, 3), 16384, torch.float16  # 1 GB of weights, 1.5 of activations
SHARES = (3 / 4, 1 / 2)


def step(model, x):
    """The output, and the seconds of a second call, which follows what the first one taught."""
    model(x)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    output = model(x)
    end.record()
    output = output.cpu()
    return output, start.elapsed_time(end) / 1000


@torch.inference_mode()
def run(report):
    with torch.device("cuda"):
        model = Transformer(SHAPE).to(DTYPE)
    x = noise(TOKENS, "cuda").to(DTYPE)
    model(x)  # so that the maths library has its workspace
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    want, unlimited = step(model, x)
    needed, rows = torch.cuda.max_memory_allocated() - before, []
    for share in SHARES:
        torch.cuda.reset_peak_memory_stats()
        with paged_activations(int(needed * share), "cuda") as paged:
            got, seconds = step(model, x)
        if not paged.inexact_operations:
            report.same_output(f"Paged, {share:.0%} of the room", torch.equal(got, want))
        rows.append(
            {
                "Budget, MB": f"{needed * share / MB:.0f}",
                "Peak, MB": f"{(torch.cuda.max_memory_allocated() - before) / MB:.0f}",
                "Step, x unlimited": f"{seconds / unlimited:.2f}",
                "Moved, MB": f"{paged.moved_bytes / 2 / MB:.0f}",
                "In pieces": ", ".join(paged.split_operations),
                "Largest difference": f"{(got - want).abs().max():g}",
            }
        )
    report.table(f"Paging {needed / MB:.0f} MB of activations, step of {unlimited:.2f} s", rows)
