"""A CUDA card behind the simulated machine's interface, as far as a real card can follow it."""

import contextlib
import copy
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ONLY_SIMULATED = {"races": "its check of races"}
_ONLY_SIMULATED |= dict.fromkeys(
    ("now", "elapsed", "link_rate", "flop_rate", "host_time"), "its virtual clock"
)


def _skip(name):
    pytest.skip(f"needs the simulated device, for {_ONLY_SIMULATED.get(name, f'its {name}')}")


class _Pins:
    """CUDA's pinning calls, counted. A pin that is to fail is refused by the driver itself."""

    def __init__(self, card):
        self._card, self._runtime, self._count = card, torch.cuda.cudart(), 0
        self.sizes = {}

    def __getattr__(self, name):
        return getattr(self._runtime, name)

    def cudaHostRegister(self, address, nbytes, flags):
        self._count += 1
        card = self._card
        if self._count in card.failing_pins or not card.on_fits(0, nbytes, 0, "registered"):
            # Pinning a range twice fails, and leaves the error for the next launch to report.
            first = self._runtime.cudaHostRegister(address, nbytes, flags)
            status = self._runtime.cudaHostRegister(address, nbytes, flags)
            if int(first) == 0:
                self._runtime.cudaHostUnregister(address)
        else:
            status = self._runtime.cudaHostRegister(address, nbytes, flags)
        if int(status) == 0:
            self.sizes[address] = nbytes
        return status

    def cudaHostUnregister(self, address):
        status = self._runtime.cudaHostUnregister(address)
        if int(status) == 0:
            self.sizes.pop(address, None)
        return status


class _Limit(TorchDispatchMode):
    """An operation whose result passes the capacity ends in the allocator's own error."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self._card.used
        result = func(*args, **(kwargs or {}))
        grown = self._card.used - before
        if grown > 0 and not self._card.on_fits(0, grown, 0, "device"):
            del result
            torch.empty(2 * self._card.real_capacity, dtype=torch.uint8, device="cuda")
        return result


class RealCard:
    """A test that asks for what only the simulated device has is skipped at that point.

    The small models' layers are far smaller than the blocks that CUDA's allocators take from the
    driver, so `capacity` is planted above them. `test_full_card.py` fills the card itself.
    """

    _SETTINGS = ("capacity", "pin_limit", "failing_pins", "on_fits")

    def __init__(self):
        stats = torch.cuda.memory_stats_as_nested_dict
        vars(self).update(
            real_capacity=torch.cuda.mem_get_info()[1],
            _stats=stats,
            _before=stats()["allocated_bytes"]["all"]["current"],
            _patch=pytest.MonkeyPatch(),
            _limit=contextlib.ExitStack(),
            _is_limited=False,
            _pins=_Pins(self),
            failing_pins=set(),
            pin_limit=1 << 60,
        )
        vars(self)["capacity"] = self.real_capacity
        self._patch.setattr(torch.cuda, "cudart", lambda: self._pins)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        _skip(name)

    def __setattr__(self, name, value):
        if name not in self._SETTINGS:
            _skip(name)
        vars(self)[name] = value
        if name == "capacity" and not self._is_limited:
            vars(self)["_is_limited"] = True
            self._plant_limit()

    @property
    def used(self):
        return self._stats()["allocated_bytes"]["all"]["current"] - self._before

    @property
    def pinned(self):
        return sum(self._pins.sizes.values())

    def on_fits(self, current, nbytes, unused, kind):
        """An allocation on the device is asked about once it is made, and a pin beforehand."""
        if kind == "device":
            return self.used <= self.capacity
        return self.pinned + nbytes <= self.pin_limit

    def reset(self, **settings):
        for name, value in settings.items():
            setattr(self, name, value)

    def synchronize(self):
        torch.cuda.synchronize()

    def close(self):
        self._limit.close()
        self._patch.undo()

    def _plant_limit(self):
        """The card's figures tell of the capacity too, and of an allocator that caches nothing."""
        real = torch.cuda.get_device_properties(0)
        fields = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}

        def properties(device=None):
            return types.SimpleNamespace(**fields | {"total_memory": self.capacity})

        def figures(device=None):
            return max(self.capacity - self.used, 0), self._before + self.capacity

        def stats(device=None):
            found = self._stats(device)
            return found | {"reserved_bytes": copy.deepcopy(found["allocated_bytes"])}

        self._patch.setattr(torch.cuda, "get_device_properties", properties)
        self._patch.setattr(torch.cuda, "mem_get_info", figures)
        self._patch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
        self._patch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
        self._limit.enter_context(_Limit(self))
