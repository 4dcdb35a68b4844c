"""Clips that are larger than the RAM budget, through the real server on the CPU, beside stock."""

import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness import MB
from harness.figures import figure

from support import clips, workflows
from support.hosts import find_host
from support.server import Server, output, tiny_models, workers

WIDTH, HEIGHT, BUDGET_MB, MODELS_BUDGET_MB = 960, 544, 768, 96
FRAME_BYTES = WIDTH * HEIGHT * 12
VIDEO_HELPER = "ComfyUI-VideoHelperSuite"
WRITE_CLIP = """
import av, numpy, sys
count, width, height = map(int, sys.argv[2:])
ramp = numpy.indices((height, width, 3)).sum(0)
with av.open(sys.argv[1], "w") as movie:
    stream = movie.add_stream("h264", 24, width=width, height=height, options={"preset": "fast"})
    for index in range(count):
        movie.mux(stream.encode(av.VideoFrame.from_ndarray((ramp + index).astype("uint8"))))
    movie.mux(stream.encode())
"""


@dataclass(frozen=True)
class Prompt:
    """What one prompt gave and took."""

    digest: str
    seconds: float
    rise: int  # of the peak RSS, by the system's own record
    written: int


def video(server, count):
    path = server.base / "input" / f"clip{count}.mp4"
    if not path.exists():
        sizes = map(str, (count, WIDTH, HEIGHT))
        subprocess.run([server.host.python, "-c", WRITE_CLIP, path, *sizes], check=True)
    return path.name


def edited(server, count):
    name = video(server, count)

    def build(graph):
        clip = graph.add("GetVideoComponents", video=graph.add("LoadVideo", file=name))
        blended = clips.enlarged_and_blended(graph, clip)
        movie = graph.add("CreateVideo", images=blended, fps=24.0)
        graph.add("SaveVideo", video=movie, filename_prefix="v", format="auto", codec="auto")
        return graph.add("ImageFromBatch", image=blended, batch_index=count - 1, length=1)

    return build


def decoded(graph):
    latent = output(workflows.inputs(graph, "2048 4 16 16"), 2)
    return graph.add("VAEDecode", vae=workflows.vae(graph, "taesd4"), samples=latent)


def upscaled(graph):
    model = graph.add("UpscaleModelLoader", model_name="compact.safetensors")
    clip = clips.frames(graph, "32 512 512")
    return graph.add("ImageUpscaleWithModel", upscale_model=model, image=clip)


def interpolated(graph):
    model = graph.add("FrameInterpolationModelLoader", model_name="rife.safetensors")
    clip = clips.frames(graph, "257 256 256")
    return graph.add("FrameInterpolate", interp_model=model, images=clip, multiplier=2)


MODELS = {"VAE decode": decoded, "An upscaler": upscaled, "Frame interpolation": interpolated}


def through_video_helper(server):
    name = video(server, 4 * BUDGET_MB * MB // FRAME_BYTES)

    def build(graph):
        sizes = {"custom_width": 0, "custom_height": 0, "force_rate": 0, "frame_load_cap": 0}
        picks = {"skip_first_frames": 0, "select_every_nth": 1}
        clip = graph.add("VHS_LoadVideo", video=name, **sizes, **picks)
        options = {"frame_rate": 24, "loop_count": 0, "pingpong": False, "save_output": True}
        graph.add(
            "VHS_VideoCombine", images=clip, filename_prefix="v", format="video/h264-mp4", **options
        )
        return clip

    return build


def prompt(server, build, megabytes=None):
    def run():
        started = time.perf_counter()
        (digest,) = clips.digests(server, lambda g: [build(g)], megabytes and f"{megabytes} MB")
        return digest, time.perf_counter() - started

    server.unload()
    server.call("trim")
    (digest, seconds), rise = server.rise(run)
    written = server.stats()["budget"]["written_bytes"] if megabytes else 0
    return Prompt(digest, seconds, rise, written)


def row(name, runs):
    return {
        "Case": name,
        "Seconds": f"{figure(runs, 'seconds'):.1f}",
        "Rise in RSS, MB": max(run.rise for run in runs) // MB,
        "Written, MB": runs[-1].written // MB,
    }


def compare(report, server, rounds, case, build, megabytes, slowest=None):
    pairs = [[prompt(server, build, size) for size in (None, megabytes)] for _ in range(rounds)]
    stock, ours = zip(*pairs, strict=True)
    report.same_output(case, len({run.digest for run in (*stock, *ours)}) == 1)
    peak = max(run.rise for run in ours) / (megabytes * MB)
    report.target(f"{case}, peak", peak, "at most", 1.05, "x the budget")
    if slowest:
        share = figure(ours, "seconds") / figure(stock, "seconds")
        report.target(f"{case}, time", share, "at most", slowest, "x stock")
    report.table(case, [row("stock", stock), row(f"{megabytes} MB", ours)])
    return ours


def longer(report, server, short):
    """Six of its enlarged clips and the first are on disk at once, and the disk keeps a reserve."""
    free = shutil.disk_usage(server.base).free - 3072 * MB
    count = min(600, free // (26 * FRAME_BYTES))
    run = prompt(server, edited(server, count), BUDGET_MB)
    case, each = f"{count} frames", figure(short, "seconds").median / 60
    report.target(f"{case}, peak", run.rise / (BUDGET_MB * MB), "at most", 1.05, "x the budget")
    report.target(f"{case}, time a frame", run.seconds / count / each, "at most", 1.3, "x at 60")
    report.table(case, [row(f"{BUDGET_MB} MB", [run])])


def run(report, scratch, rounds):
    if (host := find_host()) is None:
        report.not_run("Frames", "no ComfyUI found; set COMFYUI_PATH")
        return
    base, env = Path(tempfile.mkdtemp(dir=scratch)), {"OMP_NUM_THREADS": str(os.cpu_count())}
    (base / "input").mkdir()
    server = Server(host, base, tiny_models(host), "cpu", env=env, other_packs=[VIDEO_HELPER])
    try:
        server.add_models(workers(host))
        prompt(server, edited(server, 4), BUDGET_MB)  # it loads the codecs
        short = compare(report, server, rounds, "60 frames", edited(server, 60), BUDGET_MB, 1.3)
        # The loader's frames and their stack, the enlarged and inverted clips, and Blend's five.
        least = (2 + 7 * 4) * 60 * FRAME_BYTES - BUDGET_MB * MB
        report.target(
            "60 frames, written", short[-1].written / least, "at most", 1.1, "x the least"
        )
        for count in (16, 60):
            case, build = f"{count} frames that fit", edited(server, count)
            fitting = compare(report, server, 2 * rounds, case, build, 16384, 1.02)
            report.target(f"{case}, written", fitting[-1].written, "at most", 0, "bytes", digits=0)
        longer(report, server, short)
        for case, build in MODELS.items():
            compare(report, server, 1, case, build, MODELS_BUDGET_MB)
        if (host.path / "custom_nodes" / VIDEO_HELPER).exists():
            compare(report, server, 1, "VideoHelperSuite", through_video_helper(server), BUDGET_MB)
        else:
            report.not_run("VideoHelperSuite", "it is not installed")
    finally:
        server.stop()
