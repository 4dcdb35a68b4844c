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

    @functools.cache
    def paged(card, count):
        """None if it does not sample, and otherwise whether it does with stock's bits."""
        if not samples(card, POLICY, count):
            return None
        return not server.entry(FAMILY)["inexact_operations"]

    def pages(card, count):
        return paged(card, count) is not None

    stock, exact, at_all = 0, 1, 1
    for card in CARDS:
        stock = longest(functools.partial(samples, card, None), stock, 4, 1)
        exact = longest(functools.partial(paged, card), exact, 2 * STEP, STEP)
        strides = (4 * STEP, STEP) if card == CARDS[0] else (STEP,)
        at_all = longest(functools.partial(pages, card), max(at_all, exact), *strides)
        yield {
            "Card": f"{card} GB",
            "Stock": frames(stock),
            "Memory Mode, same bits": frames(exact),
            "Memory Mode": frames(at_all),
        }
