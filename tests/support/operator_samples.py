"""Runs torch's own samples of its operators with and without our mode, and prints what differs.

The CPU plays the paged device, since the simulated one has no autocast and hides what kernels call.
This is a process of its own: importing the samples freezes torch's settings, and a kernel that
reads a page that is away would end the process.
"""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import json
import logging
import random
import runpy
import sys
import types
import warnings
from pathlib import Path

import torch
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import SampleInput, op_db
from torch.utils._pytree import tree_leaves, tree_map_only

runpy.run_path(str(Path(__file__).parents[2] / "__init__.py"))

from memory_mode import spilled_tensors
from memory_mode.backend.hardware.device import Device
from memory_mode.backend.paging.mode import paging
from memory_mode.backend.paging.pager import FixedRoom, Pager
from memory_mode.backend.paging.planner import Step
from memory_mode.backend.paging.swap import DoesNotFitError, Swap
from memory_mode.backend.spilling import claims

KB = 1 << 10
STATES = list(itertools.product([torch.no_grad, torch.inference_mode], [False, True]))
# Where the operands are, with the room and the least size of an operand's storage.
PLACES = {
    "on another device": (64 * KB, 0),
    "in pages that have left": (1536 * KB, 8 * KB),
    "in pages larger than the room": (64 * KB, 128 * KB),
    "in very little room": (6 * KB, 0),
    "in scratch files": (0, 0),
}
# Their values depend on what the memory held, with no paging too.
UNSET = ("empty", "new_empty", "resize_", "resize_as_", "linalg.lstsq")
# It reads its indices directly, which is safe since it demands that they are not on a GPU.
ONLY_WITH_NUMBERS = "tensor_split"


class NoPins:
    def grant_pins(self, nbytes):
        return 0

    def count_pins(self, nbytes):
        pass


class CpuPager(Pager):
    def _is_at_home(self):
        return True  # it has no streams


def is_strided(tensor):
    return tensor.layout == torch.strided


def storage_id(tensor):
    return torch._C.TensorBase.untyped_storage(tensor)._cdata if is_strided(tensor) else id(tensor)


def tensors_of(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Operands:
    """Makes copies of a sample's tensors, which share storages as those do."""

    def __init__(self, sample, least_bytes):
        self._values = (sample.input, *sample.args), sample.kwargs
        self._bytes = {}
        for tensor in filter(is_strided, tensors_of(self._values)):
            data = bytes_of(tensor)
            size = max(-(-len(data) // 16) * 16, least_bytes)
            self._bytes[storage_id(tensor)] = torch.cat([data, data.new_zeros(size - len(data))])

    def make(self):
        copies = {key: data.clone() for key, data in self._bytes.items()}

        def copy(tensor):
            if not is_strided(tensor):
                return tensor.clone()
            whole = copies[storage_id(tensor)].view(tensor.dtype)
            view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            view = view.conj() if tensor.is_conj() else view
            return view._neg_view() if tensor.is_neg() else view

        return tree_map_only(torch.Tensor, copy, self._values)


@torch.inference_mode()
def look(value, all_tensors, has_values):
    """All that a caller can tell of a result or an operand."""
    if not torch.is_tensor(value):
        return {"value": repr(value)}
    seen = {"dtype": value.dtype, "shape": value.shape, "layout": value.layout}
    seen["alias"] = [storage_id(one) for one in all_tensors].index(storage_id(value))
    seen["identity"] = [id(one) for one in all_tensors].index(id(value))
    if is_strided(value) and value.numel():
        steps = zip(value.shape, value.stride(), strict=True)
        seen["strides"] = [stride for size, stride in steps if size > 1]
        seen["flags"] = value.is_conj(), value.is_neg(), value.is_inference()
    if has_values:
        plain = value.to_dense().resolve_conj().resolve_neg()
        seen["bits"] = bytes_of(plain.new_empty(plain.shape).copy_(plain)).numpy().tobytes()
    return seen


def outcome(call, operands, state, around):
    mode, has_autocast = state
    with mode(), torch.autocast("cpu", torch.bfloat16, has_autocast):
        with around() as crowd_out:
            args, kwargs = operands.make()
            crowd_out()
            torch.default_generator.manual_seed(0)
            result = call(*args, **kwargs)
            crowd_out()
        values = [*tensors_of((args, kwargs)), *tree_leaves(result)]
    return values


def compare(call, sample, state, place, has_values):
    """A verdict, and for a difference what differs."""
    room, least_bytes = PLACES[place]
    operands = Operands(sample, least_bytes)
    try:
        want = outcome(call, operands, state, lambda: contextlib.nullcontext(tuple))
    except Exception:  # noqa: BLE001 - such as a dtype that autocast chooses and the CPU lacks
        return "unsupported", None
    pager = CpuPager(Swap(Device.of("cpu"), NoPins()))
    if place == "on another device":
        pager.device = types.SimpleNamespace(
            target=torch.device("meta"),
            keeping_blocks_whole=contextlib.nullcontext,
            caches_whole_blocks=False,
        )

    def crowd_out():
        with pager._moving():
            pager.table.make_room(Step(0, [], work_bytes=pager.table.room), [])

    @contextlib.contextmanager
    def paged():
        with paging(pager, FixedRoom(room, 1 << 30), bool):
            yield crowd_out

    @contextlib.contextmanager
    def spilled():
        with spilled_tensors("1 B") as block:
            yield tuple
        written.append(block.written_bytes)

    try:
        written = []
        got = outcome(call, operands, state, paged if room else spilled)
    except DoesNotFitError:
        return "refused", None
    except Exception as error:  # noqa: BLE001
        return "differs", repr(error)[:200]
    if len(got) != len(want):
        return "differs", "the number of results"
    looks = ([look(one, tensors_of(side), has_values) for one in side] for side in (got, want))
    differing = {k for a, b in zip(*looks, strict=True) for k in a | b if a.get(k) != b.get(k)}
    if not differing and any(written):
        return "same on disk", None
    if not differing:
        return "same in pieces" if pager.split else "same" if pager.moved_bytes else "unmoved", None
    if differing == {"bits"} and pager.inexact and all(map(is_close, got, want)):
        return "named", None
    return "differs", ", ".join(sorted(differing))


def is_close(got, want):
    if not (torch.is_tensor(got) and (got.is_floating_point() or got.is_complex())):
        return look(got, tensors_of(got), True) == look(want, tensors_of(want), True)
    rounding = 16 * torch.finfo(got.dtype).eps
    largest = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    return torch.allclose(got, want, rounding, rounding * largest, equal_nan=True)


def with_out(op):
    """Into empty tensors, which it must enlarge, and then into the same ones again."""

    def call(*args, **kwargs):
        out = tree_map_only(torch.Tensor, lambda one: one.new_empty(0), op.op(*args, **kwargs))
        op.op(*args, **kwargs, out=out)
        return op.op(*args, **kwargs, out=out)

    return call


def cases_of(op):
    """Each real sample, and a few of them in place, with `out`, and as complex numbers."""
    dtypes = op.supported_dtypes("cpu")
    real = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in dtypes), None)
    samples = list(op.sample_inputs("cpu", real)) if real else []
    if op.name == ONLY_WITH_NUMBERS:
        return [("plain", op.op, n, s) for n, s in enumerate(samples) if not tensors_of(s.args)]
    cases = [("plain", op.op, number, sample) for number, sample in enumerate(samples)]
    others = [("in place", op.inplace_variant, samples)] if op.inplace_variant else []
    others += [("out", with_out(op), samples)] if op.supports_out else []
    if torch.complex64 in dtypes:
        others.append(("complex", op.op, list(op.sample_inputs("cpu", torch.complex64))))
    for variant, call, some in others:
        cases += [(variant, call, *one) for one in list(enumerate(some))[:: len(some) // 4 + 1]]
    return cases


def use(name, call):
    """In the form of an entry of `op_db`."""
    sample = SampleInput(torch.randn(8, 8))
    return types.SimpleNamespace(
        name=name,
        full_name=name,
        op=call,
        inplace_variant=None,
        supports_out=False,
        supported_dtypes=lambda device: {torch.float32},
        sample_inputs=lambda device, dtype: [sample],
    )


def without_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x @ x


def other_uses():
    """What models do and `op_db` has no samples of."""
    linear, lstm = torch.nn.Linear(8, 8), torch.nn.LSTM(8, 8)
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    return [
        use("Linear", lambda x: (linear(x), linear(x.t()[None]), linear(x[0]))),
        use("wider bias", lambda x: functional.linear(x.view(2, 4, 8).mT, x[:, :4], x[0].double())),
        use("beyond its view", lambda x: torch.as_strided_copy(x[1], (4,), (1,), 0)),
        use("LSTM", lambda x: lstm(x[None])),
        use("TransformerEncoderLayer", lambda x: encoder(x[None])),
        use("without autocast", without_autocast),
        use("running_mean", lambda x: functional.batch_norm(x[2:], x[0], x[1], training=True)),
        use("vmap", lambda x: torch.vmap(lambda row: row.sin() @ x)(x)),
        use("foreach", lambda x: torch._foreach_add_([x[0], x[1]], [x[2], x[3]])),
        use("quantize", lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize()),
        use("set_", lambda x: (x.new_empty(0).set_(x[1]).add_(1), x[2].set_(x[3]))),
        use("is_set_to", lambda x: x.is_set_to(x.view(8, 8))),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators to run once in each setting")
    parser.add_argument("--others", type=int, help="how many more to try; all cases without this")
    parser.add_argument("--place", choices=PLACES, help="only this one")
    parser.add_argument("--seed", type=int, default=0)
    options, tally = parser.parse_args(), collections.Counter()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable()
    claims.LARGE_BYTES = 8  # the samples are small
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    operators = [*op_db, *other_uses()]
    if options.others is not None:
        named = [op for op in operators if op.name in options.names]
        operators = named + random.Random(options.seed).sample(operators, options.others)
    for op in operators:
        print(op.full_name, file=sys.stderr, flush=True)
        chooser = random.Random(f"{options.seed} {op.full_name}")
        cases, has_values = cases_of(op), not op.name.startswith(UNSET)
        settings = list(itertools.product(STATES, [options.place] if options.place else PLACES))
        chooser.shuffle(settings)
        chooser.shuffle(cases)
        count = max(len(cases), 2 * len(settings))
        if options.others is not None:
            count = len(settings) if op.name in options.names else 3
        runs = zip(itertools.cycle(cases), itertools.cycle(settings))
        for (variant, call, number, sample), (state, place) in itertools.islice(runs, count):
            verdict, what = compare(call, sample, state, place, has_values)
            tally[verdict] += 1
            if what:
                autocast = "autocast" if state[1] else "no autocast"
                where = f"{variant} sample {number}, {state[0].__name__}, {autocast}, {place}"
                print(f"{op.full_name} ({where}): {what}", flush=True)
    print(json.dumps(tally))


if __name__ == "__main__":
    main()
