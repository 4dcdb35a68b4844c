"""Random use of the library: four models on a small device, with faults at any point."""

import contextlib
import copy
import gc

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

import memory_mode
from support import faults
from support.models import LAYER_BYTES, MODES, WIDTH, Stack, Tower, Unruly, inputs, saved, seeded
from support.recount import ram_reachable_from
from support.walk import Walk, action, wander

ACTIVATIONS = 48 * 1024
ROUNDING = 16 * 1024  # the meter rounds each tensor up as a device would, and RAM does not
ROOMY = 200 * LAYER_BYTES


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 20


class Lora:
    """Low-rank factors for some linear layers, and a whole difference for others."""

    def __init__(self, seed, beside, merged):
        self.beside = {name: (noise(seed, 4, WIDTH), noise(seed, WIDTH, 4)) for name in beside}
        self.merged = {name: noise(seed, WIDTH, WIDTH) for name in merged}

    def tensors(self):
        tensors = {f"{name}.diff": difference for name, difference in self.merged.items()}
        for name, (down, up) in self.beside.items():
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        return tensors

    def apply(self, module, strength, device):
        """In plain torch."""
        for name, difference in self.merged.items():
            module.get_submodule(name).weight.add_(difference.to(device), alpha=strength)
        for name, (down, up) in self.beside.items():

            def add(layer, given, output, down=down, up=up):
                down, up = down.to(device), up.to(device)
                return output.addmm_(functional.linear(given[0], down) * strength, up.t())

            module.get_submodule(name).register_forward_hook(add)


LORAS = {
    Stack: {
        "a": Lora(1, ["layers.0", "layers.3", "layers.7"], ["layers.2", "layers.4"]),
        "b": Lora(2, ["layers.3", "layers.9"], ["layers.4", "layers.7"]),
    },
    Tower: {
        "a": Lora(5, ["layers.0.first", "layers.5.last"], ["layers.2.first", "layers.8.last"]),
        "b": Lora(6, ["layers.5.last", "stem"], ["layers.8.last", "layers.8.first"]),
    },
    Unruly: {
        "a": Lora(3, ["never_called.1.0"], ["shared"]),
        "b": Lora(4, [], ["positions", "never_called.1.0"]),
    },
}
EDITED = {Stack: ("layers.11.weight", "layers.10.bias"), Unruly: ("raw", "offset", "listed.0")}
EDITED[Tower] = "layers.11.first.weight", "layers.10.gate", "layers.3.norm.bias"


class Subject:
    """A managed module, and the plain one that it must equal."""

    def __init__(self, kind, folder, name, file_dtype, gpu):
        self.plain_device = "cpu" if gpu.is_simulated else gpu.device  # whose kernels give its bits
        self.kind, self.name, self.reference = kind, name, seeded(kind)
        self.path = saved(self.reference, folder, file_dtype, f"{name}.safetensors")
        self.module = copy.deepcopy(self.reference)
        self.handle, self.options, self.loras, self.is_edited = None, {}, {}, False

    def expected(self, **arguments):
        with _disable_current_modes():  # a real card's planted limit is not for the reference
            plain = copy.deepcopy(self.reference).to(self.plain_device)
            for name, strength in self.loras.items():
                LORAS[self.kind][name].apply(plain, strength, self.plain_device)
            return plain(inputs(self.plain_device), **arguments).cpu()

    def held(self):
        return self.handle.stats()["held_device_bytes"]


class LibraryUse(Walk):
    def __init__(self, seed, tally, folder, gpu, machine):
        super().__init__(seed, tally)
        self.gpu, self.machine = gpu, machine
        kinds = ((Stack, None), (Stack, torch.bfloat16), (Unruly, None))
        kinds += ((Tower, self.pick(None, torch.bfloat16)),)
        self.subjects = [
            Subject(kind, folder, f"model{index}", dtype, gpu)
            for index, (kind, dtype) in enumerate(kinds)
        ]
        self.story.append("start")
        for subject in self.subjects:
            self.manage(subject)
        self.story.clear()

    def subject(self):
        subject = self.pick(*self.subjects)
        self.say(subject.name)
        return subject

    def manage(self, subject):
        mode = self.pick(*MODES)
        has_file = mode == "disk" or self.pick(True, False)
        scale = 2 if subject.kind is Tower else 1  # it is about twice as large
        options = {"mode": mode, "after_use": self.pick("auto", "auto", "keep", "ram", "release")}
        if mode not in ("resident", "swap"):
            options["vram_budget"] = self.pick(
                None, self.random.randint(7, 14 * scale) * LAYER_BYTES
            )
        if has_file:
            layers = self.random.randint(20 * scale if mode == "swap" else 8, 24 * scale)
            options["ram_budget"] = self.pick(None, layers * LAYER_BYTES)
        self.say(options, "file" if has_file else "no file")
        if has_file and subject.is_edited:  # the file's values will replace the edits
            path = subject.path
            subject.path = saved(subject.reference, path.parent, None, f"next {path.name}"[-200:])
            subject.is_edited = False
        source = subject.path if has_file else None
        subject.handle = memory_mode.manage(
            subject.module, device=self.gpu.device, source=source, name=subject.name, **options
        )
        subject.options, subject.loras = options, {}

    def call(self, subject, **arguments):
        """The output must be the reference's, and the device must never pass the budget."""
        held, allowed = subject.held(), subject.options.get("vram_budget")
        others = self.gpu.used() - held
        self.gpu.reset_peak()
        try:
            got = subject.module(inputs(self.gpu.device), **arguments).cpu()
        finally:
            if allowed is not None:
                assert self.gpu.peak() <= others + allowed + ACTIVATIONS
        arguments.pop("midway", None)
        assert torch.equal(got, subject.expected(**arguments))
        in_ram = subject.handle.stats()["held_ram_bytes"]
        assert in_ram <= (subject.options.get("ram_budget") or ROOMY)
        self.tally["compared"] += 1

    def call_through(self, subject, fault, error, name):
        """A call either gives the right output or fails with `error`; the next one works."""
        with fault as failures:
            try:
                self.call(subject)
            except error:
                assert failures
                self.say("failed")
        self.tally[name] += bool(failures)
        self.check()
        self.call(subject)

    @action(5)
    def run(self):
        subject = self.subject()
        order = self.random.choices(range(12), k=self.random.randint(1, 16))
        arguments = self.pick({}, {"order": order}) if subject.kind is not Unruly else {}
        with self.pick(torch.no_grad, torch.inference_mode, torch.enable_grad)():
            self.say(arguments, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
            self.call(subject, **arguments)

    @action(2)
    def page_activations(self):
        subject = self.subjects[self.pick(0, 1, 3)]
        self.say(subject.name)
        subject.handle.load()
        budget = self.random.randint(4, 6) * inputs("cpu").nbytes
        with memory_mode.paged_activations(budget, self.gpu.device) as paged:
            waiting = [inputs(self.gpu.device) + index for index in range(8)]
            got = subject.module(waiting[0]).cpu()
        assert paged.moved_bytes and torch.equal(waiting[7].cpu(), inputs("cpu") + 7)
        is_exact = not paged.inexact_operations
        assert torch.allclose(got, subject.expected(), rtol=0, atol=0 if is_exact else 1e-4)

    @action(3)
    def change_policy(self):
        subject = self.subject()
        subject.handle.remove()
        assert type(subject.module.get_parameter(EDITED[subject.kind][0])) is torch.nn.Parameter
        self.manage(subject)
        self.call(subject)

    @action(3)
    def change_lora(self):
        subject, name, strength = self.subject(), self.pick("a", "b"), self.pick(None, 0.5, 1.0)
        self.say(name, strength)
        if strength is not None:
            subject.handle.add_lora(name, LORAS[subject.kind][name].tensors(), strength)
            subject.loras[name] = strength
        elif subject.loras.pop(name, None):
            subject.handle.remove_lora(name)
        if self.pick(True, False):
            self.call(subject)

    @action(1)
    def edit_a_weight(self):
        subject = self.subject()
        key = self.pick(*EDITED[subject.kind])
        self.say(key)
        for module in (subject.module, subject.reference):
            module.state_dict(keep_vars=True).get(key, getattr(module, "offset", None)).mul_(-1)
        subject.is_edited = True

    @action(1)
    def read_the_state(self):
        subject = self.subject()
        key = self.pick(*EDITED[subject.kind][::2])
        assert torch.equal(
            subject.module.state_dict()[key].cpu(), subject.reference.state_dict()[key]
        )

    @action(2)
    def evict(self):
        nbytes = self.random.randint(1, 20) * LAYER_BYTES
        self.say(nbytes)
        before = self.gpu.used()
        freed = memory_mode.free_memory(self.machine.capacity - before + nbytes, self.gpu.device)
        assert freed == pytest.approx(before - self.gpu.used(), abs=self.gpu.rounding)
        assert freed >= min(nbytes, before)

    @action(2)
    def offload(self):
        subject, to = self.subject(), self.pick("ram", "release")
        self.say(to)
        subject.handle.offload(to)
        assert subject.held() == 0

    @action(1)
    def resize_the_device(self):
        """As when another program takes or returns memory."""
        room = self.pick(ROOMY, self.random.randint(38, 50) * LAYER_BYTES)
        self.machine.capacity = max(room, self.machine.used + ACTIVATIONS)
        self.say(self.machine.capacity)

    @action(2)
    def cancel(self):
        subject = self.pick(*self.subjects[:2], self.subjects[3])
        self.say(subject.name)

        def interrupt():
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.call(subject, midway=interrupt)
        self.check()
        self.call(subject)

    @action(1)
    def call_another_model_midway(self):
        outer, inner = self.subjects[self.pick(0, 1, 3)], self.subjects[2]
        self.machine.capacity = ROOMY
        got = outer.module(inputs(self.gpu.device), midway=lambda: self.call(inner))
        assert torch.equal(got.cpu(), outer.expected())

    @action(2)
    def fail_pins(self):
        subject = self.subject()
        subject.handle.offload("release")
        fault = faults.failing_pins(self.machine, self.random.randint(1, 5))
        self.call_through(subject, fault, (), "failed pins")

    @action(2)
    def fail_reads(self):
        subject, first = self.subject(), self.random.randint(1, 20)
        if self.pick(True, False):
            subject.handle.offload("release")
        self.say(first)
        error = memory_mode.CheckpointError
        self.call_through(subject, faults.failing_reads(self.machine, first), error, "failed reads")

    @action(3)
    def run_out_of_memory(self):
        subject, nth = self.subject(), self.random.randint(1, 60)
        if self.pick(True, False):
            subject.handle.offload("ram")
        self.say(nth)
        fault = faults.failing_allocation(self.machine, nth)
        self.call_through(subject, fault, torch.OutOfMemoryError, "failed allocations")

    def check(self):
        self.machine.synchronize()
        assert not self.gpu.is_simulated or self.machine.races == []
        stats = memory_mode.stats()
        assert stats["ram"]["pinned_bytes"] == self.machine.pinned
        held = sum(model["held_device_bytes"] for model in stats["models"])
        assert held == pytest.approx(self.gpu.used(), abs=self.gpu.rounding)
        for subject in self.subjects:
            entry = subject.handle.stats()
            assert entry["peak_device_bytes"] <= (subject.options.get("vram_budget") or ROOMY)
            # An edit is kept whatever the budget, and the next call makes room for it.
            excess = 2 * LAYER_BYTES * subject.is_edited
            assert entry["peak_ram_bytes"] <= (subject.options.get("ram_budget") or ROOMY) + excess
            counted = ram_reachable_from(subject.handle)
            lent = ram_reachable_from([LORAS[subject.kind][name].merged for name in subject.loras])
            assert entry["held_ram_bytes"] == pytest.approx(counted - lent, abs=ROUNDING)


def test_random_use(request, tmp_path_factory, gpu, machine):
    @contextlib.contextmanager
    def start(seed, tally):
        machine.reset(capacity=ROOMY)
        with torch.no_grad():
            walk = LibraryUse(seed, tally, tmp_path_factory.mktemp("walk"), gpu, machine)
            yield walk
        walk.subjects.clear()
        gc.collect()
        memory_mode.soft_empty_cache()  # waits for what finalisers left to another thread
        assert (gpu.used(), machine.pinned, memory_mode.stats()["models"]) == (0, 0, [])

    tally = wander(request.config, 100, start)
    assert all(tally[f"failed {what}"] for what in ("pins", "reads", "allocations"))
