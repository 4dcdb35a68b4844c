"""`flux_stand_in` with the whole of Flux in fp8. Its weights take 12 GB of real RAM."""

from support.stand_in.checkpoints import FLUX_FP8

from . import flux_stand_in
from .flux_stand_in import AUTO, GB, STREAM, Contender


def run(report, scratch, rounds):
    more = {
        "auto": Contender(8 * GB, AUTO, on_demand=True),
        "2 GB, pins for 9 GB": Contender(8 * GB, STREAM, on_demand=True, pin_allowance=9 * GB),
    }
    flux_stand_in.run(report, scratch, rounds, FLUX_FP8, "Full-size Flux", 8 * GB, more)
