"""What `numpy()` gives for a lazy tensor."""

from __future__ import annotations

from typing import Any

import numpy

from ..errors import UnsupportedError


class ReadOnlyArray(numpy.ndarray[Any, Any]):
    """A copy of a streamed weight, which says why it takes no write: that would be lost."""

    @classmethod
    def of(cls, array: numpy.ndarray[Any, Any]) -> ReadOnlyArray:
        array.flags.writeable = False
        return array.view(cls)

    def __setitem__(self, index: Any, value: Any) -> None:
        _writable(self)[index] = value

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_writable, kwargs["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **kwargs)


def _plain(value: Any) -> Any:
    return value.view(numpy.ndarray) if isinstance(value, ReadOnlyArray) else value


def _writable(value: Any) -> Any:
    """The array's own copies inherit its class, and may be written to."""
    if isinstance(value, ReadOnlyArray) and not value.flags.writeable:
        raise UnsupportedError(
            "This array is only a copy of a weight that Memory Mode streams, so a write to it "
            "would be lost. Write to the tensor, as with weight.copy_(torch.from_numpy(values))."
        )
    return _plain(value)
