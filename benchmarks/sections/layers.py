"""Whether planning and bookkeeping grow in step with the number of layers."""

from harness.figures import Figure
from harness.layer_runner import LayerRunner
from harness.workers import Worker, interleave

FEW, MANY = 1_000, 10_000
# Linear growth gives 1 and quadratic growth 10. The rest allows for the processor's caches.
LINEAR_LIMIT = 1.5


def run(report, scratch, rounds):
    with (
        Worker(LayerRunner, FEW, scratch / "few.safetensors") as few,
        Worker(LayerRunner, MANY, scratch / "many.safetensors") as many,
    ):
        few.wait_until_ready()
        many.wait_until_ready()
        workers = {FEW: few, MANY: many}
        results = interleave(workers, rounds, lambda worker: worker.call("seconds_by_phase"))
    rows = []
    for phase in results[FEW][0]:
        each = {n: Figure(turn[phase] / n * 1e6 for turn in results[n]) for n in results}
        rows.append({"Phase": phase} | {f"{n:,} layers": f"{each[n]:.0f}" for n in each})
        growth, unit = each[MANY] / each[FEW], f"x a layer's time at {FEW:,}"
        report.target(f"{MANY:,} layers, {phase}", growth, "at most", LINEAR_LIMIT, unit, digits=2)
    report.table("Microseconds a layer, with half of them streamed", rows)
