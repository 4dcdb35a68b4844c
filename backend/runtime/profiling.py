"""Turns what has been measured of a model and its machine into the planner's inputs."""

from __future__ import annotations

from collections.abc import Sequence

from ..hardware.files import ReadOnlyFile
from ..planning.plan import Profile
from ..planning.schedule import Schedule
from ..weights.sources import FileSource
from ..weights.units import Block, Unit
from .costs import ready_bytes

_TIMED_SHARE = 0.9  # a call that used less of the weights says little about the next


def profile_of(units: Sequence[Unit], blocks: Sequence[Block], schedule: Schedule) -> Profile:
    index = {unit: i for i, unit in enumerate(units)}
    has_blocks = schedule.is_compiled or not schedule.skips_blocks
    groups = [tuple(index[unit] for unit in block.units) for block in blocks if has_blocks]
    named: dict[str, Block | Unit] = {unit.name: unit for unit in units}
    named |= {block.name: block for block in blocks}
    nbytes = {u: sum(map(ready_bytes, u.weights)) for u in units if not (u.fixed or u.is_table)}
    seconds: dict[Unit, float] = {}
    for name in filter(named.__contains__, schedule.seconds):
        members = [unit for unit in named[name].units if unit in nbytes]
        rate = schedule.seconds[name] / max(sum(nbytes[unit] for unit in members), 1)
        seconds |= {unit: rate * nbytes[unit] for unit in members}
    in_blocks = {unit for block in blocks for unit in block.units}
    expected = sum(nbytes[unit] for unit in in_blocks or nbytes)
    if schedule.is_compiled or sum(nbytes[unit] for unit in seconds) < _TIMED_SHARE * expected:
        return Profile(groups)
    in_order = {index[unit]: seconds.get(unit, 0.0) for unit in (*seconds, *nbytes)}
    return Profile(groups, in_order, schedule.link_rate)


def files_of(units: Sequence[Unit]) -> set[ReadOnlyFile]:
    sources = (part.source for unit in units for w in unit.weights for part in w.source.parts)
    return {source.file for source in sources if isinstance(source, FileSource)}
