"""The stand-in's figures and settings, for code in a process that runs on it."""

import ctypes
import functools
import json

TOTALS = ("uploaded_pinned", "uploaded_pageable", "downloaded", "stream_syncs", "flops")
TOTALS += ("pins", "pin_bytes", "unpins", "unpin_bytes", "failed_pins")
DEFAULTS = {"pin_limit": 1 << 50, "spill": False, "pins_touch_pages": False}
DEFAULTS |= {"skips_downloads": False, "link_rate": 12e9, "flop_rate": 50e12}


@functools.cache
def _runtime():
    process = ctypes.PyDLL(None)  # keeps the GIL, so that reading figures lets no thread in
    process.stand_in_figures.restype = ctypes.c_char_p
    process.stand_in_set.restype = ctypes.c_bool
    process.stand_in_now.restype = ctypes.c_double
    return process


@functools.cache
def _waiting_runtime():
    return ctypes.CDLL(None)  # lets go of the GIL


def figures():
    """What the driver would say now, and what has happened since the last reset.

    used, pinned   bytes held now: on all cards, allocators' caches included, and in pinned RAM
    contexts       the cards that have ever had a context made on them
    peak           the highest `used`
    uploaded       bytes; the sum of `uploaded_pinned` and `uploaded_pageable`
    calls          how often each runtime function was called; "product" counts all of cuBLAS's
    and the other `TOTALS`. A blocking copy counts as one of the `stream_syncs`.
    """
    found, calls, contexts = json.loads(_runtime().stand_in_figures())
    found = dict.fromkeys(TOTALS, 0) | found
    return found | {
        "uploaded": found["uploaded_pinned"] + found["uploaded_pageable"],
        "calls": calls,
        "contexts": [int(card) for card, has_context in contexts.items() if has_context],
    }


def compute(flops):
    """Takes that long on the default stream's clock."""
    _waiting_runtime().stand_in_compute(ctypes.c_double(flops))


def now():
    """The clock of real time, in seconds."""
    return _runtime().stand_in_now()


def sleep_until(time):
    _waiting_runtime().stand_in_sleep_until(ctypes.c_double(time))


def reset(**settings):
    """Zeroes the counts and the peak. A setting holds until it is given again.

    capacity           bytes of each card
    spill              allocation never fails, as under Windows' shared-memory fallback
    pin_limit          bytes beyond which pinning fails
    pins_touch_pages   as the real driver: pinning needs writable pages, and turns a file's into
                       anonymous RAM. Off at first, so that pinning untouched memory costs none.
    skips_downloads    a download on a copy stream writes nothing, so paging costs no time or RAM.
                       In real time, neither does any other large one.
    link_rate          bytes a second from pinned RAM; half as many from any other
    flop_rate          of matrix products
    real_time          threads do wait for the device, and Python's time is on its clock. That
                       clock leaps when all are waiting. It cannot be turned off again.
    """
    for name, value in settings.items():
        if not _runtime().stand_in_set(name.encode(), ctypes.c_long(int(value))):
            raise TypeError(f"the stand-in has no setting {name!r}")
    _runtime().stand_in_reset()
