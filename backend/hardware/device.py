"""One description of CUDA, ROCm, XPU, MPS and the CPU."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from ..errors import PolicyError
from ..internals import get_allocator_settings, set_allocator_settings
from ..planning.plan import Topology
from . import nvml, ram

DeviceLike = torch.device | str | int

_LARGEST_SPLIT_MB = 24  # torch takes nothing below 20
_TRIAL_PIECES = 8  # a driver may refuse one block that is larger than the card
# Windows moves other programs' memory off the card for one that needs it. So a card that they have
# filled still runs a workflow, and we count on this much of it.
_SURE_SHARE = 1 / 4


def default_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        return torch.device("cpu")
    return _indexed(accelerator)


def _indexed(device: torch.device) -> torch.device:
    """The device as its tensors name it."""
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is not None:
        return device
    current = getattr(torch.get_device_module(device), "current_device", lambda: 0)
    return torch.device(device.type, current())


class Counters(NamedTuple):
    """Torch's counts of one device's bytes, at one moment."""

    allocated: int
    reserved: int
    peak_allocated: int

    def highest_since(self, earlier: Counters) -> int:
        """As far as counters that are never reset can show it."""
        reserved = self.reserved if self.reserved > earlier.reserved else 0
        peak = self.peak_allocated if self.peak_allocated > earlier.peak_allocated else 0
        return max(reserved, peak)


@dataclass(frozen=True)
class Device:
    """The device that a model computes on: what it can do, and how much memory it has."""

    target: torch.device
    topology: Topology

    @classmethod
    def of(cls, given: DeviceLike) -> Device:
        try:
            device = torch.device(given)
            module = torch.get_device_module(device)
            present = device.type == "cpu" or (
                module.is_available() and (device.index or 0) < module.device_count()
            )
        except (RuntimeError, TypeError, AttributeError):
            present = False
        if not present:
            raise PolicyError(
                f"There is no device {str(given)!r} to compute on. "
                f"Leave it out to use {default_device()}."
            )
        topology = {"cpu": Topology.CPU, "mps": Topology.UNIFIED}.get(device.type)
        return cls(_indexed(device), topology or Topology.DISCRETE)

    @property
    def is_cpu(self) -> bool:
        return self.topology is Topology.CPU

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.target)

    @property
    def number(self) -> int:
        return self.target.index or 0

    def cards(self) -> list[Device]:
        """All of this device's kind. Counting them makes no context on any."""
        if self.topology is not Topology.DISCRETE:
            return [] if self.is_cpu else [self]
        targets = (torch.device(self.target.type, n) for n in range(self.module.device_count()))
        return [Device(target, self.topology) for target in targets]

    @property
    def has_streams(self) -> bool:
        return self.topology is Topology.DISCRETE and hasattr(self.module, "Stream")

    @property
    def has_plain_pointers(self) -> bool:
        """Whether one buffer can be cut into separate storages. A Metal pointer is a handle."""
        return self.is_cpu or self.has_streams

    @property
    def has_spare_core(self) -> bool:
        usable = getattr(os, "sched_getaffinity", None)
        cores = len(usable(0)) if usable else os.cpu_count() or 1
        return not self.is_cpu or torch.get_num_threads() < cores

    def as_current(self) -> AbstractContextManager[Any]:
        """On whichever GPU is current, the runtime would first make a context of some 400 MB."""
        guard = getattr(self.module, "device", nullcontext)
        return cast(AbstractContextManager[Any], guard(self.target.index))

    def allocate(self, nbytes: int) -> torch.Tensor:
        if self.is_cpu:
            return ram.allocate(nbytes)
        with torch.inference_mode(False):  # only normal tensors count their in-place writes
            return torch.empty_strided((nbytes,), (1,), dtype=torch.uint8, device=self.target)

    def counter(self, name: str) -> int | None:
        """One of torch's memory counters, or None where this backend lacks it."""
        function = getattr(self.module, name, None)
        if function is None:
            return None
        try:
            return int(function() if self.target.type == "mps" else function(self.target))
        except RuntimeError:
            return None

    def _counts(self) -> tuple[int | None, int | None, int | None]:
        """The bytes allocated and reserved, and the most that were ever allocated."""
        if self.target.type == "mps":
            names = "current_allocated_memory", "driver_allocated_memory"
            return self.counter(names[0]), self.counter(names[1]), None
        # torch's own functions flatten and sort over a hundred counters to give one.
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            stats = self.module.memory_stats_as_nested_dict(self.target)
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            return allocated["current"], reserved["current"], allocated["peak"]
        peak = self.counter("max_memory_allocated")
        return self.counter("memory_allocated"), self.counter("memory_reserved"), peak

    def allocated_bytes(self) -> int | None:
        return self._counts()[0]

    def reserved_bytes(self) -> int | None:
        return self._counts()[1]

    def usage(self) -> Counters:
        return Counters(*(count or 0 for count in self._counts()))

    def total_bytes(self) -> int:
        if self.topology is Topology.DISCRETE:
            return int(self.module.get_device_properties(self.target).total_memory)
        return self.counter("recommended_max_memory") or ram.total_bytes()

    @property
    def _allocator(self) -> str:
        return str(getattr(self.module, "get_allocator_backend", str)())

    @property
    def caches_whole_blocks(self) -> bool:
        """Torch's own allocator cannot join freed blocks, so its cache outgrows its tensors."""
        return self._allocator == "native"

    def is_out_of_memory(self, error: BaseException) -> bool:
        """MPS reports a lack of memory as a plain RuntimeError."""
        is_from_mps = type(error) is RuntimeError and "MPS backend out of memory" in str(error)
        return is_from_mps or isinstance(error, torch.OutOfMemoryError)

    def can_allocate(self, nbytes: int) -> bool:
        """Found by trying, since nothing says whether a driver spills into RAM when it is full."""
        try:
            pieces = [self.allocate(-(-nbytes // _TRIAL_PIECES)) for _ in range(_TRIAL_PIECES)]
            pieces.clear()
        except torch.OutOfMemoryError:
            return False
        finally:
            self.empty_cache()
        return True

    @contextlib.contextmanager
    def keeping_blocks_whole(self) -> Iterator[None]:
        """Torch's own CUDA allocator cannot give back a large block of which it has lent a part.

        Paging frees and allocates large blocks of many sizes, and would soon find no room.
        """
        before = get_allocator_settings() if self.caches_whole_blocks else None
        if before is None or "expandable_segments:True" in before:
            yield
            return
        set_allocator_settings(f"{before},max_split_size_mb:{_LARGEST_SPLIT_MB}".lstrip(","))
        try:
            yield
        finally:
            set_allocator_settings(before)

    def free_bytes(self) -> int:
        """What torch could allocate now: the driver's free memory and its own idle cache."""
        if self.is_cpu:
            return ram.available_bytes()
        allocated, reserved, _ = self.usage()
        idle_cache = max(reserved - allocated, 0)
        if self.topology is Topology.UNIFIED:
            free, allowed = ram.available_bytes(), self.total_bytes()
        else:
            free, total = self._drivers_figures()
            allowed = int(total * self._allowed_share())
            if (beside_others := self._free_beside_others(free)) is not None:
                free = min(free, max(beside_others, int(total * _SURE_SHARE) - reserved))
        # Some Intel drivers report the same free memory whatever has been allocated.
        return min(free, max(allowed - reserved, 0)) + idle_cache

    def attainable_bytes(self) -> int:
        """What torch's tensors could take in all: what they have, and what is free."""
        return self.free_bytes() + self.usage().allocated

    def _drivers_figures(self) -> tuple[int, int]:
        try:
            free, total = self.module.mem_get_info(self.target)
        except (AttributeError, RuntimeError):  # some Intel drivers cannot say
            free = total = self.total_bytes()
        # NVIDIA's integrated GPUs count the page cache as used. AMD's have RAM set aside.
        properties = self.module.get_device_properties(self.target)
        if getattr(properties, "is_integrated", False) and not torch.version.hip:
            free = ram.available_bytes()
        return int(free), int(total)

    def _free_beside_others(self, free: int) -> int | None:
        """What other programs leave, where the driver's `free` does not count them."""
        properties = self.module.get_device_properties(self.target)
        if not hasattr(properties, "uuid") or getattr(properties, "is_integrated", False):
            return None
        return nvml.free_bytes(str(properties.uuid), free)  # it knows no other maker's card

    def _allowed_share(self) -> float:
        """As set by `set_per_process_memory_fraction`. Unset, some allocators give 0 or over 1."""
        try:
            return min(float(self.module.get_per_process_memory_fraction(self.target)), 1) or 1
        except (AttributeError, RuntimeError):
            return 1

    def name(self) -> str:
        if self.topology is Topology.DISCRETE:
            return str(self.module.get_device_properties(self.target).name)
        return self.target.type.upper()

    def idle_bytes(self) -> int:
        """What torch has from the driver and does not use."""
        return max((self.reserved_bytes() or 0) - (self.allocated_bytes() or 0), 0)

    def empty_cache(self) -> None:
        if not self.is_cpu:
            self.module.empty_cache()
