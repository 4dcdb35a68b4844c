import pytest

from memory_mode.backend.planning.schedule import CallOrder


def misses(order, calls):
    missed = 0
    for unit in calls:
        before, last = order.recent
        missed += last is not None and order.predict(before, last) != unit
        order.observe(unit)
    return missed


@pytest.mark.parametrize("calls", ["abcde", "edcba", "abcdae", "aebecede", "ace"])
def test_any_steady_order_is_learnt_across_steps(calls):
    order = CallOrder()
    order.declare("abcde")
    misses(order, calls * 3)
    assert misses(order, calls * 2) == 0


def test_the_declared_order_serves_the_first_pass_and_its_wrap():
    order = CallOrder()
    order.declare("abcde")
    assert misses(order, "abcdeabcde") == 0
