"""The files of a model that ComfyUI-GGUF has loaded. Its loaders do not record them."""

from __future__ import annotations

import os
from typing import Any

from ....backend.weights.formats.gguf import is_gguf
from ....backend.weights.lazy import LazyTensor
from ....backend.weights.mapped import mapped_paths


def with_gguf_paths(patcher: Any, paths: tuple[str, ...]) -> tuple[str, ...]:
    """`paths`, and the GGUF files that the model's weights are mapped from."""
    # While a clone has the module loaded, the loader's own tensors are in the backup table.
    weights = (*patcher.model.parameters(), *(entry.weight for entry in patcher.backup.values()))
    tagged = [w for w in weights if hasattr(w, "tensor_type") and not isinstance(w, LazyTensor)]
    found = [path for path in mapped_paths(tagged) if is_gguf(path)]
    return (*found, *(path for path in paths if os.path.abspath(path) not in found))
