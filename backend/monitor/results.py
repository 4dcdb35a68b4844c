"""What each node had to say in its workflow's latest run, kept so that any page can show it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

_WORKFLOWS_KEPT = 64


@dataclass(frozen=True)
class Result:
    """The text on one node. Inside a subgraph, `node_id` is a path such as `12:3`."""

    node_id: str
    class_type: str
    inputs: Mapping[str, Any]  # as it ran, so that a page can tell when they have changed since
    text: str
    upstream: Mapping[str, Mapping[str, Any]]  # the same, for each node that feeds it
    is_refusal: bool = False
    offers: tuple[tuple[str, str], ...] = ()  # an input and a value that would end the refusal


class Results:
    """Written by the prompt's thread. Tables are replaced, so any thread may read them."""

    def __init__(self) -> None:
        self._by_workflow: dict[str, dict[str, Result]] = {}

    def put(self, workflow: str, result: Result) -> None:
        self._replace(workflow, self._by_workflow.get(workflow, {}) | {result.node_id: result})

    def keep_only(self, workflow: str, node_ids: Collection[str]) -> bool:
        """Whether anything was dropped."""
        results = self._by_workflow.get(workflow, {})
        kept = {key: result for key, result in results.items() if key in node_ids}
        if len(kept) < len(results):
            self._replace(workflow, kept)
        return len(kept) < len(results)

    def _replace(self, workflow: str, results: dict[str, Result]) -> None:
        others = [item for item in self._by_workflow.items() if item[0] != workflow]
        self._by_workflow = dict([*others, (workflow, results)][-_WORKFLOWS_KEPT:])

    def entries(self, workflow: str) -> list[dict[str, Any]]:
        return [asdict(result) for result in self._by_workflow.get(workflow, {}).values()]


RESULTS = Results()
