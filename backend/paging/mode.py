"""Shows the pager every operation that a thread runs, for the length of a `with` block."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import UnsupportedError
from ..planning.sizes import format_size
from ..weights.compiling import never_compiled
from .addresses import unwatched, watching_addresses
from .geometry import Geometry, view_without_data
from .operations import Traits, map_tensors, traits_of
from .pager import Pager

log = logging.getLogger("memory_mode")

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_callers_state = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
_ONLY_RELABEL = ("view_as_real", "view_as_complex", "_conj", "_neg_view", "detach", "alias")


class _Thread(threading.local):
    """The pager of this thread, while it is paging."""

    pager: Pager | None = None


THREAD = _Thread()


def _dispatches(kind: Any) -> bool:
    """For `.data` and `detach`, torch also names subclasses that have no dispatch of their own."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class _Mode(TorchDispatchMode):
    """Takes operations apart until each is a view, or one kernel whose memory can be foreseen."""

    def __init__(self, pager: Pager, is_moving_weights: Callable[[], bool]) -> None:
        super().__init__()
        self._is_moving_weights = is_moving_weights
        self._pager, self._device_type = pager, pager.device.target.type

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way imports the whole compiler; `never_compiled` does the same job

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pager, kwargs = self._pager, kwargs or {}
        if types and any(map(_dispatches, types)):
            return NotImplemented  # a subclass goes first, and we see what it does to plain tensors
        if has_torch_function(args):  # it has had its turn, or torch meant it to have none
            with torch._C.DisableTorchFunction():
                return self.__torch_dispatch__(func, types, args, kwargs)
        if pager.is_moving:
            return func(*args, **kwargs)
        traits = traits_of(func, self._device_type)
        if traits.is_composite:
            return self._take_apart(traits, args, kwargs)
        if traits.is_view:
            return unwatched(self._view, traits, args, kwargs)
        if self._is_moving_weights():
            return pager.run_aside(traits, args, kwargs)
        if traits.body is not None and self._is_ours(args):
            if unwatched(pager.needs_pieces, traits, args, kwargs):
                return unwatched(pager.run, traits, args, kwargs)
            pager.enter_kernel(traits.name, is_compiled=False)
            try:
                with self, self._as_called(traits):
                    return traits.body(*args, **kwargs)
            finally:
                pager.leave_kernel()
        return unwatched(pager.run, traits, args, kwargs)

    def _is_ours(self, args: Any) -> bool:
        target = self._pager.device.target
        return any(isinstance(arg, torch.Tensor) and arg.device == target for arg in args)

    def _take_apart(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        with self, self._as_called(traits):
            return traits.func._op_dk(COMPOSITE, *args, **kwargs)

    @contextlib.contextmanager
    def _as_called(self, traits: Traits) -> Iterator[None]:
        """Torch's own choice of kernels depends on state that it hides from a dispatch mode."""
        with _callers_state(), contextlib.ExitStack() as stack:
            # A rule that has been applied to the whole must not be applied to the parts again.
            if traits.has_autocast_rule:
                stack.enter_context(torch._C._DisableAutocast())
            if traits.has_view_rule:
                stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            yield

    def _view(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """A view of a page that is away needs no data."""
        base, func = args[0], traits.func
        page = self._pager.table.page_of(base)
        is_relabelling = traits.name in _ONLY_RELABEL or func is torch.ops.aten.view.dtype
        if page is None or page.is_on_device or is_relabelling:
            return func(*args, **kwargs)
        whole = torch.empty(page.nbytes // base.itemsize, dtype=base.dtype, device="meta")
        views = func(whole.as_strided(*Geometry.of(base)[:3]), *args[1:], **kwargs)
        return map_tensors(lambda view: view_without_data(base, Geometry.of(view)), views)


@contextlib.contextmanager
def paging(
    pager: Pager, budget: int, ram_limit: int, is_moving_weights: Callable[[], bool]
) -> Iterator[None]:
    """Tensors that outlive the block are on the device again after it."""
    if THREAD.pager is not None:
        raise UnsupportedError(
            "Activations are already being paged on this thread. Use one paged_activations block "
            "around all of the work."
        )
    pager.begin(budget, ram_limit)
    THREAD.pager, inexact = pager, pager.inexact
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(pager.device.keeping_blocks_whole())
            if "torch._dynamo" in sys.modules:  # compiled code would allocate and compute unseen
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # As in inference mode, so that attention arrives whole under `no_grad` too.
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
            stack.enter_context(_Mode(pager, is_moving_weights))
            stack.enter_context(watching_addresses(pager))
            yield
    except BaseException as error:
        _forget_locals(error)
        raise
    finally:
        THREAD.pager = None
        if pager.inexact != inexact:
            log.warning("Memory Mode: %s", inexact_note(pager.inexact))
        if stranded := pager.end():
            log.warning(
                "Memory Mode: %s of tensors outlived their paging and do not fit on %s, so they "
                "are now CPU tensors.",
                format_size(stranded),
                pager.device.target,
            )


def inexact_note(names: list[str]) -> str:
    return (
        f"{', '.join(names)} did not fit on the device whole and ran in pieces, "
        "which may change the last bits."
    )


def _forget_locals(error: BaseException | None) -> None:
    """The failed call's frames hold all its activations, which need not be brought back."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
