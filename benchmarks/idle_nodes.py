"""What a node that does no work costs, with and without a Memory Budget. Needs ComfyUI."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.costs import LINKS, chain_cost
from support.hosts import CHECKOUT, find_host, link_folder
from support.server import Server, tiny_models

LENGTHS, REPEATS = (25, 250), 3
BUDGETS = {"no budget": (), "budget": ("1 GB", "1 GB")}


def milliseconds(server, link, length, budget):
    seconds = min(chain_cost(server, link, length, *budget)["seconds"] for _ in range(REPEATS))
    return seconds / length * 1000


def measure(server):
    cases = [(name, length) for length in LENGTHS for name in BUDGETS]
    print(f"{'':<12}", *(f"{f'{length}, {name}':>16}" for name, length in cases))
    for link in LINKS:
        figures = (milliseconds(server, link, length, BUDGETS[name]) for name, length in cases)
        print(f"{link:<12}", *(f"{figure:>16.2f}" for figure in figures), flush=True)
    print("The prompt thread's processor time for each node of a chain, ComfyUI's included, in ms")


def main():
    host = find_host() or sys.exit("No ComfyUI found; set COMFYUI_PATH.")
    with tempfile.TemporaryDirectory() as folder:
        packs = Path(folder) / "custom_nodes"
        packs.mkdir()
        link_folder(packs / "panel_pack", CHECKOUT / "tests" / "support" / "panel_pack")
        server = Server(host, Path(folder), tiny_models(host), "sim")
        try:
            measure(server)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
