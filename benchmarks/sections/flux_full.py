"""`flux_stand_in` with the whole of Flux in fp8. Its weights take 12 GB of real RAM."""

from support.stand_in.checkpoints import FLUX_FP8

from . import flux_stand_in


def run(report, scratch, rounds):
    flux_stand_in.run(report, scratch, rounds, FLUX_FP8, "Full-size Flux", 8 * flux_stand_in.GB)
