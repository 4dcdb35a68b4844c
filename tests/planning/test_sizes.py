import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memory_mode import PolicyError
from memory_mode.backend.planning.policy import Policy
from memory_mode.backend.planning.sizes import GB, KB, MB, format_size, parse_budget

SPELLINGS = {
    **dict.fromkeys(["6 GB", "6gb", "6G", "6 GiB", "6", " 6\u00a0GB "], 6 * GB),
    **dict.fromkeys(["6.5 GB", "6,5 GB", "6,50"], 13 * GB // 2),
    **dict.fromkeys(["512 MB", ".5", "0,500 GB"], 512 * MB),
    **dict.fromkeys(["auto", "", " AUTO ", None]),
    "64 KB": 64 * KB,
    "50%": 5 * GB,
    "12.5 %": 5 * GB // 4,
    4096: 4096,
}


@pytest.mark.parametrize(("text", "nbytes"), SPELLINGS.items())
def test_spellings(text, nbytes):
    assert parse_budget(text, "vram_budget").resolve(10 * GB) == nbytes


@pytest.mark.parametrize(
    "value", ["six", "6 GBs", "-1", "1e3", "GB", "6.", "1.2.3", "101%", "nan", -1, 1.5, True]
)
def test_a_misspelt_budget_is_refused_by_name(value):
    with pytest.raises(PolicyError, match="ram_budget"):
        parse_budget(value, "ram_budget")


def test_a_thousands_comma_is_not_guessed():
    with pytest.raises(PolicyError, match=r"ambiguous.*1500 or 1\.500"):
        parse_budget("1,500 MB", "vram_budget")


def test_bytes_typed_as_a_bare_number_do_not_lift_the_limit():
    with pytest.raises(PolicyError, match="a bare number means GB"):
        parse_budget("6000000000", "vram_budget")


def test_an_unknown_mode_lists_the_known_ones():
    with pytest.raises(PolicyError, match=r"'steam'.*auto, resident, swap, stream, layer, disk"):
        Policy.parse("steam")


@settings(derandomize=True, database=None)
@given(st.integers(0, 1 << 42))
def test_a_size_rounded_up_reads_back_as_enough(nbytes):
    assert nbytes <= parse_budget(format_size(nbytes, round_up=True), "").nbytes <= nbytes * 1.1
