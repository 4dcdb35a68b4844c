"""Memory Mode, for a model, a text encoder and a VAE."""

from __future__ import annotations

from enum import Enum
from typing import Any, ClassVar

from comfy_api.latest import io, ui

from ..backend.planning.policy import AfterUse, LoraMode, Mode, Policy, Storage
from .adapter.monitoring.showing import claim, refusing, show
from .adapter.patching.apply import Applied, apply_to_clip, apply_to_model, apply_to_vae
from .adapter.patching.place import NodePlace

CATEGORY, FOR_ONE_MODEL = "memory", "memory/advanced"

_MODE_TOOLTIP = (
    "auto keeps the whole model on the GPU if it fits, and streams it if it does not. "
    "resident keeps the whole model on the GPU. "
    "swap does too, but only one swap model is there at a time. "
    "stream keeps as much as vram_budget allows, and sends the rest from RAM at each step. "
    "layer keeps only the running layer and the next. "
    "disk is like stream, but reads the rest from the model's file."
)


def _choice(name: str, kind: type[Enum], tooltip: str) -> Any:
    options = [choice.value for choice in kind]
    return io.Combo.Input(
        name, options=options, default=options[0], optional=True, advanced=True, tooltip=tooltip
    )


def _policy_inputs() -> list[Any]:
    """Saved workflows hold widget values by position: add new inputs last, as optional."""
    return [
        io.Combo.Input(
            "mode", options=[mode.value for mode in Mode], default="auto", tooltip=_MODE_TOOLTIP
        ),
        io.String.Input(
            "vram_budget",
            default="auto",
            optional=True,
            tooltip="The most GPU memory that this model's weights may take. Type a size such as "
            "6 GB or 50%, or auto for what is free. Sampling needs working memory on top of this.",
        ),
        io.String.Input(
            "ram_budget",
            default="auto",
            optional=True,
            tooltip="The most RAM that this model's weights may take. Type a size such as 8 GB or "
            "25%, or auto for what is free. Without a GPU, only this budget has an effect.",
        ),
        _choice(
            "storage",
            Storage,
            "native leaves the weights as they are. fp8 and int8 halve the size of 16-bit weights "
            "and change the image slightly. int8 changes it less.",
        ),
        io.Boolean.Input(
            "fp8_matmul",
            default=False,
            optional=True,
            advanced=True,
            tooltip="Multiplies in fp8 on a GPU that can. This is faster, and changes the image.",
        ),
        _choice(
            "lora",
            LoraMode,
            "merged adds LoRAs to the weights, and gives the same image as ComfyUI does. runtime "
            "applies them at each step, so that changing one is quick, but rounding differs.",
        ),
        _choice(
            "after_use",
            AfterUse,
            "auto lets ComfyUI decide when the model leaves. keep holds it in memory between "
            "workflows. ram moves it off the GPU after each use. release frees its RAM too.",
        ),
    ]


class _PolicyNode(io.ComfyNode):
    """The inputs and the run that the three nodes share."""

    node_id: ClassVar[str]
    title: ClassVar[str]
    subject: ClassVar[str]
    socket: ClassVar[Any]
    socket_name: ClassVar[str]
    apply: ClassVar[staticmethod[[Any, Policy, NodePlace], Applied]]

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=cls.node_id,
            display_name=cls.title,
            category=FOR_ONE_MODEL,
            description=f"Runs {cls.subject} inside a memory budget, with the same output.",
            search_aliases=["offload", "low vram", "block swap", "budget"],
            inputs=[
                cls.socket.Input(cls.socket_name, tooltip=f"Connect {cls.subject} here."),
                *_policy_inputs(),
            ],
            outputs=[cls.socket.Output(tooltip="This is the same model, with these options.")],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        subject = inputs.pop(cls.socket_name)
        with refusing():
            place = NodePlace(cls.hidden.unique_id, cls.hidden.prompt)
            applied = cls.apply(subject, Policy.parse(**inputs), place)
        claim(applied.value, sets_policy=True)
        show(applied.note)
        return io.NodeOutput(applied.value, ui=ui.PreviewText(applied.note))


class MemoryMode(_PolicyNode):
    """Puts a diffusion model under a policy."""

    node_id, title, subject = "MemoryMode", "Memory Mode", "a diffusion model"
    socket, socket_name = io.Model, "model"
    apply = staticmethod(apply_to_model)


class MemoryModeCLIP(_PolicyNode):
    """Puts a text encoder under a policy."""

    node_id, title, subject = "MemoryModeCLIP", "Memory Mode (CLIP)", "a text encoder"
    socket, socket_name = io.Clip, "clip"
    apply = staticmethod(apply_to_clip)


class MemoryModeVAE(_PolicyNode):
    """Puts an autoencoder under a policy."""

    node_id, title, subject = "MemoryModeVAE", "Memory Mode (VAE)", "a VAE"
    socket, socket_name = io.Vae, "vae"
    apply = staticmethod(apply_to_vae)


POLICY_NODES = [MemoryMode, MemoryModeCLIP, MemoryModeVAE]
