import json

import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn

import memory_mode
from memory_mode import CheckpointError
from memory_mode.backend.weights.formats.file_errors import why_not_pickled
from memory_mode.backend.weights.formats.safetensors import open_checkpoint, open_sources
from support.files import DTYPE_BITS, by_safetensors, by_us, entry, link_file, packed, pickled, raw
from support.models import Stack, inputs, seeded

GOOD = save({"a": torch.arange(6.0).view(2, 3), "b": torch.ones(5, dtype=torch.int8)})


def every_kind():
    """Each dtype behind a single byte, so that none is aligned."""
    tensors = {}
    for dtype, bits in DTYPE_BITS.items():
        values = bytes(n % (2 if dtype == "BOOL" else 251) for n in range(bits * 3))
        tensors[f"before {dtype}"] = "U8", [], b"\1"
        tensors[dtype] = dtype, [3, 8], values
        tensors[f"empty {dtype}"] = dtype, [0, 4], b""
    return packed(tensors | {"scalar": ("F32", [], b"\0\0\x40\x40")}, {"made": "here"})


ONE = json.dumps(entry(0, 4, [4]))
UNUSUAL = {
    "every dtype and shape": every_kind(),
    "white space first": raw(f' \n{" " * 99}{{"a": {ONE}}}  ', b"1234"),
    "a key twice": raw(f'{{"a": {json.dumps(entry(0, 4, [2], "F16"))}, "a": {ONE}}}', b"1234"),
    "null metadata": raw(f'{{"__metadata__": null, "\\u00e9模": {ONE}}}', b"1234"),
    "unknown field": raw({"a": entry(0, 4, [4]) | {"note": 1}}, b"1234"),
    "no tensors": raw({"__metadata__": {}}),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_file_reads_as_safetensors_reads_it(tmp_path, name):
    (tmp_path / "f").write_bytes(UNUSUAL[name])
    assert by_us(tmp_path / "f") == by_safetensors(tmp_path / "f")


@pytest.mark.parametrize("mode", ["resident", "disk"])
def test_every_dtype_reaches_its_layer_exact_and_aligned(tmp_path, device, mode):
    class Holder(nn.Module):
        def __init__(self, dtype, shape):
            super().__init__()
            self.w = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)

        def forward(self):
            assert self.w.data_ptr() % 64 == 0
            return self.w.reshape(-1).view(torch.uint8).cpu().numpy().tobytes()

    data = every_kind()
    length = int.from_bytes(data[:8], "little")
    header = {f"{key}.w": value for key, value in json.loads(data[8 : 8 + length]).items()}
    del header["__metadata__.w"]
    (tmp_path / "f").write_bytes(raw(header, data[8 + length :]))
    want = {key[:-2]: value for key, value in by_safetensors(tmp_path / "f")[0]}
    module = nn.ModuleDict({key: Holder(*value[:2]) for key, value in want.items()})
    memory_mode.manage(module, mode=mode, source=tmp_path / "f", device=device)
    assert {key: layer() for key, layer in module.items()} == {k: v[2] for k, v in want.items()}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD[:-1], "truncated"),
        (GOOD[:20], "truncated"),
        (b"", "truncated"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(60), "pickled checkpoint"),
        (b"\x80\x02\x8a\x0a" + bytes(60), "pickled checkpoint"),
        (b'{"error":"Unauthorized"}', "text that begins .*Unauthorized"),
        (b"Entry not found", "text that begins 'Entry not found'"),
        (bytes(4096), "not a safetensors file"),
        (raw(" []"), "not a valid JSON table"),
        (raw('{"a":' + "[" * 100_000), "not a valid JSON table"),
        (raw({"a": entry(0, 0, [0, 1 << 40, 1 << 40])}), "impossible numbers"),
        (raw({"a": entry(0, 1, [1] * 100_000)}, b"1"), "impossible numbers"),
        (raw({"a": entry(0, 1, "")}, b"1"), "incomplete"),
        (raw({"a": entry(0, 3, [2, 3], "F4")}, b"123"), "do not pair up|cannot read"),
        (b"GGUF" + bytes(60), "GGUF file"),
        (bytes(range(64)), "not a safetensors file"),
        ((200_000_000).to_bytes(8, "little") + b"{}", "over the limit"),
        (raw({"a": entry(0, 4, [4]), "b": entry(2, 6, [4])}, bytes(6)), "overlaps"),
        (raw({"a": entry(100, 104, [4])}, bytes(4)), "outside the file"),
        (raw({"a": entry(-4, 0, [4])}, bytes(4)), "impossible numbers"),
        (raw({"a": entry(0, 4, [5])}, bytes(4)), "does not match"),
        (raw({"a": entry(0, 4, [4], "F3")}, bytes(4)), "F3"),
        (raw({"a": 1}), "incomplete"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"^bad\.safetensors .*({cause})"):
        open_checkpoint(tmp_path / "bad.safetensors")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickled(torch.ones(1000))[:-100], "truncated"),
        (pickled(torch.ones(1000), is_zip=False)[:-100], "truncated"),
        (b"", "truncated"),
        (b"<html>Sign in</html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (GOOD, "a safetensors file under another name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_that_torch_cannot_load_gets_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.ckpt").write_bytes(content)
    with pytest.raises(Exception) as failure:
        torch.load(tmp_path / "bad.ckpt", weights_only=True)
    explained = why_not_pickled(tmp_path / "bad.ckpt", failure.value)
    assert str(explained).startswith(f"bad.ckpt is {cause}")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_sound_pickle_is_not_blamed(tmp_path, is_zip):
    (tmp_path / "f.ckpt").write_bytes(pickled(torch.ones(1000), is_zip))
    assert why_not_pickled(tmp_path / "f.ckpt", RuntimeError("unknown model")) is None


def test_shards_are_found_from_a_list_or_an_index(tmp_path):
    for name in "ab":
        save_file({name: torch.ones(2)}, tmp_path / f"{name}.safetensors")
    shards = {name: f"{name}.safetensors" for name in "ab"}
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": shards}))
    assert set(open_sources(tmp_path / "index.json")) == {"a", "b"}
    assert set(open_sources([tmp_path / name for name in shards.values()])) == {"a", "b"}
    with pytest.raises(CheckpointError, match="both hold 'a'"):
        open_sources([tmp_path / "a.safetensors"] * 2)
    with pytest.raises(CheckpointError, match=r"gone\.safetensors cannot be opened"):
        open_sources(tmp_path / "gone.safetensors")


@torch.no_grad()
def test_shards_run_from_a_hugging_face_cache(tmp_path):
    reference, snapshot = seeded(Stack, 4), tmp_path / "snapshots" / "模型 v1"
    snapshot.mkdir(parents=True)
    state = reference.state_dict()
    homes = {key: f"part {index % 3}.SAFETENSORS" for index, key in enumerate(state)}
    contents = {n: save({k: state[k] for k in state if homes[k] == n}) for n in homes.values()}
    contents["INDEX.JSON"] = json.dumps({"weight_map": homes}).encode()
    for blob, (name, content) in enumerate(contents.items()):
        (tmp_path / str(blob)).write_bytes(content)
        (tmp_path / str(blob)).chmod(0o444)
        link_file(snapshot / name, f"../../{blob}")
    with torch.device("meta"):
        module = Stack(4)
    memory_mode.manage(module, mode="disk", source=snapshot / "INDEX.JSON", device="cpu")
    assert torch.equal(module(inputs()), reference(inputs()))


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ('{"weight_map": {"a": "f", "c": "f"}}', "f lacks 'c', which index.json"),
        ('{"weight_map": {"a": "gone"}}', "gone cannot be opened"),
        ('{"weight_map": {"a": "f\\u0000"}}', "cannot be opened"),
        ('{"weight_map": {"a": 1}}', "not a readable shard index"),
        ("[" * 100_000, "not a readable shard index"),
    ],
    ids=range(5),
)
def test_a_bad_index_is_refused(tmp_path, index, cause):
    (tmp_path / "f").write_bytes(GOOD)
    (tmp_path / "index.json").write_text(index)
    with pytest.raises(CheckpointError, match=cause):
        open_sources(tmp_path / "index.json")


@pytest.mark.parametrize("source", [3, GOOD, [None], {"a": torch.ones(1)}], ids=range(4))
def test_a_source_that_is_no_path_is_refused(source):
    with pytest.raises(CheckpointError, match="Give the path"):
        open_sources(source)
