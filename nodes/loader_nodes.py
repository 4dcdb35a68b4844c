"""The stock loaders' twins, which read no weight until it is needed."""

from __future__ import annotations

import functools
import os
from typing import Any, ClassVar

import folder_paths
from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

import nodes as stock

from ..backend.hardware.files import version_of
from .adapter.loading import loaders
from .adapter.monitoring.showing import claim, refusing
from .adapter.patching.after_use import KEEPER
from .adapter.patching.apply import adopt_loaded
from .adapter.patching.attachment import LoaderOutput
from .policy_nodes import FOR_ONE_MODEL

_TOOLTIPS = {
    "weight_dtype": "This sets the weights' precision, as it does in ComfyUI's own loader.",
    "type": "Choose the family of models that the text encoder is for.",
    "device": "cpu keeps the text encoder off the GPU.",
}
_OUTPUT_TOOLTIP = "It runs in mode auto, unless a Memory Mode node follows."
_SOCKETS = {"MODEL": io.Model, "CLIP": io.Clip, "VAE": io.Vae}


class _Loader(io.ComfyNode):
    """Takes a stock loader's inputs, and loads from the files' headers alone."""

    node_id: ClassVar[str]
    stock_id: ClassVar[str]
    folder: ClassVar[str]
    kind: ClassVar[str]  # of file, as an error names it

    @classmethod
    def define_schema(cls) -> io.Schema:
        """The inputs come from the stock loader, so they follow the host's version."""
        twin = getattr(stock, cls.stock_id)
        inputs = [
            io.Combo.Input(
                name,
                options=list(options),
                optional=group == "optional",
                advanced=extras[0].get("advanced") if extras else None,
                tooltip=_TOOLTIPS.get(name, "Choose the file. Its weights are not read yet."),
            )
            for group, entries in twin.INPUT_TYPES().items()
            for name, (options, *extras) in entries.items()
        ]
        return io.Schema(
            node_id=cls.node_id,
            display_name=loaders.title_of(cls.stock_id),
            category=FOR_ONE_MODEL,
            description="Works like ComfyUI's own loader, but leaves the weights in the file until "
            "they are needed, so that it keeps no copy in RAM.",
            inputs=inputs,
            outputs=[_SOCKETS[kind].Output(tooltip=_OUTPUT_TOOLTIP) for kind in twin.RETURN_TYPES],
        )

    @classmethod
    def path_of(cls, name: str) -> str | None:
        """The file that the stock loader would read, if it reads one."""
        path: str | None = folder_paths.get_full_path(cls.folder, name)
        return path

    @classmethod
    def _paths(cls, inputs: dict[str, Any]) -> list[str | None]:
        names = [inputs[name] for name in sorted(inputs) if "_name" in name]
        return [cls.path_of(name) if name else None for name in names]

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        """The model reads its file later, so a replaced file must mean a new model."""
        return str([version_of(path) for path in cls._paths(inputs) if path])

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        files, request = cls.fingerprint_inputs(**inputs), f"{cls.node_id} {sorted(inputs.items())}"
        outputs = range(len(getattr(stock, cls.stock_id).RETURN_TYPES))
        origins = [LoaderOutput(f"{request} {index}", files) for index in outputs]
        values = [KEEPER.find(origin) for origin in origins]
        if not all(values):
            with refusing():
                values = cls._build(inputs, origins, values)
        for value in values:
            claim(value)
        return io.NodeOutput(*values)

    @classmethod
    def _build(
        cls, inputs: dict[str, Any], origins: list[LoaderOutput], kept: list[Any]
    ) -> list[Any]:
        found = cls._paths(inputs)
        paths = [path for path in found if path]
        on_cpu = inputs.get("device") == "cpu"
        files = loaders.open_for_deferring(paths, on_cpu) if len(paths) == len(found) else None
        twin = getattr(stock, cls.stock_id)()
        loader = functools.partial(getattr(twin, twin.FUNCTION), **inputs)
        if files:
            values = loaders.load_on_demand(loader, files, cls.kind)
        else:
            values = loaders.load_whole(loader, paths)
        # Not a hidden input, which would enter the cache key and reload for each new workflow.
        node_id = getattr(get_executing_context(), "node_id", None)
        return [
            old or adopt_loaded(new, paths, bool(files), node_id, origin)
            for old, new, origin in zip(kept, values, origins, strict=True)
        ]


class MemoryModeCheckpointLoader(_Loader):
    """Load Checkpoint, on demand."""

    node_id, stock_id = "MemoryModeCheckpointLoader", "CheckpointLoaderSimple"
    folder, kind = "checkpoints", "a checkpoint"


class MemoryModeUNETLoader(_Loader):
    """Load Diffusion Model, on demand."""

    node_id, stock_id = "MemoryModeUNETLoader", "UNETLoader"
    folder, kind = "diffusion_models", "a diffusion model"


class MemoryModeCLIPLoader(_Loader):
    """Load CLIP, on demand."""

    node_id, stock_id = "MemoryModeCLIPLoader", "CLIPLoader"
    folder, kind = "text_encoders", "a text encoder"


class MemoryModeDualCLIPLoader(MemoryModeCLIPLoader):
    """DualCLIPLoader, on demand."""

    node_id, stock_id = "MemoryModeDualCLIPLoader", "DualCLIPLoader"


class MemoryModeVAELoader(_Loader):
    """Load VAE, on demand."""

    node_id, stock_id = "MemoryModeVAELoader", "VAELoader"
    folder, kind = "vae", "a VAE"

    @classmethod
    def path_of(cls, name: str) -> str | None:
        is_preview = os.path.splitext(name)[0] in getattr(stock.VAELoader, "video_taes", ())
        path: str | None = folder_paths.get_full_path("vae_approx" if is_preview else "vae", name)
        return path


LOADER_NODES = [
    MemoryModeCheckpointLoader,
    MemoryModeUNETLoader,
    MemoryModeCLIPLoader,
    MemoryModeDualCLIPLoader,
    MemoryModeVAELoader,
]
