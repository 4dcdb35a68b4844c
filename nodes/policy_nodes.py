"""Memory Mode, for a model, a text encoder and a VAE."""

from __future__ import annotations

from enum import Enum
from typing import Any, ClassVar

from comfy_api.latest import io, ui

from ..backend.planning.policy import AfterUse, LoraMode, Mode, Policy, Storage
from .adapter.monitoring.showing import claim, refusing, show
from .adapter.patching.apply import Applied, apply_to_clip, apply_to_model, apply_to_vae
from .adapter.patching.place import Place

CATEGORY = "memory"

_MODE_TOOLTIP = (
    "auto: the fastest that fits. resident: all weights stay on the GPU. "
    "swap: all on the GPU while it runs, one such model at a time. "
    "stream: as many as vram_budget holds; the rest arrive just ahead of use. "
    "layer: only the running layer and the next. "
    "disk: as stream, but the rest wait in the checkpoint file instead of RAM."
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
            tooltip="The most GPU memory for this model's weights, buffers included: 6 GB, "
            "512 MB, 50%, or auto for what is free. Activations come on top.",
        ),
        io.String.Input(
            "ram_budget",
            default="auto",
            optional=True,
            tooltip="The most RAM for this model's weights, buffers included: 8 GB, 25%, or auto "
            "for what is free. On a CPU this is the only budget that binds.",
        ),
        _choice(
            "storage",
            Storage,
            "The form in which large weights wait and travel. fp8 and int8 halve 16-bit weights "
            "and change the image slightly; int8 is the closer.",
        ),
        io.Boolean.Input(
            "fp8_matmul",
            default=False,
            optional=True,
            advanced=True,
            tooltip="Multiply in fp8 where the GPU can. Faster, and changes the image.",
        ),
        _choice(
            "lora",
            LoraMode,
            "merged gives stock's image. runtime adds LoRAs to each layer's output instead: no "
            "merged copies and quick changes, with differences of rounding.",
        ),
        _choice(
            "after_use",
            AfterUse,
            "keep: hold it across prompts and workflows. ram: leave the GPU when the node that "
            "used it ends. release: leave RAM too. auto: as ComfyUI decides.",
        ),
    ]


class _PolicyNode(io.ComfyNode):
    """The inputs and the run that the three nodes share."""

    node_id: ClassVar[str]
    title: ClassVar[str]
    subject: ClassVar[str]
    socket: ClassVar[Any]
    socket_name: ClassVar[str]
    apply: ClassVar[staticmethod[[Any, Policy, Place], Applied]]

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=cls.node_id,
            display_name=cls.title,
            category=CATEGORY,
            description=f"Runs {cls.subject} inside a memory budget, with the same output.",
            search_aliases=["offload", "low vram", "block swap", "budget"],
            inputs=[
                cls.socket.Input(cls.socket_name, tooltip=f"{cls.subject.capitalize()}."),
                *_policy_inputs(),
            ],
            outputs=[cls.socket.Output(tooltip="The same, under this policy.")],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        subject = inputs.pop(cls.socket_name)
        with refusing():
            place = Place(cls.hidden.unique_id, cls.hidden.prompt)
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

    node_id, title, subject = "MemoryModeVAE", "Memory Mode (VAE)", "an autoencoder"
    socket, socket_name = io.Vae, "vae"
    apply = staticmethod(apply_to_vae)


POLICY_NODES = [MemoryMode, MemoryModeCLIP, MemoryModeVAE]
