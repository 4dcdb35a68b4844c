"""The engine's hold on one host module, which all of a patcher's clones share.

Note [Takeover]
The host does not tell us when a stock clone of our patcher loads. But every patcher, dynamic or
not, first replays the `backup` table that clones share, to undo the last one's work. We put the
original weights there, which is also where merges look for them, behind a first entry whose
replay makes us let go.
"""

from __future__ import annotations

import contextlib
import functools
import time
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.model_management
import comfy.ops
import comfy.utils
import torch

from ....backend.errors import PolicyError
from ....backend.hardware.device import Device
from ....backend.manager.events import Why, because
from ....backend.manager.manager import MANAGER
from ....backend.manager.pools import Pool
from ....backend.planning.plan import Plan, UnitSize
from ....backend.planning.policy import LoraMode, Mode
from ....backend.runtime.interception import Interception
from ....backend.runtime.inventory import Rules
from ....backend.runtime.options import is_torch_linear
from ....backend.runtime.profiling import files_of
from ....backend.runtime.serving import ManagedModel
from ....backend.weights.formats.gguf import is_gguf
from .. import private
from .attachment import Attachment, Lineage
from .describing import Describer, wants_file
from .layer_state import LayerState
from .merge_room import most_merge_bytes, within_room
from .merging import HookPatches, Layers, loras_of, with_hooks
from .refusals import fits_the_limit
from .room import RoomGuard, entry_points, room_at_load

_ATTRIBUTE = "memory_mode_session"
_TAKEOVER_KEY = f"{_ATTRIBUTE}.taken_over"
_QUIET_LOAD_SECONDS = 0.5
_NO_HOOKS: HookPatches = {}


class _Backup(NamedTuple):
    """An entry of the table from which a patcher restores the original weights."""

    weight: torch.Tensor
    inplace_update: bool = False


def _replayable(weight: Any) -> Any:
    """In inference mode, torch makes no parameter of a quantised weight that was built outside."""
    is_wrapper = hasattr(weight, "__tensor_flatten__")
    if not is_wrapper or weight.is_inference() or not torch.is_inference_mode_enabled():
        return weight
    names, context = weight.__tensor_flatten__()
    inner = {name: getattr(weight, name) for name in names}
    return weight.__tensor_unflatten__(inner, context, weight.size(), weight.stride())


def session_of(module: torch.nn.Module) -> Session | None:
    session = vars(module).get(_ATTRIBUTE)
    return session if isinstance(session, Session) else None


def open_session(patcher: Any, attachment: Attachment) -> Session:
    session, device = session_of(patcher.model), Device.of(patcher.load_device)
    if session is not None and session.model.device != device:
        session.close()
        session = None
    session = session or Session(patcher.model, MANAGER.pool(device), attachment)
    session.follow(attachment.lineage)
    return session


def rules_for(
    patcher: Any,
    attachment: Attachment,
    layers: Layers,
    guess: bool,
    hooks: HookPatches = _NO_HOOKS,
) -> Rules:
    def model() -> ManagedModel:
        session: Session = vars(module)[_ATTRIBUTE]
        return session.model

    module, pool = weakref.proxy(patcher.model), MANAGER.pool(Device.of(patcher.load_device))
    loras = loras_of(patcher, layers, attachment.policy.lora is LoraMode.RUNTIME)
    patches = with_hooks(patcher, loras.merged, hooks)
    return Rules(
        borrowed=True,
        describe=Describer(attachment, pool.device, guess),
        patches=within_room(patches, most_merge_bytes(pool, attachment.policy), model),
        adapters=loras.beside,
        is_plain_linear=_is_plain_linear,
    )


def _is_plain_linear(layer: torch.nn.Module) -> bool:
    is_the_hosts = type(layer).forward is comfy.ops.disable_weight_init.Linear.forward
    has_wrappers = getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None)
    return not has_wrappers and (is_the_hosts or is_torch_linear(layer))


class _LoadProgress:
    """The host's progress bar, for loads that are long enough to need one."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if self._bar is None and time.monotonic() - self._started > _QUIET_LOAD_SECONDS:
            self._bar = comfy.utils.ProgressBar(total)
        if self._bar is not None:
            self._bar.update_absolute(done, total)


class Session:
    """Attaches the engine to a module while one of our patchers has it loaded."""

    def __init__(self, module: torch.nn.Module, pool: Pool, attachment: Attachment) -> None:
        self.model = ManagedModel(module, pool, attachment.label, Rules(borrowed=True))
        self.is_attached = False
        self.free_when_asked: dict[torch.device, int] = {}  # first, since its latest load
        self._has_host_copy = not attachment.deferred
        # Under a budget, a loader's mapping of the file is no reason to drop our RAM copies.
        is_mapped = attachment.dynamic_class is not None or any(map(is_gguf, attachment.paths))
        self._keeps_copies = attachment.deferred or (is_mapped and attachment.adoption is not None)
        self._lineages: set[int] = set()
        self._owner: int | None = None
        self._configured: tuple[Any, bool] | None = None  # patches_uuid, and whether files count
        self._previewed: Any = None  # the patches_uuid that a detached model is configured for
        self._backup: dict[str, Any] = {}
        self._hooks: HookPatches = {}
        self._merge_room: int | None = None
        self._layers = LayerState()
        self._guards: list[Interception] = []
        this = weakref.ref(self)
        self.model.on_change = lambda: session._tell_host() if (session := this()) else None
        vars(module)[_ATTRIBUTE] = self

    def follow(self, lineage: Lineage) -> None:
        if id(lineage) not in self._lineages:
            self._lineages.add(id(lineage))
            weakref.finalize(lineage, _lineage_ended, weakref.ref(self), id(lineage)).atexit = False

    def lineage_ended(self, lineage_id: int) -> None:
        """A stock parent now stands for the module in the host's list, and knows nothing of us."""
        self._lineages.discard(lineage_id)
        if not self._lineages:
            self.close(in_finaliser=True)
        elif lineage_id == self._owner:
            self.detach(in_finaliser=True)

    def _guessed_rules(self, patcher: Any, attachment: Attachment) -> Rules:
        layers = private.loadable_layers(patcher) if patcher.patches else ()
        return rules_for(patcher, attachment, layers, guess=True)

    def sizes_for(self, patcher: Any) -> Sequence[UnitSize]:
        if self.is_attached and self._configured and self._configured[0] == patcher.patches_uuid:
            return self.model.inventory.sizes
        attachment = patcher.attachment
        return self.model.sizes_under(attachment.policy, self._guessed_rules(patcher, attachment))

    def device_bytes_for(self, patcher: Any, attachment: Attachment) -> int:
        rules = self._guessed_rules(patcher, attachment)
        return self.model.check(attachment.policy, rules).peak_bytes

    def preview(self, patcher: Any, attachment: Attachment) -> Plan:
        """Checks the policy before any work. A loaded model is left as it is."""
        rules = self._guessed_rules(patcher, attachment)
        plan = self.model.check(attachment.policy, rules)
        assert isinstance(rules.describe, Describer)
        if attachment.policy.mode is Mode.DISK and not rules.describe.found_in_file:
            raise PolicyError(_no_file_message(attachment))
        if not self.is_attached and patcher.model.current_weight_patches_uuid is None:
            self.model.label = attachment.label
            self.model.configure(attachment.policy, rules)
            self._previewed = patcher.patches_uuid
            if not self._keeps_copies:
                self.model.forget()
        return plan

    def expect(self, patcher: Any, attachment: Attachment) -> bool:
        """Takes on the patcher's LoRAs, so that weights read now serve its load. False if not."""
        if self.is_attached:
            return self._configured is not None and self._configured[0] == patcher.patches_uuid
        if self._keeps_copies and patcher.model.current_weight_patches_uuid is None:
            if self._previewed != patcher.patches_uuid:
                self.preview(patcher, attachment)
            return True
        return False

    def load(self, patcher: Any, attachment: Attachment, offered: float) -> None:
        """The module must hold no other patcher's work, unless that patcher is ours."""
        self._owner, self.free_when_asked, self._previewed = id(attachment.lineage), {}, None
        device_room = room_at_load(self.model, attachment.policy, offered)
        left = self.model.pool.free_bytes() + self.model.held_bytes - offered
        wanted = patcher.patches_uuid, wants_file(attachment, self.model.device)
        if self._configured is not None and self._configured[1] != wanted[1]:
            self.detach()
        if self._has_host_copy and any(
            f.has_changed() for f in files_of(self.model.inventory.units)
        ):
            self.detach()  # the host's copy still has the model as it was loaded
            self.model.forget()
        merge_room = bool(patcher.patches) and most_merge_bytes(self.model.pool, attachment.policy)
        is_new = wanted != self._configured or bool(self._hooks) or merge_room != self._merge_room
        self._configured, self._hooks, self._merge_room = wanted, {}, merge_room
        self.is_attached, self._backup = True, patcher.backup
        self.model.label = attachment.label
        if is_new:
            self._configure(patcher, attachment)
        else:
            self.model.configure(attachment.policy)
        self._publish_originals()
        if fits_the_limit(self.model):
            self._make_least_room()
            self.model.load(device_room, _LoadProgress())
        else:
            self.model.attach()  # its first call is refused, which can count the activations too
        self._guard(patcher.model, RoomGuard(self.model, int(left) if left > 0 else None))
        patcher.model.current_weight_patches_uuid = patcher.patches_uuid

    def _make_least_room(self) -> None:
        """A model that the host has just loaded beside this one may have left it too little."""
        model = self.model
        if model.manager.budget is not None and not model.device.is_cpu:
            with because(Why.ROOM_FOR_MODEL, model.label.title):
                missing = model.least_device_bytes - model.held_bytes
                model.pool.make_room(missing, [model], ours_only=True)
            model.device.empty_cache()  # the last call's cache would count on top of the weights

    def set_hooks(self, patcher: Any, hooks: HookPatches) -> None:
        """Hook LoRAs change during sampling. Their weights are merged again at the next call."""
        if hooks or self._hooks:
            self._hooks = hooks
            self._configure(patcher, patcher.attachment)

    def _configure(self, patcher: Any, attachment: Attachment) -> None:
        layers = private.loadable_layers(patcher)
        rules = rules_for(patcher, attachment, layers, guess=False, hooks=self._hooks)
        self._layers.apply(patcher, layers, self.model.device.target)
        self.model.configure(attachment.policy, rules)

    def _publish_originals(self) -> None:
        """See Note [Takeover]. Replaying a tied weight would untie it, so those are left out."""
        self._backup.clear()
        self._backup[_TAKEOVER_KEY] = _Backup(torch.zeros(()))
        for unit in self.model.inventory.units:
            for weight in unit.weights:
                if not (weight.is_buffer or weight.is_adapter) and len(weight.bindings) == 1:
                    assert weight.original is not None
                    self._backup[weight.key] = _Backup(weight.original)

    def _guard(self, module: torch.nn.Module, guard: RoomGuard) -> None:
        self._unguard()
        for method in entry_points(module):
            self._guards.append(Interception(module, method, functools.partial(guard, method)))

    def _unguard(self) -> None:
        while self._guards:
            self._guards.pop().remove()

    def _tell_host(self) -> None:
        module: Any = self.model.module
        if module is not None and self.is_attached:
            module.model_loaded_weight_memory = self.model.held_bytes
            module.device = self.model.device.target

    def detach(self, in_finaliser: bool = False) -> None:
        """Gives the module back as it came."""
        if self._let_go(in_finaliser):
            self._backup.clear()

    def _let_go(self, in_finaliser: bool = False) -> bool:
        if not self.is_attached:
            return False
        self._unguard()
        self.model.detach(self._keeps_copies and not self.model.device.is_cpu, in_finaliser)
        self._layers.undo()
        self._publish_edits()
        if not self._keeps_copies:
            # When the host moves its weights, our references would keep the old copy alive.
            self.model.forget()
        self.is_attached, self._configured, self._owner, self._hooks = False, None, None, {}
        module: Any = self.model.module
        if module is not None:
            module.model_loaded_weight_memory = 0
            module.current_weight_patches_uuid = None
            module.device = torch.device("cpu")
        return True

    def _publish_edits(self) -> None:
        for unit in self.model.inventory.units:
            for weight in unit.weights:
                if weight.key in self._backup and weight.original is not None:
                    self._backup[weight.key] = _Backup(weight.original)

    @property
    def taken_over(self) -> None:
        return None

    @taken_over.setter
    def taken_over(self, _: object) -> None:
        """See Note [Takeover]. The host is reading the table, and empties it itself."""
        with because(Why.STOCK_BRANCH):
            self._let_go()
        for key, entry in self._backup.items():
            self._backup[key] = entry._replace(weight=_replayable(entry.weight))

    def close(self, in_finaliser: bool = False) -> None:
        self.detach(in_finaliser)
        self.model.forget()
        self.model.manager.discard(self.model)
        module = self.model.module
        if module is not None and session_of(module) is self:
            del vars(module)[_ATTRIBUTE]

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        return types.SimpleNamespace()


def _lineage_ended(session_ref: weakref.ref[Session], lineage_id: int) -> None:
    session = session_ref()
    if session is not None:
        with (
            contextlib.suppress(ReferenceError),
            because(Why.HOST_DROPPED, "node"),
        ):
            session.lineage_ended(lineage_id)


def _no_file_message(attachment: Attachment) -> str:
    name, loader = attachment.label.name, attachment.label.leaner_loader
    if not attachment.paths:
        cause = f"{name} was not loaded from a single file, or its loader did not say which"
    else:
        cause = f"{name} is not a safetensors or GGUF file that holds the weights as they are"
    remedy = f'Load a safetensors file with "{loader}"' if loader else "Use a safetensors file"
    return f"Mode 'disk' needs a file to read from, but {cause}. {remedy}, or choose mode 'stream'."
