"""What a budget costs each node, counted in calls of the pack's own functions."""

import pytest

from support.costs import chain_cost

BUDGET = "1 GB", "1 GB"


def calls(server, link, length):
    return chain_cost(server, link, length, *BUDGET, counts=True)["calls"]


def test_a_load_costs_no_more_in_a_longer_workflow(sim):
    calls(sim, "loading", 1)
    short, middle, long = (calls(sim, "loading", length) for length in (1, 6, 46))
    assert 0 < (long - middle) / 40 <= 1.01 * (middle - short) / 5


@pytest.mark.parametrize("link", ["plain", "the host's", "text"])
def test_a_node_that_does_nothing_costs_little(sim, link):
    """A thousand calls take about a millisecond."""
    assert 0 < calls(sim, link, 20) / 20 < 1500
