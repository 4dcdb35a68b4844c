"""Keeps our cache provider from slowing prompts down.

While any provider is registered, the host serialises a node's whole ancestry at each use of its
cache, before it asks whether the provider cares. That costs tens of milliseconds for each node of
a deep graph. We need only the start of a prompt from it: the end of the prompt's task is its end.
"""

from __future__ import annotations

import asyncio

from comfy_execution.cache_provider import register_cache_provider, unregister_cache_provider

from .following import Follower


class SteppingAsideFollower(Follower):
    def on_prompt_start(self, prompt_id: str) -> None:
        super().on_prompt_start(prompt_id)
        task = asyncio.current_task()
        # nest_asyncio's `run`, which some packs install, returns before a task's callbacks.
        if task is not None and asyncio.run.__module__ == "asyncio.runners":
            unregister_cache_provider(self)
            task.add_done_callback(lambda _: self._come_back(prompt_id))

    def _come_back(self, prompt_id: str) -> None:
        register_cache_provider(self)
        self.on_prompt_end(prompt_id)
