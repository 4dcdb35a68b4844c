"""Divides the budget among the models that the host loads, and reads the next ones ahead."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable
from typing import Any

import comfy.memory_management
import comfy.model_management
import torch

from ....backend.errors import MemoryModeError
from ....backend.hardware.device import Device
from ....backend.manager.events import Why, because
from ....backend.manager.manager import UNLIMITED
from ....backend.monitor.budget import BudgetAccount
from ....backend.runtime.read_ahead import ReadAhead, reads_at_each_step
from ....backend.runtime.scoped import make_room_for_module
from ....backend.runtime.serving import ManagedModel
from ....backend.weights.realising import is_in_files
from ..host_models import loaded_models
from ..loading.builders import must_load_whole
from ..loading.deferring import Loading, has_module, read_for_host
from ..monitoring.showing import refusing
from ..patching.attachment import attachment_of, name_of, source_paths
from ..patching.patcher import ManagedPatcher
from ..patching.session import open_session, session_of
from .adopting import CloneOptions, adopt, clone_options, give_back, is_adopted
from .foreseeing import Foresight
from .upcoming import ModelInput, Upcoming

log = logging.getLogger("memory_mode")

_TRAINED = "a node uses it with gradients, as training does"


def _has_weights(patcher: Any) -> bool:
    return has_module(patcher) and next(patcher.model.parameters(), None) is not None


def _is_loaded(patcher: Any) -> bool:
    return bool(patcher.loaded_size()) or session_of(patcher.model) is not None


def _model_of(patcher: Any) -> ManagedModel | None:
    if not isinstance(patcher, ManagedPatcher) or attachment_of(patcher) is None:
        return None
    return open_session(patcher, patcher.attachment).model


class Sharing:
    """Stands around the host's loading of models, for one prompt."""

    def __init__(self, account: BudgetAccount, needs: Upcoming, foresight: Foresight) -> None:
        self._foresight, self._has_foreseen = foresight, False
        account.budget.foresee = foresight.demands
        self._manager = account.pool.manager
        self._account, self._budget, self._needs = account, account.budget, needs
        self.node_id: str | None = None
        self.loading: Loading | None = None
        self.is_host_moving = False
        self._waiting: list[Any] = []  # asked for in one call of the host's, and not yet loaded
        self._upcoming: list[ModelInput] = []
        self._experts: weakref.WeakValueDictionary[tuple[type, int, Device], ManagedModel]
        self._experts = weakref.WeakValueDictionary()
        self._reading: ReadAhead | None = None

    def take(self, patcher: Any, owner: Any = None) -> None:
        """With no figure to hold, Dynamic VRAM does as well as we would."""
        if isinstance(patcher, ManagedPatcher) or not _has_weights(patcher):
            return
        self._account.open(patcher.load_device)
        if self.loading is not None:
            self.loading.note(patcher)
        if patcher.is_dynamic() and not self._account.has_figures:
            read_for_host(patcher.model)
        elif reason := adopt(patcher, owner):
            self._leave_to_host(patcher, reason)

    def start_loading(self) -> Loading:
        account = self._account
        takes_models = account.has_figures or not comfy.memory_management.aimdo_enabled
        self.loading = Loading(defers=takes_models and account.budget.ram is not None)
        return self.loading

    def stop_loading(self, is_complete: bool) -> None:
        """A model is adopted when it is first needed, or now if the host lists it as loaded.

        A loader that failed or waits may yet keep a model.
        """
        loading, self.loading = self.loading, None
        if loading is None:
            return
        loading.stop()
        for patcher in loading.patchers:
            if is_complete or is_in_files(patcher.model):  # noting a blank one would allocate it
                loading.note(patcher)
        if is_complete:
            listed = [loaded.model for loaded in loaded_models()]
            for patcher in (patcher for patcher in loading.patchers if patcher in listed):
                self.take(patcher)

    def clone(self, original: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
        """To leave Dynamic VRAM, as hooks and `torch.compile` must, the host loads a file again."""
        leaves = clone_options(*args, **kwargs) == CloneOptions(disable_dynamic=True)
        if leaves and patcher.is_dynamic():
            return self.load_again(original, patcher, *args, **kwargs)
        return original(patcher, *args, **kwargs)

    def load_again(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around a clone that reads its file again, as one for another card does."""
        if self.loading is not None:
            return original(*args, **kwargs)
        loading, twin = self.start_loading(), None
        try:
            twin = original(*args, **kwargs)
        finally:
            # Other modules' patchers are cloned on the way, and did not come from this file.
            loading.patchers[:] = [each for each in loading.patchers if each.parent is None]
            self.stop_loading(is_complete=twin is not None)
        return twin

    def _leave_to_host(self, patcher: Any, reason: str) -> None:
        name = name_of(patcher, source_paths(patcher))
        if name not in self._account.left_to_host:
            log.warning("Memory Mode leaves %s to ComfyUI: %s.", name, reason)
        self._account.left_to_host[name] = reason
        read_for_host(patcher.model)

    def asked_for(self, original: Callable[..., None], loaded: Any, patcher: Any) -> None:
        """The host makes an entry for each model of a call before it loads the first."""
        self._account.open(patcher.load_device)
        is_being_built = self.loading is not None and patcher in self.loading.patchers
        if _has_weights(patcher) and not (is_being_built and patcher.load_device.type == "cpu"):
            self._prepare(patcher)
        original(loaded, patcher)

    def _prepare(self, patcher: Any) -> None:
        if not self._waiting:
            self._budget.in_use.clear()
            self._upcoming = self._needs.after(self.node_id or "")
            # A node may go on to any of its other models, as from a VAE to its text encoder.
            needs = *self._needs.of_node(self.node_id or ""), *self._upcoming
            others = (need.patcher.model for need in needs if need.patcher is not patcher)
            self._budget.upcoming = list(dict.fromkeys(map(self._manager.id_of, others)))
        session = session_of(patcher.model)
        if session and self._reading and self._reading.wants(session.model):
            self.stop_reading()
        if torch.is_grad_enabled() and (is_adopted(patcher) or attachment_of(patcher) is None):
            if is_adopted(patcher):
                give_back(patcher)
            self._leave_to_host(patcher, _TRAINED)
            return
        owners = (n.owner for n in self._needs.of_node(self.node_id or "") if n.patcher is patcher)
        self.take(patcher, next(owners, None))
        for need in self._upcoming:  # from here on, the copies that their loaders keep are counted
            if need.patcher.model is not patcher.model and not _is_loaded(need.patcher):
                self.take(*need)
        if (model := _model_of(patcher)) is not None:
            self._waiting.append(patcher)
            self._budget.in_use[model] = 0

    def load(
        self,
        original: Callable[..., Any],
        loaded: Any,
        offered: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        patcher, model = loaded.model, _model_of(loaded.model)
        self._waiting = [other for other in self._waiting if other is not patcher]
        offered = kwargs.pop("lowvram_model_memory", offered)
        try:
            self.is_host_moving = True
            if model is not None:
                self._pass_on_needs(patcher, model)
                self._check_ram(patcher, model)
                self._foresee(model)
                offered = self._share(patcher, offered)
            elif offered and _has_weights(patcher) and must_load_whole(patcher):
                inference = comfy.model_management.minimum_inference_memory()
                offered = max(offered, Device.of(loaded.device).free_bytes() - inference)
            # The host's reserve is that of the card which is current.
            with model.device.as_current() if model else contextlib.nullcontext():
                result = original(loaded, offered, *args, **kwargs)
        except BaseException:
            self._waiting = []
            raise
        finally:
            self.is_host_moving = False
        if model is not None and not self._waiting:
            self._read_ahead(model)
        return result

    def _foresee(self, model: ManagedModel) -> None:
        """The whole prompt at its first load. A VAE's latent may be known only in its own node."""
        if model.device.has_streams and not self._has_foreseen:
            self._has_foreseen = True
            for card in dict.fromkeys([model.device, *self._budget.cards]):
                self._foresight.check(model.manager.pool(card))
        elif model.device.has_streams and model.label.kind == "vae" and self.node_id:
            self._foresight.check(model.pool, self.node_id)

    def _pass_on_needs(self, patcher: Any, model: ManagedModel) -> None:
        """A second expert starts from what the first one's steps needed, and not from a guess."""
        kind = type(patcher.model), patcher.stock_size(), model.device
        earlier = self._experts.setdefault(kind, model)
        model.needs = earlier.needs

    def _check_ram(self, patcher: Any, model: ManagedModel) -> None:
        total = self._budget.ram
        if total is None or total.is_auto:
            return
        together = sum(other.least_ram_bytes for other in self._in_use())
        if together > total.nbytes:
            later = (session_of(need.patcher.model) for need in self._upcoming)
            least = max([together, *(s.model.least_ram_bytes for s in later if s is not None)])
            with refusing(total.node_id):
                raise self._budget.too_small(total, patcher.attachment.label.title, least)

    def _in_use(self) -> list[ManagedModel]:
        return [model for model in self._budget.in_use if isinstance(model, ManagedModel)]

    def _share(self, patcher: Any, offered: float) -> float:
        """The host offers all to the first model of a call. Each gets room by its size instead."""
        mates = {other: model for other in self._waiting if (model := _model_of(other))}
        size = patcher.stock_size()
        whole = size + sum(other.stock_size() for other in mates)
        self._budget.in_use.update(dict.fromkeys(self._in_use(), 0))
        for other, model in mates.items():
            fair = (self._budget.ram_limit or 0) * other.stock_size() // whole
            self._budget.in_use[model] = max(min(fair, other.stock_size()), model.least_ram_bytes)
        beside = [other for other in mates if other.load_device == patcher.load_device]
        if not beside or not offered:  # 0 asks for a full load
            return offered
        held, whole = patcher.loaded_size(), size + sum(other.stock_size() for other in beside)
        room = offered + held + sum(other.loaded_size() for other in beside)
        return offered if room >= whole else (room * size / whole - held) or 0.1

    def free_memory(
        self,
        original: Callable[..., Any],
        memory_required: float,
        device: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Models with no consumer left go first, and then those that are needed latest."""
        keep = list(kwargs.pop("keep_loaded", args[0] if args else ()))
        unloaded, was_moving = [], self.is_host_moving
        try:
            self.is_host_moving = True
            needed = self._budget.upcoming if memory_required < UNLIMITED else ()
            for count in range(len(needed), -1, -1):
                alive = (entry for entry in loaded_models() if has_module(entry.model))
                spared = [e for e in alive if self._manager.id_of(e.model.model) in needed[:count]]
                if spared or not count:
                    with self._manager.moving():
                        unloaded += original(
                            memory_required, device, keep + spared, *args[1:], **kwargs
                        )
        finally:
            self.is_host_moving = was_moving
        return unloaded

    def total_memory(
        self, original: Callable[..., Any], dev: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """The host sizes a video's tiles by it. A loader chooses dtypes by it, and is cached."""
        answer = original(dev, *args, **kwargs)
        pool = self._account.pool_of(self._account.pool.device.target.type if dev is None else dev)
        if self.loading is not None or pool is None or (limit := pool.limit) is None:
            return answer
        total, *cached = answer if isinstance(answer, tuple) else (answer,)
        return (min(total, limit), *cached) if cached else min(total, limit)

    def move(self, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """Another pack is moving a model of its own, perhaps to a card. Ours make way."""
        named = (v for v in (*args, *kwargs.values()) if type(v) in (str, torch.device, int))
        pool = self._account.pool_of(next(named, "cuda" if original.__name__ == "cuda" else "cpu"))
        if pool is not None and not (self.is_host_moving or self._manager.host.owns(module)):
            tensors = (*module.parameters(), *module.buffers())
            if nbytes := sum(t.nbytes for t in tensors if t.device != pool.device.target):
                self._account.open(pool.device.target)
                inference = int(comfy.model_management.minimum_inference_memory())
                with because(Why.ROOM_FOR_MODEL, type(module).__name__):
                    make_room_for_module(nbytes, inference, pool, ours_only=True)
        return original(module, *args, **kwargs)

    def _read_ahead(self, running: ManagedModel) -> None:
        """Not while the running model needs the disk itself."""
        self.stop_reading()
        if self._budget.ram is None or any(map(reads_at_each_step, self._in_use())):
            return
        models = []
        for patcher, owner in self._upcoming:
            session = session_of(patcher.model)
            if session is None or session.model not in self._budget.in_use:
                self.take(patcher, owner)
                if isinstance(patcher, ManagedPatcher):
                    with contextlib.suppress(MemoryModeError):  # its own load will say so
                        session = open_session(patcher, patcher.attachment)
                        if session.expect(patcher, patcher.attachment):
                            models.append(session.model)
        with contextlib.suppress(MemoryModeError):
            self._reading = ReadAhead(running, models)

    def stop_reading(self) -> None:
        if self._reading is not None:
            self._reading.stop()
            self._reading = None

    def node_stopped(self) -> None:
        """Nothing of the node's inputs may be held, or the host's cache could not free them."""
        self._waiting, self._upcoming, self.node_id = [], [], None
        self._budget.in_use.clear()
