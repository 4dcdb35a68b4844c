"""Each of our parsers either understands damaged input or refuses it with our own error."""

import json
import random
from collections import Counter

import pytest
import torch
from torch import nn

import memory_mode
from memory_mode import CheckpointError, PolicyError
from memory_mode.backend.api import shim_format
from memory_mode.backend.hardware.container import Container
from memory_mode.backend.monitor.settings import Settings
from memory_mode.backend.monitor.settings_file import SettingsFile
from memory_mode.backend.planning.sizes import GB, format_size, parse_budget
from memory_mode.backend.weights.formats.safetensors import open_sources
from support.files import by_safetensors, by_us, packed, raw
from support.fuzzing import TIMES, mutations

TENSORS = {"a": ("F16", [3], b"123456"), "b": ("F32", [2, 1], b"abcdefgh"), "c": ("I8", [0], b"")}
GOOD = packed(TENSORS | {"d": ("U8", [], b"!")}, {"made": "here"})


def write(path, content):
    path.unlink(missing_ok=True)  # ext4 waits for the disk when a file is rewritten in place
    path.write_bytes(content)


def attempt(function, *arguments, refusal=CheckpointError):
    try:
        return function(*arguments)
    except refusal:
        return None


def with_mutated_headers(content, count):
    end = 8 + int.from_bytes(content[:8], "little")
    sound = json.dumps(json.loads(content[8:end]), sort_keys=True)  # the library's order varies
    for header in mutations([sound.encode()], count):
        yield len(header).to_bytes(8, "little") + header + content[end:]
    yield from mutations([raw(sound, content[end:])], count // 4)


def test_a_header_means_to_us_what_it_means_to_safetensors(tmp_path):
    """We may accept more: ComfyUI's other reader allows gaps and any metadata."""
    outcomes = Counter()
    for content in with_mutated_headers(GOOD, 400):
        write(tmp_path / "f", content)
        ours = attempt(by_us, tmp_path / "f")
        theirs = attempt(by_safetensors, tmp_path / "f", refusal=Exception)
        is_sane = theirs and all(n < 1 << 59 for _, (_, shape, _) in theirs[0] for n in shape)
        assert ours == theirs or not is_sane, content
        outcomes[ours is None, theirs is None] += 1
    assert min(outcomes[True, True], outcomes[False, False]) > 5


def test_a_shard_index(tmp_path):
    (tmp_path / "f").write_bytes(GOOD)
    outcomes = set()
    for index in mutations([b'{"metadata": {"size": 1}, "weight_map": {"a": "f", "b": "f"}}'], 300):
        write(tmp_path / "i.json", index)
        outcomes.add("".join(attempt(open_sources, tmp_path / "i.json") or ()))
    assert outcomes == {"", "abcd"}


@pytest.mark.parametrize("content", [{"w": torch.ones(2, 1)}, b"own"], ids=["weights", "payload"])
def test_a_shims_bytes(content):
    good = shim_format.encode({"rank": [4]}, content)
    results = [attempt(shim_format.decode, data) for data in with_mutated_headers(good, 600)]
    assert None in results and any(results)
    assert all(stored.payload is None or len(stored.payload) == 3 for stored in results if stored)
    for data in (None, 1 << 50, "text"):
        assert attempt(shim_format.decode, data) is None


def test_a_size():
    texts = (m.decode(errors="replace") for m in mutations([b"6,5 GiB", b"12.5 %", b"512mb"], 2000))
    budgets = [attempt(parse_budget, text, "size", refusal=PolicyError) for text in texts]
    sizes = [budget.resolve(GB) for budget in budgets if budget and not budget.is_auto]
    assert None in budgets and len(sizes) > 100
    for nbytes in sizes:
        assert parse_budget(format_size(nbytes, round_up=True), "size").nbytes >= nbytes >= 0


def test_saved_settings(tmp_path):
    stored = {"version": 1, "idle_release_minutes": 5, "reserved_vram": "2 GB"}
    loaded = set()
    for text in mutations([json.dumps(stored).encode()], 300):
        write(tmp_path / "s", text)
        loaded.add(SettingsFile(tmp_path / "s").read().settings)
    assert loaded > {Settings(), Settings(5, "2 GB")}


def test_a_containers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "groups").mkdir()
    files = {
        "cgroup": b"4:cpu,memory:/\n0::/app\n",
        "mountinfo": b"36 27 0:32 / groups rw - cgroup2 none rw\n",
        "groups/memory.max": b"1000\n",
        "groups/memory.current": b"500\n",
        "groups/memory.stat": b"active_file 10\ninactive_file 20\n",
    }
    for name, text in files.items():
        write(tmp_path / name, text)
    available = set()
    for name, text in files.items():
        for mutated in (*mutations([text], 40), text):
            write(tmp_path / name, mutated)
            for group in Container(tmp_path).groups():
                assert 0 <= group.available_bytes() <= group.limit_bytes
                available.add(group.available_bytes())
    assert 530 in available


class Assorted(nn.Sequential):
    def __init__(self):
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        super().__init__(nn.Linear(4, 4), nn.Conv1d(4, 4, 1), nn.LayerNorm(4), nn.Tanh(), normed)


def some_lora(chance):
    dtypes = [torch.float32] * 12 + [torch.int8, torch.complex64, torch.float8_e4m3fn]
    roles = {"lora_A": (2, 4), "lora_B": (4, 2), "alpha": (), "diff": (4, 4), "diff_b": (4,)}
    layer, tensors = chance.choice([*"0001234", "lora_unet_0", "lora_unet_"]), {}
    for role, shape in roles.items():
        if chance.random() < (0.9 if role.startswith("lora") else 0.15):
            if chance.random() < 0.2:
                shape = [chance.choice([0, 1, 2, 4]) for _ in range(chance.randrange(4))]
            values = torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape) / 8
            tensors[f"{layer}.{role}"] = values.to(chance.choice(dtypes))
    return tensors if chance.random() < 0.95 else dict.fromkeys(tensors, 1.0)


@torch.no_grad()
def test_a_lora_takes_effect_or_is_refused_whole():
    torch.manual_seed(0)
    module, x, chance, taken = Assorted(), torch.randn(4, 4), random.Random(0), 0
    handle = memory_mode.manage(module, mode="resident", device="cpu")
    want = module(x)
    for _ in range(120 * TIMES):
        tensors = some_lora(chance)
        try:
            handle.add_lora("some", tensors)
        except CheckpointError:
            pass
        else:
            has_no_alpha = any(key.endswith("alpha") and not t.item() for key, t in tensors.items())
            assert has_no_alpha or not torch.equal(module(x), want), tensors
            handle.remove_lora("some")
            taken += 1
        assert torch.equal(module(x), want)
    assert taken > 10


def test_a_lora_is_not_guessed_at():
    layers = {"a": nn.ModuleDict({"b": nn.Linear(4, 4)}), "a_b": nn.Linear(4, 4)}
    handle = memory_mode.manage(nn.ModuleDict(layers), device="cpu")
    good = {"a.b.lora_A": torch.ones(2, 4), "a.b.lora_B": torch.ones(4, 2)}
    cases = {
        "could be for 'a.b' or for 'a_b'": {"lora_unet_a_b.diff": torch.ones(4, 4)},
        "a second down tensor": good | {"unet.a.b.lora_down": torch.zeros(2, 4)},
        "not one finite number": good | {"a.b.alpha": torch.tensor(torch.nan)},
    }
    for message, tensors in cases.items():
        with pytest.raises(CheckpointError, match=message):
            handle.add_lora("bad", tensors)
    with pytest.raises(PolicyError, match="strength"):
        handle.add_lora("bad", good, strength="1")
