"""The one dispatch mode. It shows a thread's operations to its pager, and to its spiller."""

from __future__ import annotations

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

import torch
from torch.overrides import has_torch_function

from ..errors import UnsupportedError
from ..internals import (
    COMPOSITE,
    EXPLICIT,
    PAGING,
    BelowAutograd,
    DispatchMode,
    HigherOrderOperator,
    NoTorchFunction,
    innermost_mode,
    is_tracing,
    kernel_caller,
    no_dispatch_modes,
)
from ..patching import ThreadPatch
from ..planning.sizes import format_size
from ..weights.compiling import never_compiled
from .addresses import unwatched, watching_addresses
from .operations import Traits, tensors_in, traits_of
from .pager import Pager, Room
from .views import change_view, view

log = logging.getLogger("memory_mode")

_LINEAR, _CONVOLUTION = torch.ops.aten.linear.default, torch.ops.aten.convolution.default
T = TypeVar("T")

_CPU = torch.device("cpu")


class RamKeeper(Protocol):
    """Keeps the large CPU tensors that operations make inside a budget."""

    def run(self, mode: OperationMode, traits: Traits, args: Any, kwargs: Any) -> Any: ...


class _Thread(threading.local):
    """The pager of this thread while it is paging, and its spiller while it is spilling."""

    pager: Pager | None = None
    spiller: RamKeeper | None = None


THREAD = _Thread()


def _constructing(new: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Under a dispatch mode, `Subclass(data)` fails: the mode has already made it a `Tensor`."""

    def call(kind: type[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        if kind is torch.Tensor or not _SUBCLASSES.states:
            return new(kind, *args, **kwargs)
        return new(torch.Tensor, *args, **kwargs).as_subclass(kind)

    return call


_SUBCLASSES: ThreadPatch[OperationMode]
_SUBCLASSES = ThreadPatch(lambda: [(torch.Tensor, "__new__", _constructing)])


def _dispatches(kind: Any) -> bool:
    """For `.data` and `detach`, torch also names subclasses that have no dispatch of their own."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


class OperationMode(DispatchMode):  # type: ignore[misc]
    """Takes operations apart until each is a view, or one kernel whose memory can be foreseen.

    With no pager, it takes apart only those that the spiller is in doubt about.
    """

    supports_higher_order_operators = True  # so that paging refuses them in our words

    def __init__(self, pager: Pager | None, is_moving_weights: Callable[[], bool]) -> None:
        super().__init__()
        self.pager, self.is_moving_weights = pager, is_moving_weights
        self._device_type = pager.device.target.type if pager else "cpu"

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same job, at no cost for each operation

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would run uncompiled, with other bits

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _SUBCLASSES.active(self), self:
            yield

    def in_parts(
        self, traits: Traits, kernel: Callable[..., Any], /, *args: Any, **named: Any
    ) -> Any:
        """Runs the operation's kernel, and sees the operations that this calls."""
        with self, traits.in_parts():
            return kernel(*args, **named)

    def taken_apart(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        result = self.in_parts(traits, kernel_caller(traits.func), COMPOSITE, *args, **kwargs)
        # It adds its bias in place only if it sees no mode, and so never widens its result.
        if traits.func is _LINEAR and result.dtype != args[0].dtype:
            return self.in_parts(traits, result.to, args[0].dtype)
        return result

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pager, spiller, kwargs = self.pager, THREAD.spiller, kwargs or {}
        if pager is None and torch.compiler.is_compiling():
            return func(*args, **kwargs)  # what we did besides would be recorded too
        if types and any(map(_dispatches, types)):
            return self._for_a_subclass(func, args, kwargs) if pager else NotImplemented
        if has_torch_function(args):  # it has had its turn, or torch meant it to have none
            with NoTorchFunction():
                return self.__torch_dispatch__(func, types, args, kwargs)
        if pager.is_moving if pager else isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs)
        if isinstance(func, HigherOrderOperator):
            raise UnsupportedError(
                f"'{func.name()}' cannot run while activations are paged, since it is compiled. "
                "Turn off the option that brings it, such as an attention mode, or allow more VRAM."
            )
        traits = traits_of(func, self._device_type)
        if is_tracing():  # torch.jit.trace records a convolution only as the call inside its kernel
            if func is _CONVOLUTION:
                return self.in_parts(traits, kernel_caller(func), EXPLICIT, *args, **kwargs)
            if pager is None:
                return traits.run(args, kwargs)
        is_spillers_copy = spiller is not None and traits.name == "_to_copy"
        if is_spillers_copy and _is_converted_in_ram(args[0], kwargs):
            args = (self.in_parts(traits, args[0].to, kwargs["dtype"]),)  # where it can be placed
        if pager is None:
            return self._elsewhere(traits, args, kwargs)
        if traits.is_view and not traits.is_composite and not (spiller and args[0].is_cpu):
            return unwatched(view, pager.table, traits, args, kwargs)
        if not unwatched(_is_on, pager.device.target, args, kwargs):
            return unwatched(self._elsewhere, traits, args, kwargs)
        if traits.is_composite:
            return self.taken_apart(traits, args, kwargs)
        if self.is_moving_weights():
            return pager.run_aside(traits, args, kwargs)
        if traits.changes_view and unwatched(change_view, pager.table, traits, args, kwargs):
            return args[0]
        if traits.body is not None and not unwatched(pager.needs_pieces, traits, args, kwargs):
            pager.enter_kernel(traits.name, is_compiled=False)
            try:
                return self.in_parts(traits, traits.body, *args, **kwargs)
            finally:
                pager.leave_kernel()
        if is_spillers_copy and kwargs.get("device") == _CPU:
            # Its kernel allocates the result and then fills it, so the spiller can place it.
            return self.in_parts(traits, kernel_caller(func), EXPLICIT, *args, **kwargs)
        return unwatched(pager.run, traits, args, kwargs)

    def _elsewhere(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        if (spiller := THREAD.spiller) is None:
            return traits.run(args, kwargs)
        return spiller.run(self, traits_of(traits.func, "cpu"), args, kwargs)

    def _for_a_subclass(self, func: Any, args: Any, kwargs: Any) -> Any:
        """It goes first, and we see what it does to plain tensors.

        Outside inference mode, autograd would have taken an operation such as `linear` apart before
        the subclass saw it, and a quantised weight computes the parts in another way.
        """
        if torch.is_inference_mode_enabled() or isinstance(func, HigherOrderOperator):
            return NotImplemented
        traits, tensors = traits_of(func, self._device_type), tensors_in((*args, *kwargs.values()))
        with NoTorchFunction():
            if not traits.is_composite or all(tensor.is_inference() for tensor in tensors):
                return NotImplemented
            return self.taken_apart(traits, args, kwargs)


def _is_on(target: torch.device, args: Any, kwargs: Any) -> bool:
    """Whether an operation uses that device, or names it as the place for its result."""
    values = (*args, *kwargs.values())
    return any(tensor.device == target for tensor in tensors_in(values)) or any(
        isinstance(value, torch.device) and value.type == target.type for value in values
    )


def _is_converted_in_ram(source: Any, options: Any) -> bool:
    """A blocking upload to CUDA first makes a copy in the new dtype, which no mode would see."""
    if not (isinstance(source, torch.Tensor) and source.is_cpu) or options.get("non_blocking"):
        return False  # a kernel may also pass a number here
    is_upload = (options.get("device") or _CPU).type == "cuda"
    return is_upload and options.get("dtype") not in (None, source.dtype)


@contextlib.contextmanager
def without_spillers_mode() -> Iterator[None]:
    """Under another's mode ours must stay, and then only passes operations on."""
    mode = innermost_mode() if _SUBCLASSES.states else None
    with contextlib.ExitStack() as stack:
        if isinstance(mode, OperationMode) and mode.pager is None:
            mode.__exit__(None, None, None)
            stack.callback(mode.__enter__)
        yield


@contextlib.contextmanager
def spilling(spiller: RamKeeper | None, is_moving_weights: Callable[[], bool]) -> Iterator[None]:
    """With None, nothing is spilled inside, and no mode is on for it."""
    outer, THREAD.spiller = THREAD.spiller, spiller
    try:
        with without_spillers_mode(), contextlib.ExitStack() as stack:
            if spiller is not None and THREAD.pager is None:
                stack.enter_context(OperationMode(None, is_moving_weights).entered())
            yield
    finally:
        THREAD.spiller = outer


@contextlib.contextmanager
def paging(pager: Pager, room: Room, is_moving_weights: Callable[[], bool]) -> Iterator[None]:
    """Tensors that outlive the block are on the device again after it."""
    PAGING.require()
    if THREAD.pager is not None:
        raise UnsupportedError(
            "Activations are already being paged on this thread. Use one paged_activations block "
            "around all of the work."
        )
    pager.begin(room)
    THREAD.pager, inexact, has_failed = pager, pager.inexact, False
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(pager.device.keeping_blocks_whole())
            # Compiled code would allocate and compute unseen. This also imports the compiler, as
            # runs on shapes soon would, before there are patched methods for it to remember.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # As in inference mode, so that attention arrives whole under `no_grad` too.
            stack.enter_context(BelowAutograd())
            stack.enter_context(without_spillers_mode())
            stack.enter_context(OperationMode(pager, is_moving_weights).entered())
            stack.enter_context(watching_addresses(pager))
            yield
    except BaseException as error:
        has_failed = True
        _forget_locals(error)
        raise
    finally:
        THREAD.pager = None
        if pager.inexact != inexact:
            log.warning("Memory Mode: %s", inexact_note(pager.inexact))
        if (stranded := pager.end(has_failed)) and not (has_failed or room.may_leave_in_ram):
            log.warning(
                "Memory Mode: %s of tensors outlived their paging and do not fit on %s, so they "
                "are now CPU tensors.",
                format_size(stranded),
                pager.device.target,
            )


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """This thread's pager sees nothing inside, which must therefore touch none of its tensors."""
    pager, THREAD.pager = THREAD.pager, None
    try:
        with no_dispatch_modes() if pager else contextlib.nullcontext():
            yield
    finally:
        THREAD.pager = pager


def unseen(call: Callable[..., T], *args: Any) -> T:
    """For work on weights alone, which being watched would make several times as slow."""
    if THREAD.pager is None:
        return call(*args)

    def aside() -> T:
        with set_aside():
            return call(*args)

    return cast(T, unwatched(aside))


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
        for frame, _line in traceback.walk_tb(error.__traceback__):
            _ = frame.f_locals  # before Python 3.13, an earlier reading left a copy; this renews it
        error = error.__cause__ or error.__context__
