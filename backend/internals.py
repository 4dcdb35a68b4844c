"""Every private name of torch's or Python's that we use, by the feature that needs it.

Any release may drop one. The pack then still imports, the log says what is missing, and only that
feature is off. Each name is bound once, so using it costs no more than using the original.
"""

from __future__ import annotations

import importlib
import logging
import operator
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .errors import UnsupportedError

log = logging.getLogger("memory_mode")


@dataclass
class Feature:
    """Something that Memory Mode does, and the names that it lacks here."""

    ability: str
    missing: list[str] = field(default_factory=list)

    @property
    def is_available(self) -> bool:
        return not self.missing

    def refusal(self) -> UnsupportedError:
        return UnsupportedError(
            f"Memory Mode cannot {self.ability}, since torch {torch.__version__} or this Python "
            f"lacks {', '.join(self.missing)}. Update Memory Mode, or use torch 2.7 to 2.14."
        )

    def require(self) -> None:
        if self.missing:
            raise self.refusal()


STREAMING = Feature("manage a model's weights")
DEFERRING = Feature("leave a loader's weights in their file")
PAGING = Feature("page activations")
SPILLING = Feature("keep tensors in a scratch file")
COMPILING = Feature("run a compiled model")
SCOPES = Feature("move the modules of other code")
CASTING = Feature("build casting layers")
FP8 = Feature("multiply in fp8")
FEATURES = STREAMING, DEFERRING, PAGING, SPILLING, COMPILING, SCOPES, CASTING, FP8


def _find(path: str, *features: Feature, otherwise: Any = None) -> Any:
    """For a name that is missing, `otherwise`, or a class that refuses to be called."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        for feature in features:
            feature.missing.append(path.replace(":", "."))

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise features[0].refusal()

    return type("Missing", (), {"__new__": refuse}) if otherwise is None else otherwise


def _attribute(sample: object, name: str, *features: Feature) -> str:
    for feature in () if hasattr(sample, name) else features:
        feature.missing.append(f"{type(sample).__name__}.{name}")
    return name


def _getter(sample: object, name: str, *features: Feature) -> Callable[[Any], Any]:
    return operator.attrgetter(_attribute(sample, name, *features))


def _nothing(*args: Any) -> None:
    pass


_MODULE, _OPERATOR = torch.nn.Module(), torch.ops.aten.add.Tensor

# What several features need.
PARAMETERS = _attribute(_MODULE, "_parameters", STREAMING, SCOPES, CASTING)
BUFFERS = _attribute(_MODULE, "_buffers", STREAMING, SCOPES)
CHILDREN = _attribute(_MODULE, "_modules", STREAMING, SCOPES)
APPLY = _attribute(_MODULE, "_apply", STREAMING, SCOPES)
parameters_of, buffers_of, children_of = map(operator.attrgetter, (PARAMETERS, BUFFERS, CHILDREN))
get_frame = _find("sys:_getframe", STREAMING, PAGING)
is_owned: Callable[[Any], bool] = _find("_thread:RLock._is_owned", STREAMING)
schema_of = _getter(_OPERATOR, "_schema", STREAMING, PAGING)
storage_key = _getter(torch.UntypedStorage, "_cdata", STREAMING, PAGING, SCOPES)
storage_users = _find("torch:_C._storage_Use_Count", STREAMING, PAGING)
tensor_users = _find("torch:Tensor._use_count", STREAMING, SCOPES)
InferenceMode = _find("torch:_C._InferenceMode", STREAMING, PAGING, CASTING)
NoTorchFunction = _find("torch:_C.DisableTorchFunction", PAGING, SCOPES)
no_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", PAGING, SCOPES)
DispatchKeySet = _find("torch:_C.DispatchKeySet", STREAMING, PAGING)
key_named = _find("torch:_C._dispatch_key_parse", STREAMING, PAGING)

# Streaming.
tree_any_only: Callable[..., bool] = _find("torch.utils._pytree:tree_any_only", STREAMING)
tree_leaves = _find("torch.utils._pytree:tree_leaves", STREAMING)
tree_map = _find("torch.utils._pytree:tree_map", STREAMING)
tree_map_only = _find("torch.utils._pytree:tree_map_only", STREAMING)
writes_to = _getter(torch.Tensor, "_version", STREAMING)
make_subclass = _find("torch:Tensor._make_subclass", STREAMING)
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass", STREAMING)
no_torch_function = _find("torch:_C._disabled_torch_function_impl", STREAMING)
NoSubclassFunction = _find("torch:_C.DisableTorchFunctionSubclass", STREAMING)
keys_of = _find("torch:_C._dispatch_keys", STREAMING)
has_fallback = _find("torch:_C._dispatch_has_backend_fallback", STREAMING)
TO_COPY = _find("torch:ops.aten._to_copy.default", STREAMING)
copy_each = _find("torch:_foreach_copy_", STREAMING)
MODULE_CALL = _find("torch.nn:Module._call_impl.__code__", STREAMING)
MODULE_FILE = _find("torch.nn:Module._call_impl.__code__.co_filename", STREAMING)
UNSAVED_BUFFERS = _attribute(_MODULE, "_non_persistent_buffers_set", STREAMING)
reconstruct = _find("copy:_reconstruct", STREAMING)
UNUSED_KEY_NAME, UNUSED_KEY = "TESTING_ONLY_GenericMode", None
try:
    UNUSED_KEY = key_named(UNUSED_KEY_NAME)
except (RuntimeError, UnsupportedError):
    STREAMING.missing.append(f"the dispatch key {UNUSED_KEY_NAME}")

# Deferred loading, which is of use only to a model that is then managed.
DEFERRING.missing += STREAMING.missing
function_modes_open = _find("torch:_C._len_torch_function_stack", DEFERRING)

# Paging.
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", PAGING)
HigherOrderOperator = _find("torch._ops:HigherOrderOperator", PAGING)
KEYS = _find("torch:_C.DispatchKey.__members__", PAGING, otherwise={})
COMPOSITE = _find("torch:_C.DispatchKey.CompositeImplicitAutograd", PAGING)
EXPLICIT = _find("torch:_C.DispatchKey.CompositeExplicitAutograd", PAGING)
is_tracing: Callable[[], bool] = _find("torch:_C._is_tracing", PAGING)
kernel_caller = _getter(_OPERATOR, "_op_dk", PAGING)
has_kernel_for = _find("torch:_C._dispatch_has_kernel_for_dispatch_key", PAGING)
key_for_device = _find("torch:_C._dispatch_key_for_device", PAGING)
excluded_keys = _find("torch:_C._dispatch_tls_local_exclude_set", PAGING)
included_keys = _find("torch:_C._dispatch_tls_local_include_set", PAGING)
BelowAutograd = _find("torch:_C._AutoDispatchBelowAutograd", PAGING)
CallersState = _find("torch:_C._RestorePythonTLSSnapshot", PAGING)
ExcludingKeys = _find("torch:_C._ExcludeDispatchKeyGuard", PAGING)
ForcingKeys = _find("torch:_C._ForceDispatchKeyGuard", PAGING)
SettingExcluded = _find("torch:_C._SetExcludeDispatchKeyGuard", PAGING)
has_storage = _find("torch:_C._has_storage", PAGING)
plain_storage_of = _find("torch:_C.TensorBase.untyped_storage", PAGING)
set_conjugate = _find("torch:_C._set_conj", PAGING)
set_negative = _find("torch:_C._set_neg", PAGING)
reshape_alias = _find("torch:ops.aten._reshape_alias", PAGING)
to_dlpack = _find("torch:_C._to_dlpack", PAGING)
_CUSTOM_OPERATORS = _find("torch._library.custom_ops:OPDEFS", PAGING, otherwise={})


def python_bodies(name: str) -> dict[str | None, Callable[..., Any]]:
    """By device type, for an operator that is written in Python."""
    return getattr(_CUSTOM_OPERATORS.get(name), "_backend_fns", {})


# Spilling, which shares the pager's dispatch mode.
SPILLING.missing += PAGING.missing + STREAMING.missing
innermost_mode = _find("torch.utils._python_dispatch:_get_current_dispatch_mode", SPILLING)
frames_of_threads = _find("sys:_current_frames", SPILLING)
takes_numbers_as_tensors = _find("torch:_C._should_allow_numbers_as_tensors", SPILLING)
destroy_library = _find("torch.library:Library._destroy", SPILLING)
# In an older torch, code that was to be compiled runs uncompiled under any mode.
SPILLING_BESIDE_COMPILER = hasattr(DispatchMode, "ignore_compile_internals")


def import_compiler() -> None:
    """Before we patch any of torch's methods, since it checks and remembers them as it loads."""
    importlib.import_module("torch._dynamo")


# Compile support: the switches that `torch.compiler.disable` is built on.
_FRAMES = "torch:_C._dynamo.eval_frame."
FrameStrategy = _find(_FRAMES + "_FrameExecStrategy", COMPILING)
SKIP_FRAME = _find(_FRAMES + "_FrameAction.SKIP", COMPILING)
COMPILE_FRAME = _find(_FRAMES + "_FrameAction.DEFAULT", COMPILING)
set_frame_strategy = _find(_FRAMES + "set_code_exec_strategy", COMPILING)
set_eval_frame = _find(_FRAMES + "set_eval_frame", COMPILING)

# Scopes.
base_of = _getter(torch.Tensor, "_base", SCOPES)

# Casting layers, and fp8_matmul.
CONVOLVE = _attribute(torch.nn.Conv2d, "_conv_forward", CASTING)
OUTPUT_PADDING = _attribute(torch.nn.ConvTranspose2d, "_output_padding", CASTING)
scaled_mm = _find("torch:_scaled_mm", FP8)

# These exist only in some builds or versions, and no feature is off without them.
forbid_access = _find("torch:_C._set_storage_data_ptr_access_error_msg", otherwise=_nothing)
allow_access = _find("torch:_C._clear_storage_data_ptr_access_error_msg", otherwise=_nothing)
get_allocator_settings = _find("torch:_C._accelerator_getAllocatorSettings", otherwise=_nothing)
set_allocator_settings = _find("torch:_C._accelerator_setAllocatorSettings", otherwise=_nothing)
reset_after_fork = _find("_thread:RLock._at_fork_reinit", otherwise=_nothing)
TORCH_LIBRARY = _find("torch:_C.__file__", otherwise="")

# Marks that only some objects carry, so that nothing can tell whether torch still uses them.
IS_PARAMETER = "_is_param"
TRACED_MODULE = "_actual_script_module"
RNN_WEIGHTS, RNN_WEIGHT_NAMES = "_flat_weights", "_flat_weights_names"
COMPILED_MODULE, COMPILED_FUNCTION = "_orig_mod", "_torchdynamo_orig_callable"
NOT_INLINED, WHY_NOT_INLINED = "_torchdynamo_disable", "_torchdynamo_disable_msg"
ASKS_FOR_COMPILER = "_callback_from_stance"
CONDITION_WAITERS = "_waiters"

for _feature in FEATURES:
    if not _feature.is_available:
        log.warning("%s", _feature.refusal())
