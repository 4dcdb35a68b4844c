"""Frames count in the RAM budget, and those that do not fit wait in scratch files."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from memory_mode.backend.planning.sizes import MB
from support import clips
from support.budgets import account, shown
from support.fixtures import thorough
from support.server import Graph, PromptError, Server, output, tiny_models
from support.side_prompts import clip_l
from support.watching import settings_file
from support.workflows import budgeted, inputs, sample, unet, vae

CLIP, CLIP_BYTES = "32 512 512", 96 * MB
COUNTS_RAM = sys.platform == "linux"  # Wine cannot take a file's pages out of the count
LAG_BYTES = 32 * MB  # of files' pages, which a kernel touches while the trimmer waits for a core


@pytest.fixture
def server(cpu):
    cpu.unload()
    yield cpu
    cpu.call("disk")
    cpu.unload()


def compare(server, build, megabytes, holds=True):
    """The account of the run under that budget, whose peak the system confirms."""
    want = clips.digests(server, build)
    for _ in range(2):  # other processes can keep the trimmer from a core for longer than its lag
        server.unload()
        server.call("trim")
        got, rise = server.rise(lambda: clips.digests(server, build, f"{megabytes} MB"))
        figures = account(server)
        assert got == want
        if not (holds and COUNTS_RAM):
            return figures
        peak = figures["peak_ram_bytes"]
        if max(rise, peak) <= megabytes * MB + LAG_BYTES and peak >= 0.8 * rise:
            return figures
    pytest.fail(f"The process rose by {rise / MB:.0f} MB: {figures}")


@contextlib.contextmanager
def scratch_folder(server, folder):
    file = settings_file(server)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"version": 1, "scratch_folder": str(folder)}))
    try:
        yield
    finally:
        file.unlink()


def blended(graph):
    return [clips.enlarged_and_blended(graph, clips.frames(graph, "16 512 512"))]


def test_a_clip_larger_than_the_budget_gives_stocks_bits_inside_it(server):
    figures = compare(server, blended, 128)
    larger = 16 * 1024 * 1024 * 12
    assert 7 * larger <= figures["written_bytes"] <= 7.7 * larger
    assert 3 * larger <= figures["scratch_bytes"] < figures["peak_scratch_bytes"]
    assert figures["rest_ram_bytes"] > 100 * MB or not COUNTS_RAM
    assert "of frames and other tensors to disk, and" in shown(server)["text"]
    assert not any((server.base / "temp").glob("memory_mode*")) or os.name == "nt"
    server.unload()
    assert account(server)["scratch_bytes"] == 0


@pytest.mark.parametrize("budget", ["2 GB", "auto"])
def test_nothing_is_written_while_there_is_room(server, budget):
    def build(graph):
        return clips.inverted(graph, clips.frames(graph, "8 512 512"), 2)[-1:]

    assert clips.digests(server, build, budget) == clips.digests(server, build)
    clips.digests(server, build, budget)
    assert account(server)["written_bytes"] == account(server)["scratch_bytes"] == 0
    assert "to disk" not in shown(server)["text"]


@pytest.mark.parametrize("how", ["stack", "cat", "fromiter"])
def test_a_loader_that_gathers_arrays_stays_inside(server, how):
    figures = compare(server, lambda graph: [clips.frames(graph, "64 512 512", how)], 96)
    assert figures["written_bytes"] <= (1 if how == "fromiter" else 2) * 2 * CLIP_BYTES


@pytest.mark.skipif(not COUNTS_RAM, reason="needs the system's count of RAM")
@pytest.mark.optional
def test_only_what_does_not_fit_is_written_and_unneeded_outputs_go_first(server):
    def build(graph):
        chain = clips.inverted(graph, clips.frames(graph, CLIP), 4)
        return [graph.add("ProbeAfter", value=chain[0], after=chain[-1])]

    # It holds three of the five. The first is needed to the end, and so is never written.
    assert compare(server, build, 400)["written_bytes"] == 2 * CLIP_BYTES


def test_a_text_encoders_states_are_spilled(server):
    def build(graph):
        return [graph.add("ProbeStates", clip=clip_l(graph), megabytes=400)]

    # Its one kernel reads the file faster than a trimmer on a busy machine can follow.
    assert compare(server, build, 256, holds=False)["written_bytes"] == 400 * MB


def test_weights_are_dropped_before_a_frame_is_written(server):
    def build(graph):
        latent = sample(graph, unet(graph, "flux_deep"), steps=1)
        clip = graph.add("ProbeAfter", value=clips.frames(graph, CLIP), after=latent)
        return [graph.add("ImageInvert", image=clip)]

    for _ in range(2):  # the first also loads code
        server.unload()
        clips.digests(server, build, "2 GB")
    held = server.entry("flux_deep")["held_ram_bytes"]
    room = account(server)["peak_ram_bytes"]
    server.unload()
    clips.digests(server, build, f"{(room - held // 2) * 32 // 29} B")
    assert account(server)["written_bytes"] == 0
    assert server.entry("flux_deep")["held_ram_bytes"] < held or not COUNTS_RAM


@pytest.mark.skipif(not COUNTS_RAM, reason="needs the system's count of RAM")
@pytest.mark.optional
def test_frames_make_way_for_what_a_pack_holds_outside_torch_and_any_excess_is_named(server):
    def holding(megabytes):
        def build(graph):
            clip = clips.frames(graph, CLIP)
            return [graph.add("ProbeOutsideTorch", frames=clip, megabytes=megabytes)]

        return build

    figures = compare(server, holding(100), 160)
    assert figures["beyond"] == [] and figures["written_bytes"] == CLIP_BYTES
    (beyond,) = compare(server, holding(300), 160, holds=False)["beyond"]
    assert "ProbeOutsideTorch" in beyond["name"] and 120 * MB < beyond["bytes"] < 200 * MB


def test_frames_that_other_code_can_reach_stay_where_they_are(server):
    def build(graph):
        ways = ("by_address", "by_numpy", "by_thread")
        given = {way: clips.frames(graph, f"{12 + n} 512 512") for n, way in enumerate(ways)}
        kept = clips.frames(graph, "4 512 512", "kept array")
        read = graph.add("ProbeUnseenReaders", **given)
        return [read, graph.add("ProbeEditKept", frames=kept, after=read)]

    assert compare(server, build, 200, holds=False)["written_bytes"] or not COUNTS_RAM


def test_a_budget_holds_the_frames_of_an_earlier_run_and_runs_no_node_again(server):
    graph = Graph()
    chain = clips.inverted(graph, clips.frames(graph, CLIP), 3)
    probe = graph.add("ProbeClipDigest", value=chain[-1])
    server.run(graph)
    graph.add("MemoryModeBudget", vram_budget="auto", ram_budget="200 MB")
    same = graph.add("ImageFromBatch", image=chain[1], batch_index=0, length=32)
    again = graph.add("ProbeClipDigest", value=clips.inverted(graph, same, 2)[-1])
    outputs = server.run(graph)
    assert outputs[again[0]] == outputs[probe[0]]
    assert account(server)["peak_ram_bytes"] <= 200 * MB + LAG_BYTES or not COUNTS_RAM
    (last,) = server.get("/history?max_items=1").values()
    (cached,) = (m[1]["nodes"] for m in last["status"]["messages"] if "nodes" in m[1])
    assert {node[0] for node in chain} <= set(cached)


def test_a_full_disk_is_one_error_and_the_server_goes_on(server):
    want = clips.digests(server, blended)
    server.unload()
    server.call("disk", room=500 * MB)
    with pytest.raises(PromptError, match=r"scratch folder's disk has only .* set scratch_folder"):
        clips.digests(server, blended, "128 MB")
    server.call("disk", room=1300 * MB)  # enough only once the failed run's outputs have gone
    assert clips.digests(server, blended, "128 MB") == want


def test_auto_spills_when_the_machine_is_short_unless_the_disk_is_too(server):
    want = clips.digests(server, blended)
    server.call("limit_ram", nbytes=1024 * MB)  # less than the system's reserve
    try:
        for room, is_written in ((1 << 39, True), (0, False)):
            server.unload()
            server.call("disk", room=room)
            assert clips.digests(server, blended, "auto") == want
            assert bool(account(server)["written_bytes"]) == is_written
    finally:
        server.call("limit_ram")


def test_cancel_stops_a_write_and_loses_nothing(server):
    def build(graph):
        return [clips.frames(graph, CLIP, "fromiter")]

    want = clips.digests(server, build)
    server.unload()
    server.call("disk", cancel_at=3)
    with pytest.raises(PromptError) as failure:
        clips.digests(server, build, "48 MB")
    assert failure.value.was_cancelled and account(server)["scratch_bytes"] == 0
    assert clips.digests(server, build, "48 MB") == want


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has tmpfs")
@pytest.mark.optional
def test_a_scratch_folder_in_ram_is_named_and_not_used(server):
    with scratch_folder(server, "/dev/shm"):
        figures = compare(server, blended, 128, holds=False)
    (note,) = figures["notes"]
    assert figures["written_bytes"] == 0 and '"shm" is on tmpfs' in note in shown(server)["text"]


def test_only_the_settings_file_names_the_scratch_folder(server, tmp_path):
    status, answer = server.request("/memory_mode/settings", {"scratch_folder": str(tmp_path)})
    assert status == 400 and "settings file" in answer["error"]
    with scratch_folder(server, tmp_path / "new"):
        assert "scratch_folder" not in server.get("/memory_mode/settings")
        clips.digests(server, blended, "128 MB")
    assert (tmp_path / "new").is_dir()
    if sys.platform == "linux":
        assert f"{tmp_path}/new/" in Path(f"/proc/{server.process.pid}/maps").read_text()
    (tmp_path / "file").touch()
    with scratch_folder(server, tmp_path / "file"), pytest.raises(PromptError, match="cannot take"):
        clips.digests(server, blended, "128 MB")


def decoded(graph):
    latent = output(inputs(graph, "24 4 8 8"), 2)
    image = graph.add("VAEDecode", vae=vae(graph, "taesd4"), samples=latent)
    return [graph.add("ImageScaleBy", image=image, upscale_method="bicubic", scale_by=8.0)]


@pytest.mark.parametrize("vram", ["auto", "24 MB"])
def test_frames_from_a_gpu_are_spilled_beside_a_vram_budget(sim, vram):
    def digests(ram):
        graph = budgeted(vram, ram)
        probe = graph.add("ProbeClipDigest", value=decoded(graph)[0])
        return sim.run(graph)[probe[0]]

    want = digests("off")
    sim.unload()
    sim.call("count_ram", whole_process=True)
    try:
        assert digests("16 MB") == want
    finally:
        sim.call("count_ram", whole_process=False)
    assert account(sim)["written_bytes"] >= 24 * 512 * 512 * 12


@pytest.mark.parametrize("flags", [thorough(["--cache-none"]), thorough(["--cache-classic"])])
def test_every_cache_mode_and_a_kill(host, tmp_path, flags):
    server = Server(host, tmp_path, tiny_models(host), "cpu", flags)
    try:
        compare(server, blended, 160)
    finally:
        server.stop()
    assert not any((tmp_path / "temp").glob("*"))
