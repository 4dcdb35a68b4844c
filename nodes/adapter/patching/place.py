"""Where a node stands in its prompt."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import folder_paths

_FOLDERS = {"vae_name": "vae", "ckpt_name": "checkpoints", "unet_name": "diffusion_models"}
_FOLDERS |= {f"clip_name{number}": "text_encoders" for number in ("", 1, 2, 3, 4)}


@dataclass(frozen=True)
class NodePlace:
    """Finds the files that the loaders upstream of a node have read."""

    node_id: str | None
    prompt: Mapping[str, Any] | None

    def upstream_paths(self, socket: str) -> tuple[str, ...]:
        """The file that the loader behind `socket` names, for loaders that do not record it.

        A wrong guess is harmless: a weight is read from a file only if it is equal there.
        """
        nodes, node_id = self.prompt or {}, self.node_id or ""
        for _ in nodes:
            inputs = nodes.get(node_id, {}).get("inputs", {})
            link = inputs.get(socket)
            if not isinstance(link, list):
                names = ((folder, inputs.get(name)) for name, folder in _FOLDERS.items())
                found = (folder_paths.get_full_path(f, n) for f, n in names if isinstance(n, str))
                return tuple(filter(None, found))
            node_id = link[0]
        return ()
