"""Reads LoRA files for a library model, in the namings that trainers write."""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from ..errors import CheckpointError, PolicyError, UnsupportedError
from ..internals import parameters_of
from ..weights.adapters import Adapters, LowRank, Merger
from ..weights.formats.safetensors import PathLike, open_sources
from ..weights.sources import aligned, is_castable
from ..weights.units import Unit, plain_name
from ..weights.weight import Patch

_KEY = re.compile(
    r"(?P<layer>.+?)\.(?:(?P<down>lora_A|lora_down|lora\.down)|(?P<up>lora_B|lora_up|lora\.up)"
    r"|(?P<alpha>alpha)|(?P<diff>diff)|(?P<diff_b>diff_b)|(?P<dora_scale>dora_scale)"
    r"|(?P<magnitude>lora_magnitude_vector|magnitude))(?:\.default)?(?:\.weight)?"
)
_OTHER_KINDS = {
    "LoHa": r"hada_[wt]\d",
    "LoKr": r"lokr_[wt]\d",
    "OFT or BOFT": r"b?oft_\w",
    "GLoRA": r"[ab][12]\.weight$",
    "LoCon with a Tucker core": r"lora_mid\b",
    "IA3": r"(ia3_l|on_input)\b",
    "VeRA": r"vera_lambda",
    "AdaLoRA": r"lora_E\b",
    "LoRA for an embedding": r"lora_embedding_[AB]\b",
}
_PREFIXES = ("", "base_model.model.", "diffusion_model.", "transformer.", "unet.", "model.")
_FLAT_PREFIXES = ("lora_unet_", "lora_transformer_", "lora_te_")


@dataclass(eq=False)
class Change:
    """What one LoRA adds to one weight: `scale` times a low-rank product, or a whole difference."""

    scale: float
    factors: tuple[torch.Tensor, torch.Tensor] | None = None  # down, up
    difference: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None  # a DoRA's; it has size 1 where norms are taken
    blend: float = 1.0  # a DoRA's strength, which acts on the result and not on the product

    @property
    def can_run_beside(self) -> bool:
        return self.factors is not None and self.factors[0].dim() == 2 and self.magnitude is None

    @functools.cached_property
    def adapter(self) -> LowRank:
        assert self.factors is not None
        return LowRank(*self.factors, self.scale)

    def add_to(self, total: torch.Tensor, weight: torch.Tensor) -> None:
        """A DoRA works from the plain `weight`, so the order of several does not matter."""
        if self.factors is None:
            assert self.difference is not None
            total.add_(_sent_to(total, self.difference), alpha=self.scale)
            return
        down, up = (_sent_to(total, factor).flatten(1) for factor in self.factors)
        product = (up @ down).view(total.shape)
        if self.magnitude is None:
            total.add_(product, alpha=self.scale)
            return
        weight = weight.to(total.dtype)
        direction = product.mul_(self.scale).add_(weight)
        across = [dim for dim, size in enumerate(self.magnitude.shape) if size == 1]
        norms = torch.linalg.vector_norm(direction, dim=across, keepdim=True)
        direction.div_(norms.clamp_min_(torch.finfo(total.dtype).tiny))
        total.add_(direction.mul_(_sent_to(total, self.magnitude)).sub_(weight), alpha=self.blend)


def _sent_to(total: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A merge may be part of every step, where a blocking copy would drain the device's queue."""
    return tensor.to(total.device, non_blocking=total.device.type != "mps").to(total.dtype)


def read_lora(
    module: nn.Module, weights: Mapping[str, torch.Tensor] | PathLike, strength: float
) -> dict[str, Change]:
    """By the key of the weight that each changes. A tensor that fits nowhere is an error."""
    if not isinstance(strength, numbers.Real) or not math.isfinite(strength):
        raise PolicyError(f"strength {strength!r} is not a finite number. Give one such as 0.8.")
    if not isinstance(weights, Mapping):
        weights = {key: source.read() for key, source in open_sources(weights).items()}
    for kind, pattern in _OTHER_KINDS.items():
        for key in (key for key in weights if re.search(rf"\.{pattern}", str(key))):
            raise UnsupportedError(
                f"{key!r} belongs to an adapter of the kind {kind}, and add_lora applies only LoRA "
                "and DoRA. Merge the adapter into the model with the tool that trained it."
            )
    spellings = _spellings(module)
    by_layer: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in weights.items():
        match = _KEY.fullmatch(str(key))
        if match is None or match["layer"] not in spellings:
            raise _misfit(key, "is not a plain LoRA tensor for any layer of this model")
        name, *others = spellings[match["layer"]]
        if others:
            raise _misfit(key, f"could be for {name!r} or for {others[0]!r}")
        tensors, role = by_layer.setdefault(name, {}), str(match.lastgroup)
        if role in tensors:
            raise _misfit(key, f"is a second {role} tensor for {name!r}")
        tensors[role] = _checked(key, tensor, role)
    changes: dict[str, Change] = {}
    for name, tensors in by_layer.items():
        changes |= _changes(name, module.get_submodule(name), tensors, strength)
    if not changes:
        raise CheckpointError("The LoRA is empty. Give its tensors, or its safetensors file.")
    return changes


def _spellings(module: nn.Module) -> dict[str, list[str]]:
    """The layers that each name in a LoRA may mean. Underscores can hide which one."""
    names = list(dict.fromkeys(plain_name(name) for name, _ in module.named_modules() if name))
    spellings: dict[str, list[str]] = {}
    for prefix in _FLAT_PREFIXES:
        for name in names:
            spellings.setdefault(prefix + name.replace(".", "_"), []).append(name)
    for prefix in reversed(_PREFIXES):
        spellings |= {prefix + name: [name] for name in names}
    return spellings


def _checked(key: str, value: object, role: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.is_meta or not value.numel():
        raise _misfit(key, "is not a tensor with values")
    tensor = value.detach().cpu()
    is_float = tensor.is_floating_point() and is_castable(tensor.dtype)
    if role == "alpha":
        is_real = is_float or not (tensor.is_floating_point() or tensor.is_complex())
        if tensor.numel() != 1 or not is_real or not math.isfinite(tensor.item()):
            raise _misfit(key, "is not one finite number")
    elif not is_float:  # integers would need scales that we know nothing of
        raise _misfit(key, f"is stored as {tensor.dtype}, which cannot be added to a weight")
    return tensor


def _changes(
    name: str, layer: nn.Module, tensors: dict[str, torch.Tensor], strength: float
) -> dict[str, Change]:
    changes = {}
    for kind, parameter in (("diff", "weight"), ("diff_b", "bias")):
        if kind in tensors:
            if tensors[kind].shape != getattr(parameters_of(layer).get(parameter), "shape", None):
                raise _misfit(
                    f"{name}.{kind}", f"does not have the shape of the layer's {parameter}"
                )
            changes[f"{name}.{parameter}"] = Change(strength, difference=tensors[kind])
    if tensors.keys() & {"down", "up", "alpha", "dora_scale", "magnitude"}:
        down, up = tensors.get("down"), tensors.get("up")
        weight = parameters_of(layer).get("weight")
        if weight is None:
            raise _misfit(name, "is for a layer with no weight of its own")
        if down is None or up is None or "diff" in tensors:
            raise _misfit(name, "needs exactly one down and one up tensor")
        outputs_at = 0
        if _is_transposed(layer) and down.dim() == up.dim() == 2:
            down, up, outputs_at = up.t(), down.t(), 1
        sides = [(len(t), math.prod(t.shape[1:])) for t in (up, down, weight) if t.dim() > 1]
        if len(sides) < 3 or sides[:2] != [(len(weight), len(down)), (len(down), sides[2][1])]:
            raise _misfit(name, f"has factors that do not make the shape {tuple(weight.shape)}")
        scale = tensors["alpha"].item() / len(down) if "alpha" in tensors else 1
        factors = down, up.flatten(1)
        magnitude = _magnitude(name, tensors, weight.shape, outputs_at)
        changes[f"{name}.weight"] = (
            Change(strength * scale, factors)
            if magnitude is None
            else Change(scale, factors, magnitude=magnitude, blend=strength)
        )
    return changes


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer, the Conv1D of transformers, has a row for each input."""
    return any(cls.__name__ == "Conv1D" for cls in type(layer).__mro__)


def _magnitude(
    name: str, tensors: dict[str, torch.Tensor], shape: torch.Size, outputs_at: int
) -> torch.Tensor | None:
    """PEFT has one for each output. LyCORIS has one for each output or, as a row, each input."""
    magnitude = tensors.get("magnitude", tensors.get("dora_scale"))
    if magnitude is None:
        return None
    is_row = "magnitude" not in tensors and len(magnitude.shape[1:]) > 0 and magnitude.shape[1] > 1
    along = 1 if is_row else outputs_at
    if magnitude.numel() != shape[along] or tensors.keys() >= {"magnitude", "dora_scale"}:
        raise _misfit(name, f"has DoRA magnitudes that do not fit {tuple(shape)}")
    return magnitude.reshape([size if dim == along else 1 for dim, size in enumerate(shape)])


def _misfit(key: str, cause: str) -> CheckpointError:
    return CheckpointError(f"The LoRA's {key!r} {cause}. Use a LoRA that was made for this model.")


@dataclass
class LoraSet:
    """The LoRAs of one handle, by name."""

    by_name: dict[str, dict[str, Change]] = field(default_factory=dict)
    merger: Merger | None = None

    def split(
        self, module: nn.Module, units: list[Unit], merges: bool
    ) -> tuple[dict[str, Adapters], dict[str, Patch]]:
        """Unless it `merges` all, plain low-rank changes to linear layers run beside them."""
        called = {caller() for unit in units if len(unit.callers) == 1 for caller in unit.callers}
        adapters, patches = {}, {}
        for key in dict.fromkeys(key for changes in self.by_name.values() for key in changes):
            layer = module.get_submodule(key.rpartition(".")[0])
            changes = [changes[key] for changes in self.by_name.values() if key in changes]
            is_linear = isinstance(layer, nn.Linear) and layer in called
            beside = [c for c in changes if is_linear and c.can_run_beside and not merges]
            merged = tuple(change for change in changes if change not in beside)
            if beside:
                adapters[key] = Adapters((change.adapter for change in beside), self.merger)
            if merged:
                work = 4 * aligned(4 * module.get_parameter(key).numel())
                patches[key] = Patch(merged, functools.partial(_merge, merged), work)
        return adapters, patches


def _merge(changes: tuple[Change, ...], weight: torch.Tensor) -> torch.Tensor:
    total = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    for change in changes:
        change.add_to(total, weight)
    return total.to(weight.dtype)
