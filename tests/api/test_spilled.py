"""`spilled_tensors` keeps large CPU tensors inside a budget, and changes nothing else."""

import asyncio
import copy
import ctypes
import gc
import io
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from torch.nn import functional

import memory_mode
from memory_mode.backend.hardware.scratch import scratch_bytes
from memory_mode.backend.planning.sizes import MB
from memory_mode.backend.spilling.claims import is_on_disk
from support.hosts import CHECKOUT

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's own figures")
CLIP = (12, 256, 512, 3)  # 18 MB


def clip():
    return torch.rand(CLIP, generator=torch.Generator().manual_seed(0))


def edited(x):
    larger = functional.interpolate(x.movedim(-1, 1), scale_factor=1.5, mode="bicubic")
    larger = larger.movedim(1, -1)
    joined = torch.cat([1 - larger, (larger * 255).byte().float().flip(0)])
    return functional.pad(joined.sigmoid().pow(2.2), (0, 1)).sum(1), joined.half()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("threads", [1, 3])
def test_results_have_the_same_bits_and_strides(tmp_path, mode, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mode():
            want = edited(clip())
            with memory_mode.spilled_tensors("8 MB", tmp_path) as spilled:
                got = edited(clip())
    finally:
        torch.set_num_threads(before)
    assert all(
        torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(got, want, strict=True)
    )
    assert spilled.peak_bytes <= 8 * MB < spilled.written_bytes


@only_linux
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "work",
    [
        lambda x: functional.conv2d(x, x[:3, :, :3, :3], x[0, 0, 0, :3], padding=1),
        lambda x: functional.conv2d(x, x[:3, :1, :5, :5], groups=3),
        lambda x: functional.interpolate(x, (300, 400), mode="area"),
    ],
)
def test_kernels_that_allocate_in_ways_of_their_own_stay_inside(tmp_path, work, layout):
    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    frames = torch.rand(97, 3, 256, 512).contiguous(memory_format=layout)
    want = work(frames)
    with memory_mode.spilled_tensors("32 MB", tmp_path):
        work(frames[:8])  # it loads code
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, got = status("VmRSS"), work(frames)
    assert status("VmHWM") - before < want.nbytes // 2
    assert torch.equal(got, want) and got.stride() == want.stride()


def test_gradients_are_the_same(tmp_path):
    def gradient():
        x = clip().requires_grad_()
        sum(part.float().sum() for part in edited(x)).backward()
        return x.grad

    with memory_mode.spilled_tensors("48 MB", tmp_path) as spilled:
        got = gradient()
    assert torch.equal(got, gradient()) and spilled.written_bytes


def test_only_what_does_not_fit_is_written_and_a_file_dies_with_its_tensor(tmp_path):
    gc.collect()
    with memory_mode.spilled_tensors("64 MB", tmp_path) as spilled:
        for _ in range(4):
            kept = [clip(), clip()][:1]
        assert spilled.written_bytes == 0
        kept += [clip() for _ in range(4)]
    assert spilled.written_bytes == scratch_bytes() == 36 * MB
    assert 54 * MB <= spilled.peak_bytes <= 64 * MB
    kept.clear()
    assert scratch_bytes() == 0 and not any(tmp_path.iterdir())


@only_linux
def test_the_system_agrees_while_numpy_reads_a_whole_clip(tmp_path):
    process, rises = psutil.Process(), []
    with memory_mode.spilled_tensors("64 MB", tmp_path):
        frames = torch.ones(256, MB // 4)
        before = process.memory_info().rss
        for frame in frames.numpy():
            assert numpy.sqrt(frame).sum() == MB // 4
            rises.append(process.memory_info().rss - before)
    assert max(rises) < 64 * MB


def test_a_spilled_tensor_is_an_ordinary_one(tmp_path):
    want = clip()
    with memory_mode.spilled_tensors("1 MB", tmp_path):
        got, grown = clip(), clip()
        view = grown[3]
        grown.resize_(13, *CLIP[1:])
        view.zero_()
    saved = io.BytesIO()
    torch.save(got, saved)
    saved.seek(0)
    assert type(got) is torch.Tensor and torch.equal(torch.load(saved), want)
    assert torch.equal(copy.deepcopy(got), want)
    got.numpy()[3] = want[3] = 0
    assert torch.equal(got, want) and torch.equal(grown[:12], want)


def test_an_array_and_its_tensor_stay_one_memory_while_either_can_tell(tmp_path):
    with memory_mode.spilled_tensors("16 MB", tmp_path) as spilled:
        array = numpy.zeros(MB, numpy.float32)
        whole, part = torch.from_numpy(array), torch.from_numpy(array[MB // 2 :])
        exported = torch.zeros(MB // 2)
        seen_by_numpy, capsule_holder = exported.numpy(), torch.zeros(MB // 2)
        through_dlpack = numpy.from_dlpack(capsule_holder)
        others = [torch.from_numpy(numpy.full(MB // 4, n, numpy.float32)) for n in range(40)]
        array[-1] = seen_by_numpy[0] = 1
        capsule_holder[0] = 1
    assert whole[-1] == part[-1] == exported[0] == through_dlpack[0] == 1
    assert [int(other[-1]) for other in others] == list(range(40))
    assert spilled.written_bytes >= 30 * MB


def crowd():
    """Small tensors, for which older ones make way if they can."""
    return [torch.ones(MB // 4) for _ in range(24)]


def by_address(tensor):
    address = tensor.data_ptr()
    return lambda: setattr(ctypes.c_float.from_address(address), "value", 1)


def by_detached_array(tensor):
    array = tensor.detach().cpu().numpy()
    return lambda: array.fill(1)


def by_storage(tensor):
    storage = tensor.untyped_storage()
    return lambda: torch.empty(0).set_(storage).fill_(1)


@pytest.mark.parametrize("way", [by_address, by_detached_array, by_storage])
def test_a_write_through_what_a_tensor_gave_out_reaches_it(tmp_path, way):
    with memory_mode.spilled_tensors("16 MB", tmp_path) as spilled:
        tensor = torch.zeros(MB)
        write, others = way(tensor), crowd()
        write()
    assert tensor[0] == 1 and not is_on_disk(tensor) and is_on_disk(others[0])
    assert spilled.peak_bytes <= 16 * MB


@pytest.mark.parametrize(
    "make",
    [lambda: torch.ones(MB).detach().cpu(), lambda: torch.as_tensor(numpy.ones(MB, "float32"))],
)
def test_a_detached_tensor_and_one_from_a_dropped_array_can_move(tmp_path, make):
    with memory_mode.spilled_tensors("16 MB", tmp_path):
        tensor = make()
        crowd()
    assert is_on_disk(tensor) and tensor.sum() == MB


@pytest.mark.parametrize(
    "give",
    [
        lambda pool: pool.submit(int),
        lambda _: queue.Queue().put(0),
        lambda _: (thread := threading.Thread(target=int), thread.start(), thread.join()),
    ],
)
def test_nothing_moves_once_a_thread_has_work_but_new_tensors_go_to_disk(tmp_path, give):
    with ThreadPoolExecutor(1) as pool, memory_mode.spilled_tensors("16 MB", tmp_path) as spilled:
        tensor = torch.zeros(MB)
        give(pool)
        others = crowd()
    assert not is_on_disk(tensor) and is_on_disk(others[-1]) and spilled.peak_bytes <= 16 * MB


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is (deprecated|not supported)")
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize(
    "record", [torch.jit.trace, lambda model, inputs: torch.export.export(model, inputs).module()]
)
def test_a_model_can_be_traced_and_exported(tmp_path, record, mode):
    model = torch.nn.Sequential(torch.nn.Conv2d(256, 8, 3), torch.nn.Linear(1, 4), torch.nn.ReLU())
    model = model.eval().requires_grad_(False)
    frames = clip()
    with mode(), memory_mode.spilled_tensors("8 MB", tmp_path):
        recorded = record(model, (frames,))
    assert torch.equal(recorded(1 - frames), model(1 - frames))


def test_another_threads_variables_are_searched_without_running_their_code(tmp_path):
    class Touchy:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    done, touchy, loop = queue.SimpleQueue(), Touchy(), asyncio.new_event_loop()
    thread = threading.Thread(target=lambda *given: done.get(), args=(touchy, loop.create_future()))
    thread.start()
    try:
        with memory_mode.spilled_tensors("16 MB", tmp_path):
            touchy.frames = tensor = torch.ones(MB)
            others = crowd()
    finally:
        done.put(None)
        thread.join()
        loop.close()
    assert not is_on_disk(tensor) and is_on_disk(others[0])


BESIDE_GARBAGE = """
import gc, runpy, sys, threading, torch
runpy.run_path(sys.argv[1])
from memory_mode.backend.spilling.claims import claims_of_other_threads

for allocations in range(1, 20):
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    gc.collect(0)
    gc.set_threshold(allocations)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    claims_of_other_threads()
    gc.set_threshold(700)
    done.set()
assert gc.isenabled()
"""


def test_a_collection_during_the_search_of_threads_does_not_freeze_python():
    command = [sys.executable, "-c", BESIDE_GARBAGE, CHECKOUT / "__init__.py"]
    subprocess.run(command, check=True, timeout=120)


def test_a_thousand_frames_keep_no_descriptor_open(tmp_path):
    count = getattr(psutil.Process(), "num_fds", int)
    before = count()
    with memory_mode.spilled_tensors("1 MB", tmp_path) as spilled:
        frames = [torch.empty(MB // 4) for _ in range(300)]
    assert spilled.written_bytes == len(frames) * MB and count() == before


def test_a_full_disk_is_an_error_before_the_write_and_loses_nothing(tmp_path, monkeypatch):
    with memory_mode.spilled_tensors("24 MB", tmp_path) as spilled:
        kept = clip()
        monkeypatch.setattr(shutil, "disk_usage", lambda _: (100 * MB, 0, 20 * MB))
        with pytest.raises(memory_mode.MemoryModeError, match="only 20 MB free, of which 5 MB"):
            kept + 1
        with pytest.raises(memory_mode.MemoryModeError, match="another disk"):
            [torch.ones(MB // 4) for _ in range(8)]
    assert spilled.written_bytes == 0 and torch.equal(kept, clip())


@only_linux
def test_a_folder_in_ram_is_refused():
    with pytest.raises(memory_mode.UnsupportedError, match="/dev/shm/new is on tmpfs"):
        memory_mode.spilled_tensors("1 MB", "/dev/shm/new").__enter__()


def test_nothing_stays_patched_and_no_thread_stays(tmp_path):
    def state():
        names = ("data_ptr", "untyped_storage", "__new__")
        own = [vars(torch.Tensor).get(name) for name in names]
        arrays = torch.from_numpy, torch.as_tensor, numpy.fromiter
        threads = threading.Thread.start, ThreadPoolExecutor.submit, queue.Queue.put
        return own, arrays, threads, threading.active_count()

    before = state()
    with pytest.raises(KeyError), memory_mode.spilled_tensors("1 MB", tmp_path):
        clip()
        raise KeyError
    assert state() == before and torch._C._len_torch_dispatch_stack() == 0


def test_compiled_code_is_still_compiled(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with memory_mode.spilled_tensors("1 MB", tmp_path):
        got = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)(clip())
    assert len(graphs) == 1 and torch.equal(got, clip().sin() + 1)


def test_it_works_around_a_managed_model_and_paging(tmp_path, gpu):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    with torch.inference_mode():
        want = torch.cat([model(part.mT) for part in clip().split(1)])
    handle = memory_mode.manage(model, device=gpu.device, vram_budget="3 MB")
    with (
        torch.inference_mode(),
        memory_mode.spilled_tensors("8 MB", tmp_path) as spilled,
        memory_mode.paged_activations("16 MB", gpu.device),
    ):
        got = torch.cat([model(part.mT.to(gpu.device)).cpu() for part in clip().split(1)])
    handle.remove()
    assert torch.allclose(got, want, atol=1e-5) and spilled.peak_bytes <= 10 * MB
    assert spilled.written_bytes >= got.nbytes


KILLED = """
import runpy, sys, time, torch
runpy.run_path(sys.argv[1])
import memory_mode
with memory_mode.spilled_tensors("1 MB", sys.argv[2]):
    frames = torch.ones(1 << 22)
    print("written", flush=True)
    time.sleep(600)
"""


def test_the_file_is_private_and_a_kill_leaves_nothing(tmp_path):
    command = [sys.executable, "-c", KILLED, CHECKOUT / "__init__.py", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline().strip() == b"written"
            assert os.name == "nt" or not any(tmp_path.iterdir())  # no name, so nobody can open it
        finally:
            processes = [psutil.Process(child.pid), *psutil.Process(child.pid).children()]
            for process in processes:
                process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
            psutil.wait_procs(processes)
    assert not any(tmp_path.iterdir())
