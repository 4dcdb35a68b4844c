"""What streaming one layer costs the calling thread, against stock's asynchronous offload."""

from harness.devices import available_devices
from harness.figures import figure
from harness.host_time_runner import BASELINES, BLOCKS, BUDGET_BLOCKS, LAYERS, STOCK, HostTimeRunner
from harness.workers import Worker

from support.hosts import find_host


def run(report, scratch, rounds):
    host = find_host()
    if host is None:
        report.not_run("Host time a layer", "no ComfyUI found; set COMFYUI_PATH")
        return
    if "sim" not in available_devices(report):
        return
    path = scratch / "blocks.safetensors"
    with Worker(HostTimeRunner, host.path, path, python=host.python) as worker:
        streamed, is_same = worker.call("warm_up")
        results = [worker.call("steps") for _ in range(rounds)]

    def microseconds(name, whose):
        own, base = (figure([r[n] for r in results], whose) for n in (name, BASELINES[name]))
        return (own - base) / (streamed[name] * 1e-6)

    rows = [
        {
            "Contender": name,
            "Layers streamed a step": f"{streamed[name]:.0f}",
            "Calling thread, us": f"{microseconds(name, 'caller'):.1f}",
            "All threads, us": f"{microseconds(name, 'all_threads'):.1f}",
        }
        for name in BASELINES
    ]
    shape = f"{BLOCKS} blocks of {LAYERS} layers, room for {BUDGET_BLOCKS}"
    report.table(f"Host time beyond fully loaded, for each streamed layer; {shape}", rows)
    for name in (name for name in BASELINES if name != STOCK):
        share = microseconds(name, "caller") / microseconds(STOCK, "caller")
        report.target(f"Host time a layer, {name}", share, "at most", 0.25, "x stock", digits=2)
    report.same_output("Host time a layer", is_same)
