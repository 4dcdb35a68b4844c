"""Memory Budget: one pair of budgets for the whole workflow."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .adapter.budget.wishes import NODE_CLASS
from .policy_nodes import CATEGORY


class MemoryModeBudget(io.ComfyNode):
    """It acts by being in the prompt: the enforcer reads its inputs before any node runs."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=NODE_CLASS,
            display_name="Memory Budget",
            category=CATEGORY,
            description="Keeps the whole workflow inside one budget, with the same output. "
            "It needs no connections.",
            search_aliases=["low vram", "out of memory", "oom", "limit", "offload"],
            inputs=[
                io.String.Input(
                    "vram_budget",
                    default="auto",
                    tooltip="The most GPU memory that this workflow may use, for all models and "
                    "their work together. Type a size such as 6 GB, off, or auto for the Memory "
                    "panel's size or else what is free. With several GPUs it applies to each, or "
                    "you can type gpu:0 = 7 GB; gpu:1 = 5 GB.",
                ),
                io.String.Input(
                    "ram_budget",
                    default="auto",
                    optional=True,
                    tooltip="The most RAM that this workflow may use, for models and frames "
                    "together. What does not fit waits on disk. Type a size such as 8 GB, off or "
                    "auto.",
                ),
            ],
            is_output_node=True,  # so that a value that is refused stops a fully cached prompt too
        )

    @classmethod
    def execute(cls, **budgets: Any) -> io.NodeOutput:
        return io.NodeOutput()
