"""Output error of eight-bit storage on a trained model, and the speed of decoding fp8 on a CPU."""

import copy
import statistics
import timeit

import torch
import transformers

import memory_mode
from memory_mode.backend.weights.quantizing import Quantized
from memory_mode.backend.weights.sources import Layout

MODEL = "google/flan-t5-base"
PROMPTS = [
    "A red fox asleep in tall grass at dawn, shallow depth of field.",
    "An isometric drawing of a small harbour town, with fishing boats and a lighthouse.",
    "Portrait of an old clockmaker at his bench, lit by a single window.",
    "A slow aerial shot over snowy mountains as clouds pour through a pass.",
]


def output_errors():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    reference = transformers.T5EncoderModel.from_pretrained(MODEL).eval()

    def encode(model):
        batches = (tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS)
        return torch.cat([model(**batch).last_hidden_state[0] for batch in batches])

    want = encode(reference)
    print(f"| Storage | Relative output error, {MODEL} encoder |\n|---|---|")
    for storage in ("int8", "fp8"):
        model = copy.deepcopy(reference)
        memory_mode.manage(model, storage=storage, device="cpu")
        print(f"| `{storage}` | {(encode(model) - want).norm() / want.norm():.2%} |")


def decoding_speed():
    weight = torch.randn(3072, 4096)
    form = Quantized(torch.float8_e4m3fn, Layout.of(weight))
    codes, scales = form.encode(weight)
    ways = {
        "`Tensor.to`": lambda: codes.to(torch.float32),
        "`Tensor.copy_` into a reused buffer": lambda: weight.copy_(codes),
        "Ours, scales included": lambda: form.decode_into(weight, codes, scales),
    }
    rounds = [[timeit.timeit(way, number=1) for way in ways.values()] for _ in range(15)]
    print("\n| fp8 to fp32, 3072 x 4096, one thread | ms: median (range) |\n|---|---|")
    for name, times in zip(ways, zip(*rounds, strict=True), strict=True):
        median, low, high = (1e3 * f(times) for f in (statistics.median, min, max))
        print(f"| {name} | {median:.1f} ({low:.1f} to {high:.1f}) |")


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    output_errors()
    decoding_speed()


if __name__ == "__main__":
    main()
