"""Gives the CUDA stand-in the disk and the RAM of a user's computer, in its real time.

The holes of sparse files are never really read or copied, so a model of any size takes no RAM here.
A read waits for the disk instead, and a ledger says what the computer's RAM would hold.
"""

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections import OrderedDict

import comfy.model_management
import torch

from memory_mode.backend.hardware import ram
from memory_mode.backend.hardware.pinning import Pins
from memory_mode.backend.hardware.scratch import is_scratch
from support.stand_in import host, machine

LARGE_BYTES, MAP_NORESERVE = 1 << 16, 0x4000
SYSTEM_BYTES = 2 << 30  # the system, a browser, and ComfyUI with nothing loaded


class Disk:
    """Serves one read after another, at its rate."""

    def __init__(self):
        self.rate, self.bytes_read = float("inf"), 0
        self._free_at, self._lock, self._preadv = 0.0, threading.Lock(), os.preadv

    def read(self, nbytes):
        with self._lock:
            self._free_at = due = max(machine.now(), self._free_at) + nbytes / self.rate
            self.bytes_read += nbytes
        machine.sleep_until(due)

    def preadv(self, descriptor, buffers, offset):
        """Memory Mode's reads. None is served from the page cache, for which it leaves no RAM."""
        nbytes = min(len(buffers[0]), os.fstat(descriptor).st_size - offset)
        self.read(nbytes)
        with contextlib.suppress(OSError):  # there is only a hole from here on
            if os.lseek(descriptor, offset, os.SEEK_DATA) < offset + nbytes:
                return self._preadv(descriptor, buffers, offset)
        return nbytes if nbytes >= LARGE_BYTES else self._preadv(descriptor, buffers, offset)


def _is_large(tensor):
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or hasattr(tensor, "tensor_type")
    return is_plain and tensor.is_cpu and tensor.nbytes >= LARGE_BYTES


class Ram:
    """Holds mapped files and, for stock, its copies of weights. The least recently used go first.

    That is the best case for stock: what leaves is not written to swap, and returns at the disk's
    full rate. Pinned tensors go last.
    """

    def __init__(self, disk):
        self._disk, self.capacity, self.holds_copies = disk, float("inf"), True
        self._sizes, self._resident = {}, OrderedDict()  # by address
        self.held_bytes = self.buffer_bytes = 0

    def knows(self, tensor):
        if not _is_large(tensor):
            return False
        storage = torch._C.TensorBase.untyped_storage(tensor)
        is_ours = hasattr(storage, ram.OUR_MAPPING) or is_scratch(storage.data_ptr())
        return _address(tensor) in self._sizes or not (storage.resizable() or is_ours)

    def touch(self, tensor, is_written=False):
        address = _address(tensor)
        if address not in self._sizes:
            self._sizes[address] = tensor.nbytes
            storage = torch._C.TensorBase.untyped_storage(tensor)
            weakref.finalize(storage, self._forget, address)
        if address not in self._resident:
            self._disk.read(0 if is_written else self._sizes[address])
            self.held_bytes += self._sizes[address]
        self._resident[address] = self._sizes[address]
        self._resident.move_to_end(address)
        pinned = comfy.model_management.PINNED_MEMORY
        while self.held_bytes > self.capacity:
            unpinned = (
                other for other in list(self._resident) if other not in pinned and other != address
            )
            self.held_bytes -= self._resident.pop(next(unpinned, next(iter(self._resident))))

    def _forget(self, address):
        del self._sizes[address]
        self.held_bytes -= self._resident.pop(address, 0)

    def note_buffer(self, nbytes):
        self.buffer_bytes += nbytes


_address = torch._C.TensorBase.data_ptr  # the method may be wrapped, by what watches for frames
DISK = Disk()
RAM = Ram(DISK)


def _copy(target, source, *args, original=torch.Tensor.copy_, **kwargs):
    is_known = RAM.knows(source)
    if is_known:
        RAM.touch(source)
    if RAM.holds_copies and _is_large(target) and (is_known or getattr(source, "is_cuda", False)):
        RAM.touch(target, is_written=True)
        if is_known:
            return target
    return original(target, source, *args, **kwargs)


def _to(source, *args, original=torch.Tensor.to, **kwargs):
    if not RAM.knows(source):
        result = original(source, *args, **kwargs)
        if not source.is_cuda:
            return result
    else:
        options = {name: value for name, value in kwargs.items() if name != "copy"}
        device, dtype, *_ = torch._C._nn._parse_to(*args, **options)
        stays = device is None or device.type == "cpu"
        if stays and dtype in (None, source.dtype) and not kwargs.get("copy"):
            return source
        if stays or device.type == "cuda":
            RAM.touch(source)
        is_skipped = stays and RAM.holds_copies
        result = (
            torch.empty_like(source, dtype=dtype)
            if is_skipped
            else original(source, *args, **kwargs)
        )
    if RAM.holds_copies and _is_large(result):
        RAM.touch(result, is_written=True)
    return result


def _pin(tensor, original=comfy.model_management.pin_memory):
    if (is_pinned := original(tensor)) and RAM.knows(tensor):
        RAM.touch(tensor)
    return is_pinned


def _map(filename, shared, nbytes):
    """Linux refuses a private mapping that is larger than its RAM, unless none is reserved."""
    with open(filename, "rb") as file:
        mapping = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()


def _allocate(nbytes, original=ram.allocate):
    """Memory Mode's own buffers are never written here, so the system does not count them."""
    buffer = original(nbytes)
    if nbytes >= LARGE_BYTES:
        RAM.note_buffer(nbytes)
        weakref.finalize(buffer.untyped_storage(), RAM.note_buffer, -nbytes)
    return buffer


def _staging(pins, nbytes, original=Pins.allocate, **options):
    """A copier's staging is written, so the system counts it. Pages of activations are not."""
    buffer = original(pins, nbytes, **options)
    if nbytes >= LARGE_BYTES and "displacing" in options:
        RAM.note_buffer(-nbytes)
        buffer.zero_()
        weakref.finalize(buffer.untyped_storage(), RAM.note_buffer, nbytes)
    return buffer


def build(vram, ram_bytes, room_bytes, disk_rate, link_rate, flop_rate, is_stock):
    """Once in a process. `room_bytes` is the RAM that models and frames may have."""
    host.run_whole_templates()
    rates = {"link_rate": link_rate, "flop_rate": flop_rate}
    machine.reset(capacity=vram, real_time=True, skips_downloads=True, **rates)
    DISK.rate, RAM.holds_copies = disk_rate, is_stock
    RAM.capacity = room_bytes if is_stock else float("inf")
    mmap.MADV_HUGEPAGE = mmap.MADV_NOHUGEPAGE  # or one small write would count as a large one
    os.preadv, time.perf_counter = DISK.preadv, machine.now
    torch.Tensor.copy_, torch.Tensor.to = _copy, _to
    torch.UntypedStorage.from_file = staticmethod(_map)
    comfy.model_management.pin_memory = _pin
    comfy.model_management.MAX_PINNED_MEMORY = room_bytes
    really, at_rest = ram.process_bytes, ram.process_bytes()
    ram.process_bytes = lambda: really() + RAM.buffer_bytes + RAM.held_bytes
    ram.allocate, ram.total_bytes = _allocate, lambda: ram_bytes
    Pins.allocate = _staging
    ram.available_bytes = lambda: ram_bytes - SYSTEM_BYTES - ram.process_bytes() + at_rest
