"""Eight-bit forms of a large weight: codes, and a scale for each output row."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..internals import FP8, scaled_mm
from .forms import Form
from .sources import Layout, aligned

_SMALLEST_NUMEL = 1 << 14
_NARROWEST = 64  # a model's first and last projections are narrow, and the most sensitive
_SLICE_ELEMENTS = 1 << 18


def is_worth_quantizing(layout: Layout) -> bool:
    if len(layout.shape) < 2 or layout.numel < _SMALLEST_NUMEL:
        return False
    is_wide_float = layout.dtype.is_floating_point and layout.dtype.itemsize > 1
    return is_wide_float and min(layout.shape[0], layout.numel // layout.shape[0]) > _NARROWEST


@dataclass(frozen=True)
class Quantized(Form):
    """A weight that the `storage` option holds as eight-bit codes, with a scale for each row."""

    codes_dtype: torch.dtype
    decoded: Layout

    def layouts(self) -> list[Layout]:
        shape = self.decoded.shape
        scales = (shape[0], *[1] * (len(shape) - 1))
        return [
            Layout.contiguous(shape, self.codes_dtype),
            Layout.contiguous(scales, self.decoded.dtype),
        ]

    @property
    def _slice_rows(self) -> int:
        rows = self.decoded.shape[0]
        return min(max(_SLICE_ELEMENTS * rows // self.decoded.numel, 1), -(-rows // 8))

    @property
    def work_bytes(self) -> int:
        """What `encode` holds besides its input."""
        one_slice = self._slice_rows * self.decoded.numel // self.decoded.shape[0]
        return (
            sum(aligned(layout.nbytes) for layout in self.layouts()) + aligned(8 * one_slice) + 2048
        )

    def _slices(self, *tensors: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
        return zip(*(tensor.split(self._slice_rows) for tensor in tensors), strict=True)

    def encode(self, weight: torch.Tensor) -> list[torch.Tensor]:
        codes, scales = (
            torch.empty_strided(
                layout.shape, layout.stride, dtype=layout.dtype, device=weight.device
            )
            for layout in self.layouts()
        )
        is_float = self.codes_dtype.is_floating_point
        largest = torch.finfo(self.codes_dtype).max if is_float else 127
        precision = torch.finfo(scales.dtype)
        within_row = tuple(range(1, weight.dim()))
        for rows, row_codes, row_scales in self._slices(weight, codes, scales):
            values = rows.to(torch.float32, copy=True)
            exact = values.abs().amax(within_row, keepdim=True) / largest
            # Rounded up, so that no code overflows, and never to zero.
            floor = max(precision.tiny * precision.eps, 1e-30)
            row_scales.copy_(exact * (1 + precision.eps) + floor)
            values.div_(row_scales.float()).clamp_(-largest, largest)
            row_codes.copy_(values if is_float else values.round_())
        return [codes, scales]

    def decode_into(self, target: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
        if codes.device.type != "cpu":
            target.copy_(codes).mul_(scales)
            return
        # Each slice stays in the CPU's cache.
        for rows, row_codes, row_scales in self._slices(target, codes, scales):
            if self.codes_dtype == torch.float8_e4m3fn:
                rows.copy_(_shrunk_halves(row_codes)).mul_(row_scales * 256)
            else:
                rows.copy_(row_codes).mul_(row_scales)

    def assemble(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        layout, device = self.decoded, tensors[0].device
        target = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=device)
        self.decode_into(target, *tensors)
        return target


def _shrunk_halves(codes: torch.Tensor) -> torch.Tensor:
    """Each finite fp8 value over 256, exactly: its bits are those of a half with a lower exponent.

    A CPU converts halves in hardware, and fp8 one value at a time.
    """
    bits = codes.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(~0x407F)
    return bits.view(torch.float16)


def can_decode(device: torch.device, codes_dtype: torch.dtype) -> bool:
    try:
        torch.zeros(1, dtype=torch.uint8, device=device).view(codes_dtype).float()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return True


def _scaled_in_the_kernel(
    a: torch.Tensor, b: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    product: torch.Tensor = scaled_mm(a, b, rows, columns, out_dtype=dtype)
    return product


def _scaled_afterwards(
    a: torch.Tensor, b: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """For builds with no kernel for row scales, as on Windows. Halves would overflow unscaled."""
    one = rows.new_ones(())
    wide = torch.bfloat16 if dtype == torch.float16 else dtype
    return _scaled_in_the_kernel(a, b, one, one, wide).mul_(rows).mul_(columns)


@functools.cache
def _product(
    device: torch.device, codes_dtype: torch.dtype, dtype: torch.dtype
) -> Callable[..., torch.Tensor] | None:
    """The first way of multiplying that gives the right answer here."""
    for way, out_dtype in itertools.product(
        (_scaled_in_the_kernel, _scaled_afterwards), (dtype, torch.bfloat16)
    ):
        product = functools.partial(way, dtype=out_dtype)
        try:
            codes = torch.ones(32, 32, dtype=torch.float32, device=device).to(codes_dtype)
            scales = torch.arange(1, 33, dtype=torch.float32, device=device).view(32, 1)
            result = product(codes, codes.t(), scales, scales.view(1, 32))
            if torch.allclose(result.float(), 32 * scales * scales.t(), rtol=0.02):
                return product
        except torch.OutOfMemoryError:
            raise  # it says nothing about the device, and must not be remembered
        except (RuntimeError, TypeError, ValueError):
            continue
    return None


def multipliable_dtype(device: torch.device) -> torch.dtype | None:
    """The fp8 that this device multiplies. AMD's MI300 has its own kind."""
    kinds = (torch.float8_e4m3fn, torch.float8_e4m3fnuz) if FP8.is_available else ()
    return next((kind for kind in kinds if _product(device, kind, torch.bfloat16)), None)


def fp8_linear(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor | None, bias: torch.Tensor | None
) -> torch.Tensor:
    """Each row of the input gets a scale of its own, so one outlier does not flatten the rest."""
    rows = x.reshape(-1, x.shape[-1])
    largest = torch.finfo(codes.dtype).max
    row_scales = (rows.abs().amax(1, keepdim=True).float() / largest).clamp_(min=1e-12)
    row_codes = (rows / row_scales).clamp_(-largest, largest).to(codes.dtype).contiguous()
    column_scales = row_scales.new_ones(len(codes)) if scales is None else scales.float()
    multiply = _product(x.device, codes.dtype, x.dtype)
    assert multiply is not None
    product = multiply(row_codes, codes.t(), row_scales, column_scales.view(1, -1))
    output = product.to(x.dtype).view(*x.shape[:-1], len(codes))
    return output if bias is None else output.add_(bias.to(x.dtype))
