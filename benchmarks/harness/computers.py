"""Three users' computers, and prompts that run on them in the stand-in's real time."""

import contextlib
from dataclasses import dataclass, replace

from support import workflows
from support.server import Graph, template_models
from support.stand_in import Card
from support.stand_in.templates import Wish

from . import MB
from .sampling import serving

GB = 1024 * MB


@dataclass(frozen=True)
class Computer:
    """Rates are for each second, as their makers publish them."""

    name: str
    vram: int  # less half a gigabyte for the driver and the screen
    ram_bytes: int
    room_bytes: int  # the RAM that is left for models and frames
    disk_rate: float
    link_rate: float
    flop_rate: float  # dense, in 16 bits with sums in 32

    @property
    def budgets(self):
        return f"{self.vram} B", f"{self.room_bytes} B"

    @property
    def unlimited(self):
        return replace(self, vram=256 * GB, ram_bytes=512 * GB, room_bytes=500 * GB)


# An RTX 2060 with an 870 EVO, an RTX 4060 with a 970 EVO Plus, and an RTX 4070 with a 980 Pro.
COMPUTERS = (
    Computer("6 GB, 16 GB, SATA", 11 * GB // 2, 16 * GB, 12 * GB, 0.56e9, 12e9, 25.8e12),
    Computer("8 GB, 16 GB, NVMe", 15 * GB // 2, 16 * GB, 12 * GB, 3.5e9, 12e9, 30.2e12),
    Computer("12 GB, 32 GB, NVMe", 23 * GB // 2, 32 * GB, 26 * GB, 7e9, 24e9, 58.3e12),
)
# Each follows the one before it, as a user's prompts do.
CASES = {
    "cold": Wish(),
    "new seed": Wish(seed=1),
    "new text": Wish(seed=1, text=Wish.text.replace("red", "grey")),
    "LoRA strength": Wish(seed=1, text=Wish.text.replace("red", "grey"), strength=0.8),
}


@dataclass(frozen=True)
class Prompt:
    """What one prompt took."""

    seconds: float
    read_bytes: int
    uploaded_bytes: int
    peak_bytes: int  # of VRAM
    flops: int
    nodes: list  # each one's name, seconds, bytes read and bytes uploaded
    uses: list  # of weights, if they were surveyed


def _between(before, after):
    return [late - early for early, late in zip(before, after, strict=True)]


def graph_of(template, wish, *budgets):
    graph = workflows.budgeted(*budgets) if budgets else Graph()
    template(graph, wish)
    return graph


def cases_of(template):
    """A template with no LoRA has no strength to change."""
    has_lora = (
        graph_of(template, CASES["new text"]).nodes
        != graph_of(template, CASES["LoRA strength"]).nodes
    )
    return {name: wish for name, wish in CASES.items() if has_lora or name != "LoRA strength"}


@contextlib.contextmanager
def switched_on(host, scratch, computer, is_stock):
    """Gives a server, and a function that runs a template on it."""

    def run(template, wish):
        server.run(graph_of(template, wish, *(() if is_stock else computer.budgets)))
        taken = server.call("whole_prompts", do="take")
        nodes = [[name, *_between(*readings)] for name, *readings in taken["nodes"]]
        whole = _between(taken["nodes"][0][1], taken["nodes"][-1][2])
        return Prompt(*whole, taken["peak"], taken["flops"], nodes, taken["uses"])

    parts = {name: value for name, value in vars(computer).items() if name != "name"}
    models, flags = template_models(host), ["--cache-classic"]
    with serving(host, scratch, "stand-in", flags, models, Card(computer.vram)) as server:
        server.patience_seconds = 1800  # a long video that pages takes minutes of Python's time
        server.call("whole_prompts", do="build", **parts, is_stock=is_stock)
        yield server, run
