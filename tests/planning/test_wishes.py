"""A VRAM budget that names cards, as people type it."""

import pytest

from memory_mode import PolicyError
from memory_mode.backend.manager.wishes import RAM, VRAM, Wish
from memory_mode.backend.planning.sizes import AUTO, GB, Budget


@pytest.mark.parametrize(
    "text",
    [
        "gpu:0 = 7 GB; gpu:1 = 5.5 GB",
        " cuda:1=5,5GB, cuda:0=7GB;",
        "GPU 0: 7\nGPU 1: 5632 MB\n",
        "gpu0 = 7G gpu1 = 5.5G",
        "xpu:0\u00a0=\u00a07 GB\u00a0;\u00a0xpu:1 = 5.5 GB; gpu:2 =",
    ],
)
def test_each_spelling_gives_the_same_figures(text):
    wish = Wish.of(VRAM, text)
    for each in (wish, Wish.of(VRAM, str(wish))):
        assert [each.on(card) for card in range(3)] == [Budget(7 * GB), Budget(11 * GB // 2), AUTO]


def test_a_leading_figure_is_for_the_cards_that_are_not_named():
    wish = Wish.of(VRAM, "6 GB; gpu:1 = off")
    assert [wish.on(card) for card in range(3)] == [Budget(6 * GB), None, Budget(6 * GB)]
    assert wish.retyped(0, "8 GB") == "6 GB; gpu:0 = 8 GB; gpu:1 = off"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (VRAM, "gpu:0 = 7 GB; cuda:0 = 5 GB", "names gpu:0 twice"),
        (VRAM, "gpu:0 = 7 GB; gpu:1 = lots", "vram_budget for gpu:1 'lots' is not a size"),
        (VRAM, "gpu:0 7 GB", "Write it as 6 GB or gpu:0 = 7 GB; gpu:1 = 5 GB"),
        (VRAM, "7 GB; 5 GB", "Write it as 6 GB or gpu:0 = 7 GB; gpu:1 = 5 GB"),
        (VRAM, "gpu:0 = 7 GB; cpu = 5 GB", "'7 GB; cpu = 5 GB' is not a size"),
        (RAM, "gpu:0 = 7 GB", "ram_budget 'gpu:0 = 7 GB' is not a size. Write it as 6 GB, 512"),
    ],
)
def test_a_mistake_is_named(name, text, words):
    with pytest.raises(PolicyError, match=words):
        Wish.of(name, text)


def test_a_guess_at_one_cards_figure_keeps_the_others():
    with pytest.raises(PolicyError) as refusal:
        Wish.of(VRAM, "gpu:0 = 50%; gpu:1 = 81920")
    assert refusal.value.offers == ((VRAM, "gpu:0 = 50%; gpu:1 = 81920 MB"),)
