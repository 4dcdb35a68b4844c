"""Applies the policy's lossy options, `storage` and `fp8_matmul`, to the weights that they suit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ..errors import UnsupportedError
from ..hardware.device import Device
from ..planning.policy import Policy, Storage
from ..weights.forms import PLAIN
from ..weights.quantizing import Quantized, can_decode, is_worth_quantizing, multipliable_dtype
from ..weights.weight import Weight

_FP8_MULTIPLE = 16  # the kernels need both dimensions to be one


def is_torch_linear(layer: nn.Module) -> bool:
    """Whether its call is known to be one product and nothing else."""
    owner = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    return isinstance(layer, nn.Linear) and (
        owner is nn.Linear or "forward_with_cast" in vars(owner)
    )


@dataclass(frozen=True)
class Options:
    """The dtypes that the lossy options come to on one device."""

    codes_dtype: torch.dtype | None = None  # for every large weight
    product_dtype: torch.dtype | None = None  # for linear layers, which then multiply in it
    note: str = ""

    @classmethod
    def of(cls, policy: Policy, device: Device) -> Options:
        product = multipliable_dtype(device.target) if policy.fp8_matmul else None
        codes = {Storage.FP8: product or torch.float8_e4m3fn, Storage.INT8: torch.int8}
        if policy.storage is Storage.FP8 and not can_decode(device.target, codes[Storage.FP8]):
            raise UnsupportedError(
                f"Storage 'fp8' needs a device that has fp8, and {device.target} has none. "
                "Choose storage 'int8'."
            )
        falls_back = policy.fp8_matmul and product is None
        note = f"{device.target} cannot multiply in fp8, so fp8_matmul is off" if falls_back else ""
        return cls(codes.get(policy.storage), product, note)

    def choose(
        self, weight: Weight, is_plain_linear: Callable[[nn.Module], bool]
    ) -> tuple[Quantized | None, bool]:
        """How to quantize the weight, and whether its layer multiplies in fp8."""
        if self.codes_dtype is None and self.product_dtype is None:
            return None, False
        binding, layout = weight.bindings[0], weight.layouts()[0]
        layer = binding.module()
        is_matrix = (
            binding.name == "weight" and weight.source.form is PLAIN and not weight.is_buffer
        )
        # A lookup would decode its whole table, and tables are sensitive.
        is_table = any(isinstance(other.module(), nn.Embedding) for other in weight.bindings)
        if layer is None or not is_matrix or is_table:
            return None, False
        multiplies = (
            self.product_dtype is not None
            and len(weight.bindings) == 1
            and is_plain_linear(layer)
            and not any(size % _FP8_MULTIPLE for size in layout.shape)
        )
        if not is_worth_quantizing(layout):
            return None, multiplies and layout.dtype == self.product_dtype
        codes = self.product_dtype if multiplies else self.codes_dtype
        return (None if codes is None else Quantized(codes, layout)), multiplies
