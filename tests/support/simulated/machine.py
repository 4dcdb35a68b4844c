"""The simulated device's memory, its check of stream ordering, and its virtual clock.

Work really runs at once, so a race does not spoil results: assert on `races`.

Each thread has its own clock, and knows only of the work that it has waited for. The main thread
is the one that last computed on the default stream. The others follow it: they are never behind
it and know what it knows, but their own waits neither delay it nor teach it anything.
"""

import bisect
import ctypes
import math
import sys
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

DOWNLOAD, UPLOAD, ON_DEVICE = 1, 2, 3
NON_BLOCKING, CONVERTS = 1, 2
ALREADY_REGISTERED, NOT_REGISTERED, OUT_OF_MEMORY = 712, 713, 2
VERBS = {True: "write", False: "read"}
HOST_READS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select")
DEFAULT_STREAM = 0  # the first card's; the second's is -1
# The seconds that a call into CUDA's runtime takes its caller, roughly.
CALL_SECONDS = {"op": 5e-6, "copy": 5e-6}
CALL_SECONDS |= dict.fromkeys(("event_record", "event_wait", "event_query", "event_sync"), 1.5e-6)


@dataclass
class Point:
    """A place in the schedule: how much of each stream is known to be done, and the time."""

    seen: dict = field(default_factory=dict)
    time: float = 0.0

    def join(self, other):
        for stream, count in other.seen.items():
            if count > self.seen.get(stream, 0):
                self.seen[stream] = count
        self.time = max(self.time, other.time)

    def is_after(self, stream, count):
        return self.seen.get(stream, 0) >= count


class Thread(threading.local):
    """What the machine keeps for each thread of the host."""

    def __init__(self):
        self.point = Point()
        self.timed_run = None  # the run in which its host time was last taken


class Access(NamedTuple):
    writes: bool
    start: int
    end: int
    shape: list


@dataclass
class Card:
    """One card's memory. With no capacity, the machine does not have that card."""

    capacity: int = 0
    used: int = 0
    peak: int = 0
    was_touched: bool = False  # since the last reset, in a way that makes a context on a real one


def of_the_first_card(name):
    return property(
        lambda machine: getattr(machine.cards[0], name),
        lambda machine, value: setattr(machine.cards[0], name, value),
    )


@dataclass
class Allocation:
    start: int
    size: int
    kind: str  # device, pinned or registered
    stream: int
    uses: dict = field(default_factory=dict)  # (start, end, stream, writes) -> (count, label)
    recorded: set = field(default_factory=set)
    is_mapped: bool = True

    @property
    def charge(self):
        return charge(self.kind, self.size) * self.is_mapped


class Flight(NamedTuple):
    """A copy from or to pinned memory that the host has not yet waited for."""

    stream: int
    count: int
    start: int
    data: bytes
    label: str
    is_download: bool

    def overlaps(self, start, end):
        return self.start < end and start < self.start + len(self.data)


def charge(kind, nbytes):
    if kind == "device":
        return -(-nbytes // 512) * 512
    return 1 << (nbytes - 1).bit_length() if kind == "pinned" else nbytes


def caller():
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rsplit('/', 1)[-1]}:{frame.f_lineno}"


def parse(text):
    name, *tensors = text.split(";")
    rows = (tensor.split() for tensor in tensors)
    return name, [Access(r[0] == "w", int(r[1]), int(r[2]), list(map(int, r[3:]))) for r in rows]


def count_flops(name, accesses):
    shapes = [access.shape for access in accesses]
    if name in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm") and len(shapes) > 2:
        return 2 * math.prod(shapes[-1]) * shapes[-2][-2]
    if name == "aten::scaled_dot_product_attention":
        return 4 * math.prod(shapes[0]) * shapes[1][-2]
    if name == "aten::convolution":
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[1][1:])
    return 0


class Machine:
    """Each `on_` method answers one report of device.cpp, made on the `current` stream."""

    capacity, used, peak = map(of_the_first_card, ("capacity", "used", "peak"))

    def __init__(self, library):
        self.library, self._thread, self._timed_run = library, Thread(), None
        self._lock, self._is_busy, self._postponed = threading.RLock(), False, []
        self._allocations, self._starts, self._flights = {}, [], []
        self._streams, self._events, self._last_id = {}, {}, 0
        self._main, self._link_free_at = self._host, {DOWNLOAD: 0.0, UPLOAD: 0.0}
        self.cards, self.pinned = (Card(), Card()), 0
        self._card_of = {-number: card for number, card in enumerate(self.cards)}  # by stream
        self.reset()

    @property
    def _host(self):
        return self._thread.point

    def reset(
        self,
        capacity=1 << 31,
        pin_limit=1 << 31,
        link_rate=1e9,
        flop_rate=1e11,
        host_time=False,
        second_capacity=0,
    ):
        """Rates are per second. Pageable memory moves at half the link's rate.

        With `host_time`, a thread's clock also counts its real processor time outside the
        simulator and its kernels, and `CALL_SECONDS`. The clock is then no longer deterministic.
        """
        self.synchronize()
        self._main, self._timed_run = self._host, object() if host_time else None
        self.library.count_host_time(host_time)
        for card, nbytes in zip(self.cards, (capacity, second_capacity), strict=True):
            card.capacity, card.peak, card.was_touched = nbytes, card.used, False
        self.pin_limit, self.allowed_share = pin_limit, 1.0
        self.link_rate, self.flop_rate = link_rate, flop_rate
        self.races, self.flops, self.uploaded = [], 0, 0
        self.failing_pins, self._pin_count, self.downloaded = set(), 0, 0
        self._started = self._host.time
        self("tick", 0, 0, 0, "")

    def synchronize(self):
        self("device_sync", 0, 0, 0, "")

    def now(self):
        """This thread's virtual seconds since the last reset."""
        self("tick", 0, 0, 0, "")
        return self._host.time - self._started

    def elapsed(self):
        self.synchronize()
        return self.now()

    def __call__(self, what, current, a, b, text):
        run, thread = self._timed_run, self._thread
        if run is None:
            return self._answer(what, current, a, b, text, 0.0)
        seconds = self.library.enter_simulator() / 1e9
        try:
            if thread.timed_run is not run:  # that time was spent before the reset
                thread.timed_run, seconds = run, 0.0
            return self._answer(what, current, a, b, text, seconds + CALL_SECONDS.get(what, 0))
        finally:
            self.library.leave_simulator()

    def _answer(self, what, current, a, b, text, host_seconds):
        with self._lock:
            if self._is_busy:  # the cycle collector ran in the middle of a report
                self._postponed.append((what, current, a, b, text))
                if what == "free":
                    end = a + self._allocations[a].size
                    self._flights = [f for f in self._flights if not f.overlaps(a, end)]
                return 0
            self._is_busy = True
            try:
                if self._host is not self._main:
                    self._host.join(self._main)
                self._host.time += host_seconds
                return getattr(self, f"on_{what}")(current, a, b, text)
            except Exception as error:  # noqa: BLE001 - C++ cannot carry it; never pass as "no races"
                self.races.append(("checker-error", repr(error)))
            finally:
                while self._postponed:
                    what, *arguments = self._postponed.pop(0)
                    getattr(self, f"on_{what}")(*arguments)
                self._is_busy = False

    def on_tick(self, *_):
        """Nothing but what every report does: it brings the thread's clock up to date."""

    def on_new_id(self, *_):
        self._last_id += 1
        return self._last_id

    def on_new_stream(self, current, number, *_):
        stream = self.on_new_id()
        self._card_of[stream] = self.cards[number]
        self.cards[number].was_touched = True
        return stream

    # Memory

    def _find(self, address):
        index = bisect.bisect_right(self._starts, address)
        found = self._allocations[self._starts[index - 1]] if index else None
        return found if found and address < found.start + found.size else None

    def _overlapping(self, start, end):
        """The last allocation that shares a byte with the range."""
        index = bisect.bisect_left(self._starts, end)
        found = self._allocations[self._starts[index - 1]] if index else None
        return found if found and start < found.start + found.size else None

    def on_fits(self, current, nbytes, _, kind):
        if kind == "device":
            card = self._card_of[current]
            card.was_touched = True
            return card.used + charge(kind, nbytes) <= card.capacity * self.allowed_share
        return self.pinned + charge(kind, nbytes) <= self.pin_limit

    def on_alloc(self, current, address, nbytes, kind):
        allocation = self._allocations[address] = Allocation(address, nbytes, kind, current)
        bisect.insort(self._starts, address)
        if kind != "device":
            self.pinned += allocation.charge
            return
        card = self._card_of[current]
        card.used += allocation.charge
        card.peak = max(card.peak, card.used)
        # The memory may be recycled from work that is still queued on the allocating stream.
        queued = self._queued(current).seen.get(current, 0)
        allocation.uses[address, address + nbytes, current, True] = queued, "allocation"

    def on_free(self, current, address, *_):
        allocation = self._allocations.pop(address)
        self._starts.pop(bisect.bisect_left(self._starts, address))
        uses = allocation.uses.items()
        if allocation.kind == "device":
            self._card_of[allocation.stream].used -= allocation.charge
            owner = self._queued(allocation.stream)
            for (_, _, stream, _), (count, label) in uses:
                if stream not in allocation.recorded and not owner.is_after(stream, count):
                    self.races.append(("freed-in-use", f"at {caller()} during {label}"))
                    break
            return
        self.pinned -= allocation.charge
        if allocation.kind == "registered":  # torch's own pinned allocator defers reuse itself
            if any(not self._host.is_after(use[2], count) for use, (count, _) in uses):
                self.races.append(("unpinned-in-use", caller()))
        self._land(lambda flight: flight.overlaps(address, address + allocation.size))

    def unmap(self, address):
        """As aimdo frees a page: the memory is given back, and the address lives on."""
        allocation = self._allocations[address]
        self._card_of[allocation.stream].used -= allocation.charge
        allocation.is_mapped = False

    def on_is_pinned(self, current, address, *_):
        allocation = self._find(address)
        return allocation is not None and allocation.kind != "device"

    def on_record_stream(self, current, address, stream, _):
        if address:
            self._find(address).recorded.add(stream)

    def host_register(self, address, nbytes, flags=0):
        """As `cudaHostRegister`."""
        self._pin_count += 1
        if self._overlapping(address, address + nbytes):
            return ALREADY_REGISTERED
        if self._pin_count in self.failing_pins or not self.on_fits(0, nbytes, 0, "registered"):
            return OUT_OF_MEMORY
        self("alloc", 0, address, nbytes, "registered")
        return 0

    def host_unregister(self, address):
        if address not in self._allocations:
            return NOT_REGISTERED
        self("free", 0, address, 0, "")
        return 0

    # Work

    def _queued(self, stream):
        """Where the stream would be if this thread gave it work now. The stream is left alone."""
        point = Point(dict(self._host.seen), self._host.time)
        point.join(self._streams.get(stream, point))
        return point

    def _stream(self, stream):
        """For giving it work, which cannot start before this thread has issued it."""
        point = self._streams.setdefault(stream, Point())
        point.join(self._host)
        return point

    def _launch(self, current, name, accesses):
        point = self._stream(current)
        count = point.seen[current] = point.seen.get(current, 0) + 1
        label = f"{name} at {caller()}"
        for access in accesses:
            allocation = self._find(access.start)
            if allocation is not None:
                self._check(allocation, access, point, f"{label} on stream {current}")
                allocation.uses[access.start, access.end, current, access.writes] = count, label
        return point, count, label

    def _check(self, allocation, access, point, label):
        for use, (count, earlier) in list(allocation.uses.items()):
            start, end, stream, wrote = use
            if not point.is_after(stream, count):
                if (wrote or access.writes) and start < access.end and access.start < end:
                    kind = f"{VERBS[access.writes]}-after-{VERBS[wrote]}"
                    kind = "recycled-block" if earlier == "allocation" else kind
                    self.races.append((kind, f"{label} is not after {earlier} on stream {stream}"))
            elif self._main.is_after(stream, count) or (
                access.writes and access.start <= start and end <= access.end
            ):
                del allocation.uses[use]  # whatever follows is ordered after it already

    def on_op(self, current, a, b, text):
        if current <= DEFAULT_STREAM:
            self._main = self._host
        name, accesses = parse(text)
        point, *_ = self._launch(current, name, accesses)
        flops = count_flops(name, accesses)
        self.flops += flops
        point.time += flops / self.flop_rate
        if name in HOST_READS:
            self._host_waits(point)

    def on_before_copy(self, current, a, b, text):
        for writes, start, end, _ in parse(text)[1]:
            # Paging leaves thousands of copies in flight, so this search is kept cheap.
            near = [f for f in self._flights if f.start < end and start < f.start + len(f.data)]
            if landing := {id(flight) for flight in near if writes or flight.is_download}:
                self._land(lambda flight, landing=landing: id(flight) in landing)

    def on_copy(self, current, direction, flags, text):
        name, accesses = parse(text)
        point, count, label = self._launch(current, name, accesses)
        if direction == ON_DEVICE:
            return
        _, start, end, _ = accesses[0 if direction == UPLOAD else 1]
        pin = self._overlapping(start, end)
        if pin and not pin.start <= start < end <= pin.start + pin.size:  # CUDA refuses the copy
            self.races.append(("partly-pinned", label))
        is_direct = self.on_is_pinned(current, start) and not flags & CONVERTS
        seconds = (end - start) / (self.link_rate if is_direct else self.link_rate / 2)
        point.time = max(point.time, self._link_free_at[direction]) + seconds
        self._link_free_at[direction] = point.time
        self.uploaded += (end - start) * (direction == UPLOAD)
        self.downloaded += (end - start) * (direction == DOWNLOAD)
        if not flags & NON_BLOCKING:
            self._host_waits(point)
        elif is_direct:
            # Comparing the bytes later also catches file reads and other threads.
            data = ctypes.string_at(start, end - start)
            self._flights.append(Flight(current, count, start, data, label, direction == DOWNLOAD))
            if direction == DOWNLOAD:
                ctypes.memset(start, 0xFF, end - start)  # it reads as NaN until waited for
        else:
            self._host.time = max(self._host.time, point.time)  # stalls, but learns nothing

    def _land(self, has_landed):
        flights, self._flights = self._flights, []
        for flight in flights:
            if not has_landed(flight):
                self._flights.append(flight)
            elif flight.is_download:
                ctypes.memmove(flight.start, flight.data, len(flight.data))
            elif ctypes.string_at(flight.start, len(flight.data)) != flight.data:
                self.races.append(("host-overwrite", f"the source changed during {flight.label}"))

    # Streams and events

    def _host_waits(self, point):
        self._host.join(point)
        self._land(lambda flight: self._host.is_after(flight.stream, flight.count))

    def _query(self, point):
        self._host.time += 1e-7  # so that polling ends
        if point.time > self._host.time:
            return False
        self._host_waits(point)
        return True

    def on_event_record(self, current, event, stream, _):
        point = self._stream(stream)
        self._events[event] = Point(dict(point.seen), point.time)

    def on_event_wait(self, current, event, stream, _):
        self._stream(stream).join(self._events[event])

    def on_stream_wait(self, current, stream, other, _):
        self._stream(stream).join(self._stream(other))

    def on_event_sync(self, current, event, *_):
        self._host_waits(self._events[event])

    def on_event_query(self, current, event, *_):
        return self._query(self._events[event])

    def on_event_drop(self, current, event, *_):
        self._events.pop(event, None)

    def on_elapsed_ns(self, current, first, second, _):
        return round((self._events[second].time - self._events[first].time) * 1e9)

    def on_stream_sync(self, current, stream, *_):
        self._host_waits(self._queued(stream))

    def on_stream_query(self, current, stream, *_):
        return self._query(self._queued(stream))

    def on_device_sync(self, *_):
        for point in list(self._streams.values()):
            self._host_waits(point)
