"""Memory Plan: what each mode would do, before any sampling."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io, ui

from .adapter.monitoring.forecasting import plan_text
from .adapter.monitoring.showing import refusing, show
from .policy_nodes import FOR_ONE_MODEL


class MemoryModePlan(io.ComfyNode):
    """Shows each mode's plan for a model and a latent, and moves nothing."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MemoryModePlan",
            display_name="Memory Plan",
            category=FOR_ONE_MODEL,
            description="Predicts, for each mode, how much VRAM and RAM a model would take and "
            "whether it would fit. It loads nothing.",
            inputs=[
                io.Model.Input("model", tooltip="After a Memory Mode node, its budgets are used."),
                io.Latent.Input("latent", tooltip="Connect the latent that will be sampled."),
                io.Conditioning.Input(
                    "conditioning",
                    optional=True,
                    tooltip="It gives the prompt's length. Without it, a usual length is assumed.",
                ),
            ],
            outputs=[io.String.Output(tooltip="This is the plan's text.")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, latent: Any, conditioning: Any = None) -> io.NodeOutput:
        with refusing():
            text = plan_text(model, latent, conditioning)
        show(text)
        return io.NodeOutput(text, ui=ui.PreviewText(text))
