"""Brings a layer's weights to its input for one call, through the engine's ring and copier."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..hardware.device import Device
from ..manager.manager import MANAGER
from ..planning.plan import Buffers
from ..planning.policy import Mode, Policy
from ..planning.sizes import MB
from ..runtime.report import Label, Tiers, model_stats
from ..transfer.cleanup import finish_cleanup
from ..transfer.meter import Meter
from ..transfer.slots import Ring
from ..transfer.transport import Transport
from ..weights.compiling import never_compiled
from ..weights.lazy import recast
from ..weights.sources import Layout, TensorSource, aligned, is_dense


class _CastingRing:
    """Two slots on one device for all casting layers: one computes while the next arrives.

    The layers that use it keep it alive. To the memory manager it is a model like any other.
    """

    module, turns = None, set[object]()
    releasable_bytes = host_copy_bytes = unread_bytes = 0

    def __init__(self, device: Device) -> None:
        self.id, self.label = MANAGER.id_of(self), Label("Casting layers")
        self.device, self.last_used = device, time.perf_counter()
        self._meter, self._lock = Meter(device.topology), threading.RLock()
        self._transport = Transport(device, self._meter, MANAGER)
        weakref.finalize(self, self._transport.abandon).atexit = False
        MANAGER.add(self)

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies that compute may use at once, and that hold their slot while they live."""
        places, nbytes, transport = [], 0, self._transport
        for tensor in tensors:
            places.append((TensorSource(tensor.detach()), nbytes, tensor.dtype))
            nbytes += aligned(tensor.nbytes)
        with self._lock:
            self.last_used = time.perf_counter()
            try:
                if transport.copier is None or transport.target.nbytes < 2 * nbytes:
                    transport.start(Buffers.smallest(4 * MB, self.device.topology))
                    transport.target = Ring(
                        "ring", 2 * nbytes, self.device, self._meter, transport.stream
                    )
                ring, copier = transport.target, transport.copier
                slot = ring.take(
                    nbytes
                )  # first, or it would wait for the slot that was just in use
                ring.reclaim()
                slot = slot or ring.take(nbytes) or ring.overflow(nbytes)
                assert copier is not None
                delivery = copier.order(copier.route(places))
                copier.address(delivery, slot.data, slot.fences)
                copier.receive(delivery)
            except BaseException:
                transport.stop()
                raise
            storage = slot.lend()
        return [Layout.of(source.tensor).over(storage, offset) for source, offset, _ in places]

    @property
    def ram_bytes(self) -> int:
        return self._meter.ram_bytes

    def release(self, nbytes: int) -> int:
        return 0  # it holds only the least staging that works

    def follow(self) -> None:
        self._transport.stream.compute.follow()

    @property
    def device_bytes(self) -> int:
        return self._meter.device_bytes

    @property
    def evictable_bytes(self) -> int:
        return self.device_bytes

    def evict(self, nbytes: int) -> int:
        with self._lock:
            freed = self._meter.device_bytes
            self._transport.stop()
            return freed

    def unpin(self) -> None:
        """It pins only its staging, which comes before any weights."""

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._transport.forget()

    def stats(self) -> dict[str, Any]:
        return model_stats(self, Policy(Mode.LAYER), None, Tiers(), self._meter)


_rings: weakref.WeakValueDictionary[torch.device, _CastingRing] = weakref.WeakValueDictionary()
_users: weakref.WeakKeyDictionary[object, _CastingRing] = weakref.WeakKeyDictionary()


@never_compiled
def _through_ring(
    tensors: Sequence[torch.Tensor], device: torch.device, user: object
) -> list[torch.Tensor]:
    ring = _rings.get(device) or _rings.setdefault(device, _CastingRing(Device.of(device)))
    _users[user] = ring
    return ring.fetch(tensors)


def bring(
    tensors: Sequence[torch.Tensor | None],
    x: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype | None,
    user: object,
) -> list[Any]:
    """The tensors on `device`, for a call on `x`. Only floating-point ones are cast."""
    results, away, records = list(tensors), [], torch.is_grad_enabled()
    for index, tensor in enumerate(tensors):
        wanted = dtype if tensor is not None and tensor.is_floating_point() else None
        if tensor is None or (tensor.device == device and wanted in (None, tensor.dtype)):
            continue
        is_saved = records and (x.requires_grad or tensor.requires_grad)  # for the backward pass
        if is_saved and not tensor.requires_grad and tensor.dim() > 1:
            results[index] = recast(tensor, device, wanted)
        elif (
            is_saved or not tensor.is_cpu or device.type in ("cpu", "meta") or not _is_plain(tensor)
        ):
            results[index] = tensor.to(device, wanted)
        else:
            away.append((index, tensor, wanted))
    if away:
        copies = _through_ring([tensor for _, tensor, _ in away], device, user)
        for (index, _, wanted), copy in zip(away, copies, strict=True):
            results[index] = copy.to(dtype=wanted)
    return results


def _is_plain(tensor: torch.Tensor) -> bool:
    is_tensor = (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    )
    return is_tensor and tensor.numel() > 0 and is_dense(tensor)


def weights_manual_cast(
    layer: torch.nn.Module, x: torch.Tensor, skip_dtype: bool = False
) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
    """Starts copying `layer.weight` and `layer.bias` to the device and dtype of `x`."""
    dtype = x.dtype if x.is_floating_point() and not skip_dtype else None
    tensors = [getattr(layer, "weight", None), getattr(layer, "bias", None)]
    user = layer if isinstance(layer, torch.nn.Module) else _CastingRing
    weight, bias = bring(tensors, x, x.device, dtype, user)
    return weight, bias, None


@contextmanager
def main_stream_worker(
    weight: torch.Tensor | None, bias: torch.Tensor | None, signal: None
) -> Iterator[None]:
    """Compute inside may use the copies, on any stream. They keep their slot while they live."""
    ring = None if weight is None else _rings.get(weight.device)
    if ring is not None:
        ring.follow()
    yield


def cleanup_cache() -> None:
    """Waits for all copies, and gives back the memory that they came through."""
    for ring in list(_rings.values()):
        ring.evict(0)
    _users.clear()
    finish_cleanup()
