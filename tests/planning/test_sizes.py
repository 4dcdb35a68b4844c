import re
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memory_mode import PolicyError
from memory_mode.backend.api.memory import required_bytes
from memory_mode.backend.planning.policy import Policy
from memory_mode.backend.planning.sizes import GB, KB, MB, SIZES, format_size, parse_budget

SPELLINGS = {
    **dict.fromkeys(["6 GB", "6gb", "6G", "6 GiB", "6", " 6\u00a0GB "], 6 * GB),
    **dict.fromkeys(["6.5 GB", "6,5 GB", "6,50"], 13 * GB // 2),
    **dict.fromkeys(["512 MB", ".5", "0,500 GB"], 512 * MB),
    **dict.fromkeys(["auto", "", " AUTO ", None]),
    "64 KB": 64 * KB,
    "50%": 5 * GB,
    "12.5 %": 5 * GB // 4,
    4096: 4096,
    6e9: 6_000_000_000,
    0.3 * GB: 322122547,
    "6.125 GB": 49 * GB // 8,
    "1024,125 KB": MB + 128,
}


@pytest.mark.parametrize(("text", "nbytes"), SPELLINGS.items())
def test_spellings(text, nbytes):
    assert parse_budget(text, "vram_budget").resolve(10 * GB) == nbytes


@pytest.mark.parametrize(
    "value",
    ["six", "6 GBs", "-1", "1e3", "GB", "6.", "1.2.3", "101%", "nan", -1, 1e999, True],
)
def test_a_misspelt_budget_is_refused_by_name(value):
    with pytest.raises(PolicyError, match="ram_budget"):
        parse_budget(value, "ram_budget")


@pytest.fixture(autouse=True, scope="module")
def machine_with_64_gb():
    with mock.patch("psutil.virtual_memory", return_value=SimpleNamespace(total=64 * GB)):
        yield


def offered(parse, text):
    """The values that the message names after "Write", or None if the text is accepted."""
    try:
        parse(text)
    except PolicyError as error:
        named = re.search(r"Write (?:it as )?(.*?)(?: instead)?\.$", str(error))[1]
        values = re.split(", | or ", named)
        assert [value for _, value in error.offers] in (values, [])
        return values


def as_budget(text):
    return parse_budget(text, "vram_budget").resolve(10 * GB)


def as_size(text):
    return required_bytes(text, SimpleNamespace(total_bytes=lambda: 10 * GB), "free_first")


@pytest.mark.parametrize(
    ("text", "offers"),
    [
        ("1,500 MB", ["1500 MB", "1.5 MB"]),
        ("8.192 MB", ["8192 MB", "8.1920 MB"]),
        ("8,192", ["8192 MB", "8.192 GB"]),
        ("12,500%", ["12.5%"]),
        ("8192", ["8192 MB"]),
        ("256", ["256 MB"]),
        ("6000000000", ["6000000000 B"]),
        ("255", None),
        ("8192 GB", None),
    ],
)
def test_what_may_mean_something_else_is_not_guessed(text, offers):
    assert offered(as_budget, text) == offers


def test_a_large_bare_number_is_gb_on_a_machine_that_has_that_much():
    with mock.patch("psutil.virtual_memory", return_value=SimpleNamespace(total=1024 * GB)):
        assert as_budget("512") == 512 * GB


UNITS = {"": None, "%": Fraction(GB, 10), " B": 1, "k": KB, " MB": MB, "GiB": GB, " tb": 1024 * GB}


@settings(derandomize=True, database=None, max_examples=400)
@given(
    st.sampled_from([as_budget, as_size]),
    st.integers(0, 999) | st.integers(0, 10**19),
    st.sampled_from(["", ".", ","]),
    st.integers(0, 999).map("{:03}".format) | st.integers(0, 99).map(str),
    st.sampled_from([*UNITS, " gigs"]),
)
def test_every_offered_value_is_accepted_and_means_what_was_meant(parse, whole, mark, rest, unit):
    rest *= bool(mark)
    text = f"{whole}{mark}{rest}{unit}"
    numbers = Fraction(f"{whole}.{rest or 0}"), int(f"{whole}{rest}")
    values = offered(parse, text)
    if values is None:
        assert parse(text) == int(numbers[0] * (UNITS[unit] or GB))
    elif values[:3] == list(SIZES):
        assert all(offered(parse, value) is None for value in values)
    else:
        units = [UNITS[unit]] if unit else [1, MB, GB]
        assert not any(value[-1].isdigit() for value in values)
        assert {parse(value) for value in values} <= {int(n * u) for n in numbers for u in units}


@pytest.mark.parametrize("text", ["auto", "", "lots"])
def test_an_input_that_needs_a_size_does_not_offer_auto(text):
    assert offered(as_size, text) == list(SIZES)


def test_an_unknown_mode_lists_the_known_ones():
    with pytest.raises(PolicyError, match=r"'steam'.*auto, resident, swap, stream, layer, disk"):
        Policy.parse("steam")


@settings(derandomize=True, database=None)
@given(st.integers(0, 1 << 42))
def test_a_size_rounded_up_reads_back_as_enough(nbytes):
    assert nbytes <= parse_budget(format_size(nbytes, round_up=True), "").nbytes <= nbytes * 1.1
