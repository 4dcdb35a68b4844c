import pytest

from memory_mode.backend.planning.schedule import CallOrder


def misses(order, calls):
    missed = 0
    for unit in calls:
        missed += bool(order.recent) and order.predict(order.recent) != unit
        order.observe(unit)
    return missed


@pytest.mark.parametrize("calls", ["abcde", "edcba", "abcdae", "aebecede", "ace", "abcabdabe"])
def test_any_steady_order_is_learnt_across_steps(calls):
    order = CallOrder()
    order.declare("abcde")
    misses(order, calls * 3)
    assert misses(order, calls * 2) == 0


def test_the_declared_order_serves_the_first_pass_and_its_wrap():
    order = CallOrder()
    order.declare("abcde")
    assert misses(order, "abcdeabcde") == 0


@pytest.mark.parametrize("prefix", ["blocks", "qwen3_4b.layers", "t5xxl.block"])
def test_in_the_first_pass_only_the_first_blocks_are_unforeseen(prefix):
    """The two tables serve three times in a block, as LTX's do."""
    inside = ["t", "u", "attn1", "t", "u", "attn2", "norm", "t", "u", "mlp"]
    order = CallOrder()
    order.declare([f"{prefix}.{n}.{name}" for n in range(9) for name in sorted(set(inside))])
    calls = [f"{prefix}.{n}.{name}" for n in range(9) for name in inside]
    misses(order, calls[: 2 * len(inside)])
    assert misses(order, calls[2 * len(inside) :] + calls) == 0
