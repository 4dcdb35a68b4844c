import itertools
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memory_mode import BudgetError
from memory_mode.backend.planning.plan import Limit, Limits, Profile, Topology, UnitSize
from memory_mode.backend.planning.planner import make_plan, smallest_device_bytes
from memory_mode.backend.planning.policy import Mode
from memory_mode.backend.planning.sizes import GB, MB, parse_budget

PLENTY = 1 << 50


@st.composite
def unit_sizes(draw):
    size = draw(st.integers(1, 4000)) * 1024
    packed = draw(st.sampled_from([size, size // 2]))
    on_file, patched = draw(st.booleans()), draw(st.booleans())
    return UnitSize(
        kept=size,
        slot=packed,
        cached=size if patched else packed * on_file,
        read=packed * on_file,
        scratch=size * (packed < size),
        work=3 * size * patched,
        patched=patched,
        fixed=draw(st.integers(0, 9)) == 0,
    )


def limits(vram=None, ram=None, topology=Topology.DISCRETE, free=PLENTY):
    return Limits(topology, Limit(vram, free), Limit(ram, PLENTY))


def uniform(count, size=MB):
    return [UnitSize(kept=size, slot=size, cached=size, read=size)] * count


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(
    st.lists(unit_sizes(), min_size=1, max_size=25),
    st.sampled_from(Mode),
    st.sampled_from(Topology),
    st.integers(0, 60 * MB),
    st.integers(0, 60 * MB),
)
def test_a_plan_holds_its_budgets_or_names_budgets_that_work(units, mode, topology, vram, ram):
    budgets = {"vram_budget": vram, "ram_budget": ram}
    for _ in range(3):
        try:
            plan = make_plan(units, mode, limits(*budgets.values(), topology))
            break
        except BudgetError as error:
            name, smallest = re.match(r"(\w+) is .*works is ([\d.]+ \w+)", str(error)).groups()
            assert parse_budget(smallest, name).nbytes > budgets[name]
            budgets[name] = parse_budget(smallest, name).nbytes
    else:
        pytest.fail("the budgets that the messages named did not work")

    streamed = [unit for index, unit in enumerate(units) if index not in plan.kept]
    on_device = sum(units[i].kept for i in plan.kept) + plan.ring_bytes + plan.scratch_bytes
    # The late units and the ring come after the load's merges, but not after those of each step.
    repeated = [u.work for i, u in enumerate(units) if i not in plan.kept | plan.cached]
    merging = sum(units[i].kept for i in plan.kept - plan.late) + max(u.work for u in units)
    on_device = max(on_device + max(repeated, default=0), merging)
    assert all(i in plan.cached for i in plan.late if units[i].patched)
    in_ram = sum(units[i].cached for i in plan.cached) + plan.buffers.nbytes
    assert topology is Topology.CPU or on_device <= budgets["vram_budget"]
    assert in_ram + on_device * (topology is not Topology.DISCRETE) <= budgets["ram_budget"]
    for unit in streamed:
        assert unit.slot <= plan.ring_bytes and unit.scratch <= plan.scratch_bytes
        assert not unit.fixed
    assert not (streamed and mode in (Mode.RESIDENT, Mode.SWAP))


def test_auto_is_resident_only_if_all_fits():
    assert make_plan(uniform(100), Mode.AUTO, limits(100 * MB)).mode is Mode.RESIDENT
    plan = make_plan(uniform(100), Mode.AUTO, limits(99 * MB))
    assert (plan.mode, plan.reason) == (Mode.STREAM, "100 MB does not fit in 99 MB")


def test_a_budget_does_not_make_memory_appear():
    assert make_plan(uniform(100), Mode.AUTO, limits(GB, free=40 * MB)).device_bytes <= 40 * MB


def test_kept_units_are_spread_over_the_pass():
    kept = sorted(make_plan(uniform(200), Mode.STREAM, limits(60 * MB)).kept)
    assert len(kept) >= 50
    assert max(b - a for a, b in itertools.pairwise([0, *kept, 200])) <= 5


def test_a_changed_budget_moves_only_the_difference():
    first = make_plan(uniform(200), Mode.STREAM, limits(100 * MB)).kept
    assert make_plan(uniform(200), Mode.STREAM, limits(70 * MB), first).kept < first
    assert make_plan(uniform(200), Mode.STREAM, limits(130 * MB), first).kept > first


def test_layer_holds_two_layers():
    assert make_plan(uniform(50), Mode.LAYER, limits()).device_bytes == 2 * MB


def test_disk_uses_ram_only_when_given_some():
    assert not make_plan(uniform(50), Mode.DISK, limits(10 * MB)).cached
    assert make_plan(uniform(50), Mode.DISK, limits(10 * MB, 30 * MB)).cached
    assert not make_plan(uniform(50), Mode.DISK, limits(topology=Topology.CPU)).kept


def test_on_a_cpu_the_reason_says_which_budget_binds():
    plan = make_plan(uniform(50), Mode.AUTO, limits(1, topology=Topology.CPU))
    assert plan.mode is Mode.RESIDENT and "only ram_budget has an effect" in plan.reason


def with_lora(units, work):
    return [replace(unit, work=work, patched=True) for unit in units]


def test_a_lora_that_waits_merged_in_ram_costs_no_residency():
    plain = make_plan(uniform(100), Mode.AUTO, limits(50 * MB))
    plan = make_plan(with_lora(uniform(100), 24 * MB), Mode.AUTO, limits(50 * MB))
    assert (plan.kept, plan.ring_bytes, plan.work_bytes) == (plain.kept, plain.ring_bytes, 0)
    assert plan.late and plan.peak_bytes <= 50 * MB


def blocks_of(count, layers=4):
    return [tuple(range(start, start + layers)) for start in range(0, count * layers, layers)]


def test_whole_blocks_stream_if_two_slots_fit_and_layers_if_not():
    profile = Profile(blocks_of(10))
    plan = make_plan(uniform(40), Mode.STREAM, limits(20 * MB), profile=profile)
    assert (plan.slot_bytes, plan.ring_bytes, plan.device_bytes) == (4 * MB, 8 * MB, 20 * MB)
    assert all(len(plan.kept.intersection(block)) in (0, 4) for block in profile.blocks)
    assert make_plan(uniform(40), Mode.STREAM, limits(7 * MB), profile=profile).slot_bytes == 0


def test_blocks_that_compute_briefly_stay():
    """The first half computes in a tenth of the time, which cannot hide its transfers."""
    seconds = {index: 0.1 if index < 40 else 1.0 for index in range(80)}
    profile = Profile(blocks_of(20), seconds, link_rate=1.2 * MB)
    plan = make_plan(uniform(80), Mode.STREAM, limits(48 * MB), profile=profile)
    assert len([index for index in plan.kept if index < 40]) >= 0.8 * len(plan.kept)


def test_a_plan_suits_wavering_memory_but_not_less_than_it_holds():
    plan = make_plan(uniform(100), Mode.AUTO, limits(free=50 * MB))
    verdicts = [plan.suits(limits(free=free * MB), slack=3 * MB) for free in (49, 50, 52, 54)]
    assert verdicts == [False, True, True, False]


@settings(derandomize=True, database=None, max_examples=100, deadline=None)
@given(st.lists(unit_sizes(), min_size=8, max_size=24), st.integers(20 * MB, 60 * MB), st.randoms())
def test_a_timed_plan_holds_its_budget(units, vram, random):
    blocks = [tuple(i for i in b if not units[i].fixed) for b in blocks_of(len(units) // 2, 2)]
    seconds = {index: random.random() for index in range(len(units))}
    profile = Profile(blocks, seconds, link_rate=random.choice([MB, 10 * MB]))
    vram = max(vram, smallest_device_bytes(units))
    plan = make_plan(units, Mode.STREAM, limits(vram), profile=profile)
    streamed = [
        [units[i].slot for i in range(len(units)) if i in b and i not in plan.kept] for b in blocks
    ]
    assert plan.device_bytes <= vram
    assert all(unit.slot <= plan.ring_bytes for i, unit in enumerate(units) if i not in plan.kept)
    assert not plan.slot_bytes or max(map(sum, streamed)) <= plan.slot_bytes <= plan.ring_bytes / 2


@pytest.mark.parametrize(("ram", "is_read_again"), [(GB, False), (34 * MB, True)])
def test_a_slab_stays_whole_while_ram_has_room_for_it(ram, is_read_again):
    """Layers stream where blocks did, so some of each slab's units move to the device."""
    slabs = blocks_of(10)
    room = limits(16 * MB, ram)
    plan = make_plan(uniform(40), Mode.STREAM, room, cached_before=range(40), slabs=slabs)
    assert plan.cached >= set(range(40)) - plan.kept and plan.ram_bytes <= ram
    assert any(0 < len(plan.cached.intersection(slab)) < 4 for slab in slabs) == is_read_again
