"""Says what a file is when it is not the checkpoint that its name promises."""

from __future__ import annotations

import zipfile

from ...errors import CheckpointError
from ...hardware.files import PathLike, ReadOnlyFile

START_BYTES = 64
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80\x02"
_DOWNLOAD_AGAIN = "Download the model again, signed in if the site asks for it."


def looks_like_safetensors(start: bytes) -> bool:
    """A length under 4 GB, then JSON, which may begin with any amount of white space."""
    return len(start) > 8 and not any(start[4:8]) and start[8] in b"{ \t\r\n"


def truncated(file: ReadOnlyFile, needed: int | None = None) -> CheckpointError:
    lack = "its end is missing" if needed is None else f"needs at least {needed:,}"
    return CheckpointError(
        f"{file.name} is truncated: it has {file.size:,} bytes and {lack}. Download it again."
    )


def damaged(file: ReadOnlyFile, cause: str) -> CheckpointError:
    return CheckpointError(f"{file.name} is damaged: {cause}. Download it again.")


def not_safetensors(file: ReadOnlyFile, start: bytes) -> CheckpointError:
    if start.startswith((_ZIP, _PICKLE)):
        return CheckpointError(
            f"{file.name} is a pickled checkpoint, not a safetensors file. "
            "Convert it to safetensors, or for ComfyUI make its name end in .ckpt."
        )
    if error := _other_kind(file, start):
        return error
    if len(start) <= 8:
        return truncated(file)
    return CheckpointError(f"{file.name} is not a safetensors file. Download the model again.")


def why_not_pickled(path: PathLike, failure: Exception) -> CheckpointError | None:
    """Why `torch.load` failed, if the file is to blame. Nothing is unpickled to find out."""
    file = ReadOnlyFile(path)
    start = file.read(0, START_BYTES)
    if start.startswith(_ZIP):
        return None if zipfile.is_zipfile(path) else truncated(file)
    if looks_like_safetensors(start):
        return CheckpointError(
            f"{file.name} is a safetensors file under another name. "
            "Make its name end in .safetensors."
        )
    ran_out = isinstance(failure, EOFError) or "unexpected EOF" in str(failure)
    return _other_kind(file, start) or (truncated(file) if ran_out else None)


def _other_kind(file: ReadOnlyFile, start: bytes) -> CheckpointError | None:
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n")
    is_text = text and all(byte >= 32 or byte in b"\t\r\n" for byte in text) and text.isascii()
    if start.startswith(b"GGUF"):
        return CheckpointError(
            f"{file.name} is a GGUF file, not a safetensors file. In ComfyUI, make its name end "
            "in .gguf and load it with a loader of the ComfyUI-GGUF pack."
        )
    if text.startswith(b"version https://git-lfs"):
        kind, remedy = "a Git LFS pointer", "Download the file that it points to."
    elif text.startswith(b"<") and b"\0" not in text:
        kind, remedy = "a web page", _DOWNLOAD_AGAIN
    elif is_text:
        kind, remedy = f"text that begins {text.decode().strip()!r}", _DOWNLOAD_AGAIN
    else:
        return None
    return CheckpointError(f"{file.name} is {kind}, not a model. {remedy}")
