"""Free Memory and Memory Report."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from comfy_api.latest import io, ui

from ..backend.errors import UnsupportedError
from ..backend.monitor.freeing import DESTINATIONS
from ..backend.monitor.watcher import Watcher
from .adapter.monitoring.showing import refusing, show
from .adapter.monitoring.watching_frees import NODE_CLASS, CachedFrees
from .policy_nodes import CATEGORY


def _module_of(name: str, given: Any) -> torch.nn.Module:
    module = getattr(getattr(given, "patcher", given), "model", None)
    if not isinstance(module, torch.nn.Module):
        raise UnsupportedError(
            f"The {name} input is empty, or is not a model that ComfyUI manages. "
            "Connect a standard loader, or disconnect every model input to free all models."
        )
    return module


class MemoryModeFree(io.ComfyNode):
    """Frees models at one point of a workflow, and passes its value on."""

    frees: ClassVar[CachedFrees]  # set when the pack loads

    @classmethod
    def define_schema(cls) -> io.Schema:
        anything = io.MatchType.Template("value")
        only = "This {} is freed. With no model, clip or vae connected, every model is."
        return io.Schema(
            node_id=NODE_CLASS,
            display_name="Free Memory",
            category=CATEGORY,
            description="Frees models at this point of the workflow, and passes its value on.",
            search_aliases=["unload models", "clean vram", "purge", "offload"],
            inputs=[
                io.MatchType.Input(
                    "value", anything, tooltip="Memory is freed when this is ready."
                ),
                io.Combo.Input(
                    "to",
                    options=list(DESTINATIONS),
                    default="ram",
                    optional=True,
                    tooltip="ram moves the models from the GPU to RAM. release frees their RAM "
                    "too, so that they are read from their files when they are next used.",
                ),
                io.Model.Input("model", optional=True, tooltip=only.format("diffusion model")),
                io.Clip.Input("clip", optional=True, tooltip=only.format("text encoder")),
                io.Vae.Input("vae", optional=True, tooltip=only.format("VAE")),
            ],
            outputs=[
                io.MatchType.Output(anything, display_name="value", tooltip="It is not changed.")
            ],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,  # so that it acts with its output unconnected
        )

    @classmethod
    def execute(cls, value: Any, to: str = "ram", **models: Any) -> io.NodeOutput:
        with refusing():
            modules = (_module_of(name, given) for name, given in models.items())
            ids = frozenset(map(cls.frees.watcher.manager.id_of, modules))
            text = cls.frees.free(cls.hidden.unique_id, to, ids or None)
        return io.NodeOutput(value, ui=ui.PreviewText(text))


class MemoryModeReport(io.ComfyNode):
    """Shows the account of the prompt so far."""

    watcher: ClassVar[Watcher]  # set when the pack loads

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MemoryModeReport",
            display_name="Memory Report",
            category=CATEGORY,
            description="Says where this run's memory and time went, and what to change.",
            search_aliases=["vram usage", "profile", "bottleneck", "leak"],
            inputs=[io.AnyType.Input("value", tooltip="The report covers the run up to here.")],
            outputs=[io.String.Output(display_name="report", tooltip="This is the report's text.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        # A cached report would describe another run. `math.nan` would match itself by identity.
        return float("nan")

    @classmethod
    def execute(cls, value: Any) -> io.NodeOutput:
        text = cls.watcher.report()
        show(text)
        return io.NodeOutput(text, ui=ui.PreviewText(text))
