"""One interface for running and training any torch model under a policy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import CheckpointError, PolicyError
from ..hardware.device import Device, DeviceLike
from ..internals import tree_leaves, tree_map, tree_map_only
from ..weights.forms import PLAIN, take_apart
from ..weights.sources import Layout, is_dense
from ..weights.weight import WeightSource
from . import shim_format
from .entries import moved_to
from .manage import Handle, manage


class InputGradients(NamedTuple):
    """Shaped like the inputs, with None for each that has no gradient."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _are_finite(tensors: list[torch.Tensor]) -> bool:
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors)
    checks = [tensor.isfinite().all() for tensor in values]
    return not checks or bool(torch.stack([check.to(checks[0].device) for check in checks]).all())


def _laid_out_like(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy in RAM. Kernels are chosen by a weight's strides, and differ in their last bits."""
    if take_apart(values, "")[0] is not PLAIN or not is_dense(weight):
        return values.detach().to("cpu", copy=True)
    return Layout.of(weight).as_dtype(values.dtype).in_ram().copy_(values.detach())


class ModelShim:
    """Runs, trains and saves one managed model, wherever its weights wait."""

    def __init__(
        self,
        model: nn.Module,
        *,
        config: Any = None,
        device: DeviceLike | None = None,
        mixed_precision: bool = False,
        grad_scaler: torch.amp.GradScaler | None = None,
        serialize_model: Callable[[nn.Module], bytes] | None = None,
        deserialize_model: Callable[[nn.Module, bytes, torch.device], nn.Module] | None = None,
        **policy: Any,
    ) -> None:
        """`policy` is passed to `manage`."""
        self.handle: Handle = manage(model, device=device, **policy)
        self.config = {} if config is None else config
        self.mixed_precision = mixed_precision
        self._policy = policy
        self._serialize, self._deserialize = serialize_model, deserialize_model
        self._has_own_scaler = grad_scaler is None
        self.grad_scaler = grad_scaler or self._default_scaler()
        self._overflowed = False

    @property
    def model(self) -> nn.Module:
        return self.handle.module

    @property
    def device(self) -> torch.device:
        return self.handle.model.device.target

    def _default_scaler(self) -> torch.amp.GradScaler:
        kind = self.device.type
        underflows = self.mixed_precision and torch.get_autocast_dtype(kind) == torch.float16
        return torch.amp.GradScaler(kind, enabled=underflows)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type) if self.mixed_precision else nullcontext()

    def __call__(self, *args: Any, is_train: bool = False, **kwargs: Any) -> Any:
        return (self.begin_update if is_train else self.predict)(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Runs in eval mode without gradients, and leaves each module's mode as it was."""
        modes = [(module, module.training) for module in self.model.modules()]
        args, kwargs = moved_to(self.device, (args, kwargs))
        self.model.eval()
        try:
            with torch.no_grad(), self._autocast():
                return self.model(*args, **kwargs)
        finally:
            for module, training in modes:
                module.training = training

    def begin_update(self, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., InputGradients]]:
        """Runs in training mode. Give the callback the output's gradient, or none for a loss."""
        with torch.inference_mode(False), torch.enable_grad():
            args, kwargs = tree_map_only(torch.Tensor, self._as_leaf, (args, kwargs))
            self.model.train()
            with self._autocast():
                output = self.model(*args, **kwargs)

        def backprop(d_output: Any = None) -> InputGradients:
            with torch.inference_mode(False):
                self._backward(output, d_output)
                return self._input_gradients(args, kwargs)

        return output, backprop

    def _as_leaf(self, tensor: torch.Tensor) -> torch.Tensor:
        leaf = tensor.detach().to(self.device, copy=tensor.is_inference())
        return leaf.requires_grad_(leaf.is_floating_point())

    def _backward(self, output: Any, d_output: Any) -> None:
        outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        if d_output is None and outputs and outputs[0].numel() == 1:
            outputs, d_output = outputs[:1], torch.ones_like(outputs[0])
        seeds = tree_leaves(d_output)
        if d_output is None or len(seeds) != len(outputs):
            raise PolicyError(
                f"The output has {len(outputs)} tensor(s). Give backprop one gradient, or None, "
                "for each of them. If the first is a scalar loss, you may give no argument."
            )
        pairs = [
            (tensor, self.grad_scaler.scale(seed.to(tensor.device)))
            for tensor, seed in zip(outputs, seeds, strict=True)
            if seed is not None and tensor.requires_grad
        ]
        with self.handle.model.running():
            torch.autograd.backward([tensor for tensor, _ in pairs], [seed for _, seed in pairs])

    def _input_gradients(self, args: Any, kwargs: Any) -> InputGradients:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if _is_float_tensor(leaf)]
        tensors = (*inputs, *self.model.parameters())
        overflowed = not _are_finite([t.grad for t in tensors if t.grad is not None])
        self._overflowed |= overflowed
        scale = self.grad_scaler.get_scale()

        def gradient_of(value: Any) -> torch.Tensor | None:
            if not _is_float_tensor(value) or value.grad is None:
                return None
            gradient: torch.Tensor = value.grad
            return torch.zeros_like(gradient) if overflowed else gradient / scale

        return InputGradients(*tree_map(gradient_of, (args, kwargs)))

    def finish_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Steps and clears the gradients. Returns False for a step skipped after an overflow."""
        scaler, stepped = self.grad_scaler, not self._overflowed
        self._overflowed = False
        with torch.inference_mode(False):
            if stepped:
                scaler.step(optimizer)
                scaler.update()
            elif scaler.is_enabled():
                scaler.update(scaler.get_scale() * scaler.get_backoff_factor())
        optimizer.zero_grad()
        self.model.zero_grad()  # an overflow left in a weight it does not train would never clear
        return stepped

    @contextmanager
    def use_params(self, params: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Inside, the weights with these `state_dict` keys have these values."""
        before = self._replace(params, complete=False)
        try:
            yield
        finally:
            self.handle.model.replace_sources(before)

    def _replace(
        self, values: Mapping[str, torch.Tensor], complete: bool
    ) -> dict[str, WeightSource]:
        own = self.model.state_dict()
        wrong = [key for key in values if key not in own or own[key].shape != values[key].shape]
        wrong += [key for key in own if key not in values] if complete else []
        if wrong:
            raise CheckpointError(
                f"{wrong[0]!r} is missing, unknown or of another shape. In all, {len(wrong)} of "
                "the keys do not fit. Give weights of this model, under their state_dict keys."
            )
        copies = {key: _laid_out_like(own[key], tensor) for key, tensor in values.items()}
        return self.handle.model.replace_sources(
            {k: WeightSource.of(t, k) for k, t in copies.items()}
        )

    def to_device(self, device: DeviceLike) -> None:
        self.handle.move_to(Device.of(device))
        if self._has_own_scaler:
            self.grad_scaler = self._default_scaler()

    def to_bytes(self) -> bytes:
        content = self._serialize(self.model) if self._serialize else self.model.state_dict()
        return shim_format.encode(self.config, content)

    def from_bytes(self, data: bytes) -> ModelShim:
        """Bytes that do not fit the model change nothing."""
        stored = shim_format.decode(data)
        if stored.payload is None:
            self._replace(stored.weights, complete=True)
        elif self._deserialize is None:
            raise CheckpointError(
                "These bytes were written by a serialize_model function. "
                "Give the shim the matching deserialize_model."
            )
        else:
            self._adopt(self._deserialize(self.model, stored.payload, self.device))
        self.config = stored.config
        return self

    def _adopt(self, model: nn.Module) -> None:
        if model is not self.model:
            policy: dict[str, Any] = self._policy | {"source": None, "keys": None}
            self.handle = manage(model, device=self.device, **policy)
