import json
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from memory_mode import CheckpointError
from memory_mode.backend.weights.checkpoint import open_checkpoint, open_sources

GOOD = save({"a": torch.arange(6.0).view(2, 3), "b": torch.ones(5, dtype=torch.int8)})


def raw(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, end, shape, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def test_every_dtype_and_shape_reads_as_safetensors_wrote_it(tmp_path):
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    dtypes = [getattr(torch, name) for name in f"{dtypes} float8_e4m3fn float8_e5m2".split()]
    tensors = {str(dtype): torch.arange(7).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
    save_file(tensors, tmp_path / "f", metadata={"made": "here"})
    checkpoint = open_checkpoint(tmp_path / "f")
    assert checkpoint.metadata == {"made": "here"}
    for key, want in tensors.items():
        got = checkpoint.tensors[key].read()
        assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD[:-1], "truncated"),
        (GOOD[:20], "truncated"),
        (b"", "truncated"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(60), "pickled checkpoint"),
        (b"GGUF" + bytes(60), "GGUF file"),
        (bytes(range(64)), "not a safetensors file"),
        ((200_000_000).to_bytes(8, "little") + b"{}", "over the limit"),
        (raw({"a": entry(0, 4, [4]), "b": entry(2, 6, [4])}, bytes(6)), "overlaps"),
        (raw({"a": entry(100, 104, [4])}, bytes(4)), "truncated"),
        (raw({"a": entry(-4, 0, [4])}, bytes(4)), "impossible numbers"),
        (raw({"a": entry(0, 4, [5])}, bytes(4)), "does not match"),
        (raw({"a": entry(0, 4, [4], "F3")}, bytes(4)), "F3"),
        (raw({"a": 1}), "incomplete"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"^bad\.safetensors .*{cause}"):
        open_checkpoint(tmp_path / "bad.safetensors")


@settings(
    derandomize=True,
    database=None,
    max_examples=300,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.integers(0, len(GOOD) - 1), st.sampled_from(b'0189-.e[]{}",:\xff'))))
def test_a_mutated_file_is_refused_or_lies_within_itself(tmp_path, edits):
    content = bytearray(GOOD)
    for position, byte in edits[:3]:
        content[position] = byte
    (tmp_path / "f").write_bytes(content)
    try:
        tensors = open_checkpoint(tmp_path / "f").tensors
    except CheckpointError:
        return
    for source in tensors.values():
        assert source.offset + source.read().nbytes <= len(content)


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


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let an open file be replaced")
def test_a_file_replaced_or_deleted_still_gives_the_old_bytes(tmp_path):
    (tmp_path / "f").write_bytes(GOOD)
    source = open_checkpoint(tmp_path / "f").tensors["a"]
    (tmp_path / "g").write_bytes(bytes(len(GOOD)))
    (tmp_path / "g").replace(tmp_path / "f")
    assert source.read().sum() == 15
    (tmp_path / "f").unlink()
    assert source.read().sum() == 15


@pytest.mark.parametrize("content", [GOOD[:10], bytes(len(GOOD))], ids=["shorter", "same size"])
def test_a_file_overwritten_in_place_is_noticed(tmp_path, content):
    (tmp_path / "f").write_bytes(GOOD)
    os.utime(tmp_path / "f", (1, 1))
    source = open_checkpoint(tmp_path / "f").tensors["a"]
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(CheckpointError, match="changed on disk"):
        source.read()
