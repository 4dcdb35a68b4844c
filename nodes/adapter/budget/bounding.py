"""Keeps the host's work on the device inside the budget where it is no call into a model.

That is a node that moves a batch of images there, a preview between two steps, or a T2I adapter.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import comfy.controlnet
import latent_preview
import torch

import nodes as stock

from ....backend.manager.labels import Label
from ....backend.manager.manager import UNLIMITED
from ....backend.manager.pools import Pool
from ....backend.monitor.budget import BudgetAccount
from ....backend.paging.mode import THREAD
from ....backend.runtime.call import Call
from ....backend.runtime.dividing import make_room, most_room, room_now
from ....backend.runtime.inventory import Rules
from ....backend.runtime.needs import Evidence, Needs, kind_of
from ....backend.runtime.serving import ManagedModel
from ..monitoring.prompts import node_of, pack_of
from ..patching.refusals import refusing_beyond_budget
from ..patching.while_paging import pageable_host, turn_to_watch
from .upcoming import models_in
from .wrapping import wrapped

_IMAGES_FEARED = 64  # a node's temporaries, as a multiple of the images that it is given


def _tensors_in(inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Images and masks, and the tensors of a mesh or a splat. A latent goes to a model's calls."""
    held = (each for value in inputs.values() for each in getattr(value, "__dict__", {}).values())
    return [value for value in (*inputs.values(), *held) if type(value) is torch.Tensor]


class Bounding:
    """Runs such work as a call into a model that has no weights."""

    def __init__(self) -> None:
        self._needs = Needs()

    @contextlib.contextmanager
    def around_node(self, account: BudgetAccount, graph: Any, node_id: str) -> Iterator[None]:
        """Another pack's node is only measured, as its code may not bear being watched."""
        name, title = graph.get_node(node_id)["class_type"], str(node_of(graph, node_id))
        node_class = stock.NODE_CLASS_MAPPINGS[name]
        method = "execute" if hasattr(node_class, "define_schema") else node_class.FUNCTION

        def node(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tensors = _tensors_in(kwargs)
            pool, feared = account.pool, _IMAGES_FEARED * sum(tensor.nbytes for tensor in tensors)
            if pool.limit is None or feared <= room_now(pool):
                return original(*args, **kwargs)
            # A thread has one pager, which a model on another card may need for itself.
            cards = {account.pool_of(each.patcher.load_device) for each in models_in(kwargs)}
            if any(card is not None and card.device != pool.device for card in cards):
                return original(*args, **kwargs)
            options = tuple(v for v in kwargs.values() if isinstance(v, int | float | str))
            models = tuple(id(each.patcher.model) for each in models_in(kwargs))
            kind = name, kind_of((kwargs, tensors)), options, models
            return self._run(account, pool, title, kind, feared, lambda: original(*args, **kwargs))

        def part(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = [value for value in args if torch.is_tensor(value)]
            model = getattr(owner, "t2i_model", None)
            kind = kind_of((owner, tensors)), id(model)
            work = functools.partial(original, owner, *args, **kwargs)
            pool = account.pool_of(getattr(owner, "device", None) or tensors[0].device)
            if pool is None or pool.limit is None:
                return work()
            with turn_to_watch():
                return self._run(account, pool, title, kind, UNLIMITED, work)

        with contextlib.ExitStack() as stack:
            enter, function = stack.enter_context, vars(node_class).get(method)
            plain = function.__func__ if isinstance(function, classmethod) else function
            enter(wrapped(comfy.controlnet.T2IAdapter, "get_control", part))
            enter(wrapped(latent_preview.TAESDPreviewerImpl, "decode_latent_to_preview", part))
            enter(wrapped(latent_preview.TAEHVPreviewerImpl, "decode_latent_to_preview", part))
            # Asynchronous nodes share this thread, and would watch each other.
            if (
                not pack_of(name)
                and inspect.isfunction(plain)
                and not inspect.iscoroutinefunction(plain)
            ):
                enter(wrapped(node_class, method, node))
            yield

    def _run(
        self,
        account: BudgetAccount,
        pool: Pool,
        title: str,
        kind: Hashable,
        feared: int,
        work: Callable[[], Any],
    ) -> Any:
        if THREAD.pager is not None:
            return work()
        module = torch.nn.Module()
        model = ManagedModel(module, pool, Label(title), Rules())

        def decide(call: Call) -> None:
            model.ensure_loaded()
            call.need, call.may_page = self._needs.of(kind), True
            wanted = pool.with_margin(call.need.nbytes)
            # An adapter does nothing outside its range of steps.
            is_measured = call.need.evidence is Evidence.MEASUREMENT and (
                wanted or feared < UNLIMITED
            )
            if wanted <= most_room(model):
                make_room(model, pool.headroom(wanted) if wanted else 0)
            if call.can_watch and (wanted if is_measured else feared) > room_now(pool):
                call.watch()

        call = Call(model)
        try:
            with (
                refusing_beyond_budget(call, "forward", (), {}),
                call.running((), decide),
                pageable_host() if THREAD.pager else contextlib.nullcontext(),
            ):
                return work()
        finally:
            model.paging.end_use()
            pool.manager.discard(model)
            if inexact := model.paging.inexact:
                account.inexact[title] = inexact
