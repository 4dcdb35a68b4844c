"""The longest 720p video that each card can sample with Wan 14B, on the CUDA stand-in."""

import functools

from .paging import POLICY, on_card, serve

CARDS = (4, 6, 8, 12)
FAMILY = "wan14_short"  # every block has the same activations, so three stand for forty
STEP = 5  # latent frames, which is 20 frames of video


def frames(latent_frames):
    return 4 * latent_frames - 3


def longest(holds, known, *steps):
    for step in steps:
        while holds(known + step):
            known += step
    return known


def run(report, scratch, rounds):
    if starting := serve(report, scratch, "Longest video"):
        with starting as server:
            rows = list(measure(server))
        report.table("The most frames of 720p with Wan 14B, with 32 GB of RAM", rows)


def measure(server):
    """A larger card starts from the lengths of the smaller one."""

    def samples(card, policy, count):
        return on_card(server, card, FAMILY, f"1 16 {count} 90 160", policy, 1, False) is not None

    def keeps_the_bits(card, count):
        logged = len(server.log())
        return samples(card, POLICY, count) and "change the" not in server.log()[logged:]

    stock, ours = 0, 21  # the `paging` section shows that the smallest card samples 81 frames
    for card in CARDS:
        stock = longest(functools.partial(samples, card, None), stock, 4, 1)
        ours = longest(functools.partial(keeps_the_bits, card), ours, 2 * STEP, STEP)
        yield {"Card": f"{card} GB", "Stock": frames(stock), "Paged, same bits": frames(ours)}
