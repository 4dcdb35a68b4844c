"""Runs our code around one method of one module, removably, with no hook and no cycle.

Torch's hooks would not do: it skips them when a `BaseException` such as a cancel passes, and their
presence turns off fused kernels, which changes the output.
"""

from __future__ import annotations

import copy
import gc
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedError
from ..internals import MODULE_FILE, get_frame, reconstruct
from ..weights.compiling import CompiledCall, never_compiled, set_compiler
from ..weights.heap import instances_of

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_REDUCE = "__reduce_ex__"
_ONE_HOLDER = 2  # `sys.getrefcount` counts its own argument too
_NO_PICKLING = (
    "A module under Memory Mode cannot be pickled. "
    "Save its state_dict, or call remove() on its handle first."
)


def has_method(module: nn.Module, name: str) -> bool:
    """TorchScript keeps a module's methods on the module, and not on its class."""
    owner = module if isinstance(module, torch.jit.ScriptModule) else type(module)
    return callable(getattr(owner, name, None))


def _called_module(frame: FrameType | None) -> Any:
    """The module that torch is calling, if `frame` is torch's, but for frames of our own."""
    while frame is not None and frame.f_code.co_name == "__call__":
        frame = frame.f_back
    is_torchs = frame is not None and frame.f_code.co_filename == MODULE_FILE
    return frame.f_locals.get("self") if frame and is_torchs else None


class Interception:
    """Stands in a module's attributes for one method, and has `around` make each call of it."""

    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        self.module, self._name = weakref.ref(module), name
        self.around: Around | None = around
        self.shadowed = vars(module).get(name)
        if self.shadowed is None and not hasattr(type(module), name):
            self.shadowed = getattr(module, name, None)
        vars(module)[name] = self
        self._copying = weakref.ref(vars(module).setdefault(_REDUCE, _Copying(module)))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._method_of(self.module(), self.shadowed)

    def _method_of(self, module: Any, shadowed: Any) -> Callable[..., Any]:
        method: Callable[..., Any] = shadowed or getattr(type(module), self._name).__get__(module)
        return method

    def _method_of_copy(self, twin: nn.Module) -> Callable[..., Any]:
        """A module given another's attributes has this very object, and must not run the other."""
        inner = self.shadowed
        if not isinstance(inner, Interception):
            return self._method_of(twin, inner)
        call = inner._method_of_copy(twin)
        return lambda *args, **kwargs: inner._pass(call, args, kwargs)

    def _pass(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return call(*args, **kwargs) if self.around is None else self.around(call, args, kwargs)

    def repeat_on(self, twin: nn.Module) -> None:
        """The twin shares the module's weights, so its own method needs the same `around`."""
        if isinstance(self.shadowed, Interception):
            self.shadowed.repeat_on(twin)
        type(self)(twin, self._name, self._pass)

    def __getattr__(self, name: str) -> Any:
        """Code that inspects a method finds the method's attributes."""
        if name.startswith("_") and name not in ("__name__", "__func__", "__self__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Under `torch.compile` the graph breaks here, and the method is compiled on its own."""
        compiler = set_compiler(None)
        try:
            called = _called_module(get_frame(1))
            is_copy = called is not self.module() and self is getattr(called, self._name, None)
            if called is not self.module() and not is_copy:
                self._refuse_if_shared()
            call = self._method_of_copy(called) if is_copy else self.__wrapped__
            if compiler is not None:
                call = CompiledCall(call, compiler)
            return call(*args, **kwargs) if self.around is None else self.around(call, args, kwargs)
        finally:
            set_compiler(compiler)

    never_compiled(__call__, nor_callees=False)

    def _refuse_if_shared(self) -> None:
        """In a direct call, as `twin.forward(x)` is, nothing tells whose method was meant."""
        twins = _twins_by(self._copying, is_calling=True)
        sharers = [twin for twin in twins if vars(twin).get(self._name) is self]
        _give_own_interceptions(twins)
        if sharers:
            raise UnsupportedError(
                f"A {type(sharers[0]).__name__} under Memory Mode was copied attribute by "
                f"attribute, so a direct call of its {self._name} could mean either module. "
                "Call the module itself, as in twin(x), or copy it before it is managed."
            )

    def remove(self) -> None:
        """If someone has wrapped it since, it stays in their chain and does nothing."""
        _give_own_interceptions(_twins_by(self._copying, is_calling=False))
        self.around = None
        module = self.module()
        if module is None:
            return
        above = vars(module).get(self._name)
        while isinstance(above, Interception) and self not in (above, above.shadowed):
            above = above.shadowed
        if above is self and self.shadowed is None:
            del vars(module)[self._name]
        elif above is self:
            vars(module)[self._name] = self.shadowed
        elif isinstance(above, Interception):
            above.shadowed = self.shadowed
        if isinstance(vars(module).get(_REDUCE), _Copying) and not _interceptions_of(module):
            del vars(module)[_REDUCE]

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A deep copy that a class makes itself is ordinary too, and must not call the original."""
        return self._method_of(*copy.deepcopy((self.module(), self.shadowed), memo))

    def __reduce__(self) -> Any:
        raise UnsupportedError(_NO_PICKLING)


def _interceptions_of(module: nn.Module) -> list[Interception]:
    return [value for value in list(vars(module).values()) if isinstance(value, Interception)]


def _twins_by(marker: weakref.ref[_Copying], is_calling: bool) -> list[nn.Module]:
    """The modules that were given the attributes among which that `_Copying` stands.

    Only one module refers to it, and to those attributes, so the heap is rarely searched.
    """
    holders, copying = sys.getrefcount(marker()), marker()
    if copying is None:
        return []
    module = copying.module()
    shares = sys.getrefcount(vars(module)) if module is not None and is_calling else _ONE_HOLDER
    if module is not None and (holders, shares) in copying.harmless_counts:
        return []
    if is_calling:
        gc.collect()  # a copy that was dropped cannot be the one that is meant
    twins = [found for found in instances_of(nn.Module) if vars(found).get(_REDUCE) is copying]
    # Two of one class that share one table of attributes are as good as one module.
    twins = [t for t in twins if not (type(t) is type(module) and vars(t) is vars(module))]
    if not twins:
        copying.harmless_counts[1] = holders, shares
    return twins


def _give_own_interceptions(twins: list[nn.Module]) -> None:
    for twin in twins:
        inherited, twin.__dict__ = _interceptions_of(twin), without_interceptions(vars(twin))
        for interception in inherited:
            interception.repeat_on(twin)


def without_interceptions(attributes: dict[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in attributes.items():
        if isinstance(value, Interception):
            while isinstance(value, Interception):
                value = value.shadowed
            if value is not None:  # otherwise it stood for the class's method
                plain[name] = value
        elif not isinstance(value, _Copying):
            plain[name] = value
    return plain


def _reduce_by_class(module: Any) -> Any:
    """The module's `__reduce_ex__`, as it would be without us."""
    return getattr(type(module), _REDUCE).__get__(module)


class _Copying:
    """Keeps a module's interceptions, which call that module, out of its copies.

    It stands in the module's attributes for `__reduce_ex__`. The `copy` module looks that up on
    the object, whereas `__copy__` would have to be patched into the object's class.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        # Its reference counts when it is alone, and when a search last found no twin.
        self.harmless_counts = [(_ONE_HOLDER, _ONE_HOLDER)] * 2

    def __call__(self, protocol: int) -> Any:
        caller = get_frame(1)
        is_shallow = caller.f_code is copy.copy.__code__
        if not is_shallow and caller.f_code is not copy.deepcopy.__code__:
            return self._reduce_unchanged(protocol)
        # The module that is being copied may have taken this object with another's attributes.
        module = caller.f_locals["x"]
        make, args, *rest = _reduce_by_class(module)(protocol)
        if not (rest and isinstance(rest[0], dict)):
            return make, args, *rest
        reduced = make, args, without_interceptions(rest[0]), *rest[1:]
        if not is_shallow:
            return reduced
        twin = reconstruct(module, None, *reduced)
        for interception in _interceptions_of(module):
            interception.repeat_on(twin)
        return lambda: twin, ()

    never_compiled(__call__)

    def _reduce_unchanged(self, protocol: int) -> Any:
        """Other callers, such as pickle, do not say which module they mean."""
        module = self.module()
        if getattr(module, _REDUCE) is not self:  # so they mean one that took its attributes
            raise UnsupportedError(_NO_PICKLING)
        return _reduce_by_class(module)(protocol)

    def __reduce__(self) -> Any:
        raise UnsupportedError(_NO_PICKLING)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """For a class that makes its deep copies itself, attribute by attribute."""
        return _reduce_by_class(copy.deepcopy(self.module(), memo))
