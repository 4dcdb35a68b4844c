"""Step time on the simulated device's virtual clock, against max(compute, transfer)."""

import sys
import tempfile
from pathlib import Path

import torch

import memory_mode
from memory_mode.demo.transformer import Shape, noise, skeleton, write_checkpoint

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import simulated

SHAPE, TOKENS, LINK_RATE = Shape(width=256, depth=30), 64, 1e9


def step_seconds(machine, model, inputs, flop_rate, steps=4):
    """The mean of steps that follow each other, with the host reading each result."""
    machine.reset(link_rate=LINK_RATE, flop_rate=flop_rate)
    times = []
    for _ in range(2 + steps):
        output = model(inputs).cpu()
        times.append(machine.now())
    assert not machine.races, machine.races
    return (times[-1] - times[1]) / steps, output


@torch.inference_mode()
def main():
    machine = simulated.install()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        write_checkpoint(SHAPE, path, torch.float32)
        inputs, model = noise(TOKENS, "sim"), skeleton(SHAPE)
        handle = memory_mode.manage(model, mode="resident", source=path)
        flops, reference = step_seconds(machine, model, inputs, flop_rate=1.0, steps=1)
        total = handle.stats()["total_bytes"]
        handle.remove()
        print("mode    fits  compute/transfer  step/limit  output")
        for mode, share in (("stream", 0.5), ("stream", 0.25), ("disk", 0.5), ("layer", 0)):
            budget = int(total * share)
            transfer = (total - budget) / LINK_RATE
            model = skeleton(SHAPE)
            handle = memory_mode.manage(model, mode=mode, vram_budget=budget or "auto", source=path)
            for ratio in (0.25, 0.8, 1.0, 1.25, 2.0):
                seconds, output = step_seconds(machine, model, inputs, flops / (ratio * transfer))
                limit = transfer * max(ratio, 1)
                verdict = "identical" if torch.equal(output, reference) else "DIFFERENT"
                print(
                    f"{mode:<7} {share:>4.0%}  {ratio:>16.2f}  {seconds / limit:>10.3f}  {verdict}"
                )
            handle.remove()


if __name__ == "__main__":
    main()
