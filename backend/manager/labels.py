"""Who a model is. It is known by its files and its role, which outlive any one copy of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

Identity = tuple[tuple[str, ...], str]  # a model's files, and its kind

_PARTS = {"model": "diffusion model", "clip": "text encoder", "vae": "VAE"}

_namesakes: dict[str, frozenset[Identity]] = {}  # one entry for each file that was ever loaded


@dataclass(eq=False)
class Maker:
    """A node that built a model or gave it a policy.

    A later prompt may reuse its output under another number, so it is known by its `signature`.
    """

    signature: str
    node_id: str | None  # in the latest prompt; None if that has no such node
    sets_policy: bool


@dataclass(frozen=True)
class Label:
    """How the stats, the log and the nodes name a model."""

    name: str
    kind: str = "module"
    owner: str = "memory_mode"
    node_id: str | None = None  # when it was made
    leaner_loader: str | None = None  # one that would hold no copy of its own
    files: tuple[str, ...] = ()
    makers: tuple[Maker, ...] = ()  # the last one's policy applies

    def __post_init__(self) -> None:
        if self.identity is not None:
            _namesakes[self.name] = _namesakes.get(self.name, frozenset()) | {self.identity}

    @property
    def identity(self) -> Identity | None:
        return (self.files, self.kind) if self.files else None

    @property
    def current_node_id(self) -> str | None:
        return self.makers[-1].node_id if self.makers else self.node_id

    @property
    def title(self) -> str:
        """The name, with what it takes to tell this model from all others of that name."""
        others = _namesakes.get(self.name, frozenset()) if self.files else frozenset()
        rivals = [files for files, _ in others if files != self.files]
        title = f"{self.name} in {_own_folder(self.files, rivals)}" if rivals else self.name
        is_a_part = any(files == self.files and kind != self.kind for files, kind in others)
        if self.kind in _PARTS and (is_a_part or self.kind != "model"):
            title += f" ({_PARTS[self.kind]})"
        return title


def _own_folder(files: tuple[str, ...], rivals: list[tuple[str, ...]]) -> str:
    """The nearest folder that holds none of the rivals. No answer may give a whole path."""
    theirs = {folder for rival in rivals for file in rival for folder in Path(file).parents}
    own = (folder for file in files for folder in Path(file).parents if folder not in theirs)
    taken = {folder.name for folder in theirs}
    folders = [*own, Path(files[0]).parent]
    return next((f for f in folders if f.name not in taken), folders[0]).name
