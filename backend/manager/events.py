"""A bounded account of why weights moved."""

from __future__ import annotations

import itertools
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum

from ..transfer.meter import Meter
from .labels import Identity, Label

_EVENTS_KEPT = 500
_ABSENCES_KEPT = 1024


class Why(Enum):
    """Each kind of cause, with its wording. `{}` is the cause's subject."""

    FIRST_USE = "it was used for the first time{}"
    OTHER_LOADER = "its file was asked for by another loader, or with other options"
    MORE_ROOM = "there was room for more of it"
    NEEDED_NEXT = "it runs next, so it was read into spare RAM"
    BUDGET_CHANGED = "the Memory Budget changed"
    WEIGHTS_CHANGED = "its LoRAs or weights changed"
    LIMITS_CHANGED = "its policy or the free memory changed"
    SCHEDULE_CHANGED = "its calls showed a better way to stream it"
    PAUSED = "the workflow was paused"
    OTHER_PROGRAM = "another program took the memory"
    TAKEN_OVER = "Memory Mode took it over from ComfyUI"
    OTHER_WORK = "other work needed the memory"
    ROOM_FOR_MODEL = "{} needed room"
    ROOM_FOR_ACTIVATIONS = "{} needed room for activations"
    OUT_OF_MEMORY = "{} ran out of device memory"
    TURN = "{} took its turn on the device"
    AFTER_USE = "its after_use is {}"
    ASKED = "{} asked for it"
    CALLED = "{} was called"
    GROUP = "its group was told to offload"
    IDLE = "nothing had run for {} min"
    SCOPE_BEGAN = "a memory scope began"
    SCOPE_ENDED = "its memory scope ended"
    HOST_NEEDED_ROOM = "ComfyUI needed room for {}"
    HOST_MADE_ROOM = "ComfyUI made room for {}"
    HOST_DECIDED = "ComfyUI decided so {}"
    HOST_UNLOADED = "ComfyUI unloaded it"
    HOST_DROPPED = "ComfyUI dropped its {} from the node cache"
    DISCARDED = "nothing referred to it any more"
    UNLOAD_PRESSED = '"Unload models" was pressed'
    STOCK_BRANCH = "a branch without a Memory Mode node used the same model"


@dataclass(frozen=True)
class Cause:
    """Why weights moved. If they came back, it is the cause for which they had left."""

    why: Why
    subject: str = ""
    is_return: bool = False

    def returning(self) -> Cause:
        return replace(self, is_return=True)

    def __str__(self) -> str:
        return "it had left because " * self.is_return + self.why.value.format(self.subject)


DROPPED = Cause(Why.HOST_DROPPED, "loader")

# Why each model will next be loaded: by its id, and by its files and role for a later copy.
_why_absent: OrderedDict[str | Identity | None, Cause | None] = OrderedDict()
_cause: ContextVar[Cause | None] = ContextVar("memory_mode_cause", default=None)
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Event:
    """One move of one model's weights."""

    kind: str  # load, reread (a load that read the file again), evict, or release (from RAM)
    model_id: str
    label: Label
    nbytes: int
    seconds: float | None
    cause: Cause
    time: float = field(default_factory=time.time)
    number: int = field(default_factory=lambda: next(_numbers))


EVENTS: deque[Event] = deque(maxlen=_EVENTS_KEPT)


@contextmanager
def because(why: Why, subject: str = "") -> Iterator[None]:
    """Gives the events inside their cause. The outermost one stands, as it is the reason."""
    token = _cause.set(current_cause(Cause(why, subject)))
    try:
        yield
    finally:
        _cause.reset(token)


def current_cause(otherwise: Cause) -> Cause:
    return _cause.get() or otherwise


def note_departure(model_id: str, label: Label, cause: Cause) -> None:
    """Remembers `cause` for the model's next load, and for that of any later copy of its file."""
    is_replanning = cause.why in (Why.LIMITS_CHANGED, Why.SCHEDULE_CHANGED)
    if not (is_replanning and _why_absent.get(model_id)):  # that only tidies up for the return
        _remember(model_id, label, cause, cause)


def has_arrived_before(model_id: str) -> bool:
    return model_id in _why_absent


def note_arrival(model_id: str, label: Label, otherwise: Cause) -> Cause:
    """Says why the model is being loaded. `otherwise` is for one that had not left."""
    if model_id in _why_absent:
        cause = _why_absent.get(model_id) or otherwise
    else:
        # Without a file to know it by, a model that the host built may have run before.
        is_unknown = label.identity is None and label.owner == "comfyui"
        first = Cause(Why.FIRST_USE, " since its node built it" * is_unknown)
        cause = _why_absent.get(label.identity) or first
    _remember(model_id, label, None, Cause(Why.OTHER_LOADER))
    return cause


def _remember(model_id: str, label: Label, own: Cause | None, for_a_copy: Cause) -> None:
    for key, cause in ((model_id, own), (label.identity, for_a_copy)):
        if key is not None:
            _why_absent.pop(key, None)
            _why_absent[key] = cause
    while len(_why_absent) > _ABSENCES_KEPT:
        _why_absent.popitem(last=False)


@dataclass
class _Holding:
    """What a model held after its last move."""

    label: Label | None = None
    nbytes: int = 0


def _note_collected(model_id: str, holding: _Holding) -> None:
    if holding.label is not None and holding.nbytes:
        is_a_nodes = holding.label.kind != "module" or holding.label.node_id is not None
        cause = DROPPED if is_a_nodes else Cause(Why.DISCARDED)
        note_departure(model_id, holding.label, cause.returning())
        EVENTS.append(Event("release", model_id, holding.label, holding.nbytes, None, cause))


class Recorder:
    """Makes events of one model's moves. Their bytes are the device's, or else RAM's."""

    def __init__(self, model_id: str, meter: Meter) -> None:
        self._id, self._meter, self._holding = model_id, meter, _Holding()
        weakref.finalize(self, _note_collected, model_id, self._holding).atexit = False

    @contextmanager
    def moves(self, label: Label) -> Iterator[None]:
        meter, started = self._meter, time.perf_counter()
        on_device, in_ram, read = meter.device_bytes, meter.ram_bytes, meter.disk_read_bytes
        yield
        self._holding.label, self._holding.nbytes = label, max(meter.device_bytes, meter.ram_bytes)
        on_device, in_ram = meter.device_bytes - on_device, meter.ram_bytes - in_ram
        change = on_device or in_ram
        if change < 0:
            kind, cause = "evict" if on_device else "release", current_cause(Cause(Why.OTHER_WORK))
            note_departure(self._id, label, cause.returning())
        elif change > 0:
            cause = note_arrival(self._id, label, current_cause(Cause(Why.MORE_ROOM)))
            is_again = cause.is_return or (read > 0 and cause.why is Why.WEIGHTS_CHANGED)
            reads = meter.disk_read_bytes > read or meter.is_reading
            kind = "reread" if is_again and reads else "load"
        if change:
            seconds = time.perf_counter() - started
            EVENTS.append(Event(kind, self._id, label, abs(change), seconds, cause))

    def forget(self) -> None:
        """The model has been emptied for good, so its collection is no move."""
        self._holding.nbytes = 0
