"""`spilled_tensors`: any work on large CPU tensors, within a budget for the RAM that they take."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import UnsupportedError
from ..hardware import ram
from ..hardware.scratch import Scratch, file_system_in_ram
from ..manager.manager import MANAGER
from ..manager.pools import ram_margin
from ..planning.sizes import parse_budget
from ..runtime.paged_calls import is_moving_weights
from ..spilling.spiller import Spiller
from ..spilling.trimming import Trimmer

_REMEDY = "give spilled_tensors a folder on another disk"


class SpilledTensors:
    """What a `spilled_tensors` block has done so far."""

    def __init__(self, nbytes: int, folder: Path) -> None:
        self.margin_bytes = ram_margin(nbytes)
        self._room_bytes, self._scratch = nbytes - self.margin_bytes, Scratch(folder, _REMEDY)
        self._scratch.check_cancel = MANAGER.check_cancel
        self.spiller = Spiller(self, self._scratch, Trimmer(self.margin_bytes // 2))

    @property
    def peak_bytes(self) -> int:
        """The most RAM that its large tensors held, with the part of the files that was in use."""
        return self.spiller.peak_bytes + min(self.margin_bytes, self.written_bytes)

    @property
    def written_bytes(self) -> int:
        return self._scratch.written_bytes

    def left_bytes(self) -> int:
        return self._room_bytes - self.spiller.held_bytes

    def make_room(self, nbytes: int) -> bool:
        """A small tensor is most often a temporary, so older ones go in its place."""
        if nbytes <= self.margin_bytes:
            self.spiller.spill(self.spiller.claims, nbytes - self.left_bytes())
            ram.trim_heap()
        return nbytes <= self.left_bytes()

    def tolerates(self, nbytes: int, held_bytes: int) -> bool:
        return False


@contextlib.contextmanager
def spilled_tensors(
    budget: int | str | None, folder: str | os.PathLike[str] | None = None
) -> Iterator[SpilledTensors]:
    """Large CPU tensors that this thread makes inside hold at most `budget` of RAM together.

    The others lie in scratch files in `folder`, and stay ordinary tensors after the block.
    """
    nbytes = parse_budget(budget, "budget").resolve(ram.total_bytes())
    # Many Linux systems keep their usual folder for temporary files in RAM.
    folders = [tempfile.gettempdir(), "/var/tmp"] if folder is None else [folder]
    on_disk = next((one for one in map(Path, folders) if not file_system_in_ram(one)), None)
    if on_disk is None:
        raise UnsupportedError(
            f"{folders[0]} is on {file_system_in_ram(Path(folders[0]))}, which is itself in RAM, "
            f"so a scratch file there would save nothing. Please {_REMEDY}."
        )
    spilled = SpilledTensors(ram.spare_bytes() if nbytes is None else nbytes, on_disk)
    with spilled.spiller.active(lambda: is_moving_weights(MANAGER)):
        yield spilled
