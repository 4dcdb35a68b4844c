"""A checkpoint of over 1 GB, with the server's memory measured by the operating system."""

from memory_mode.backend.planning.sizes import GB, MB
from support.server import Graph, tiny_models
from support.workflows import budgeted, model_chain, sample, sampled


def rise(server, policy, budget=None):
    graph = budgeted("auto", budget) if budget else Graph()
    latent = sample(graph, model_chain(graph, "flux_large", policy, on_demand=not budget))
    (digest,), nbytes = server.rise(lambda: server.digests(graph, latent))
    return digest, nbytes, server.entry("flux_large")


def test_disk_mode_and_a_memory_budget_hold_their_ram(cpu, host):
    path = tiny_models(host, "large") / "diffusion_models" / "flux_large.safetensors"
    assert path.stat().st_size >= GB
    sampled(cpu)  # imports and thread pools are not the model's
    got, streamed, _ = rise(cpu, {"mode": "disk", "ram_budget": "256 MB"})
    budgeted_digest, with_stock_loader, _ = rise(cpu, None, budget="256 MB")
    want, resident, entry = rise(cpu, {"mode": "resident"})
    cpu.unload()
    activations = max(resident - entry["total_bytes"], 0)
    print(f"disk: {streamed / MB:.0f} MB; activations: {activations / MB:.0f} MB")
    print(f"a stock loader under a Memory Budget: {with_stock_loader / MB:.0f} MB")
    assert with_stock_loader <= 256 * MB + 64 * MB
    assert got == budgeted_digest == want and resident > 0.9 * entry["total_bytes"]
    assert streamed <= 256 * MB + 64 * MB + activations
