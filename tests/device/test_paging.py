"""`paged_activations`: the values, the budget, and what it refuses."""

import ctypes
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import memory_mode
from memory_mode import paged_activations
from memory_mode.backend.hardware.pinning import pinned_bytes
from memory_mode.backend.hardware.storages import point_at
from memory_mode.backend.manager.manager import MANAGER
from support.faults import failing_allocation
from support.fixtures import thorough
from support.models import seeded
from support.paged_models import TENSOR_BYTES, Video, tokens

KB = 1 << 10


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def paged_run(gpu, budget, call):
    """The result on the CPU and the block's figures, having checked the budget."""
    before = gpu.used()
    gpu.reset_peak()
    with paged_activations(budget, gpu.device) as paged:
        result = call().cpu()
    assert gpu.peak() - before <= budget and paged.peak_bytes <= budget
    assert gpu.used() == before
    return result, paged


def ramp(device, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).to(device)


def crowd_out(device, budget):
    """Makes and uses enough other tensors that all earlier ones must leave."""
    parts = [torch.ones(budget // 4 // 4 * 9 // 10, device=device) for _ in range(4)]
    torch.addcmul(*parts[:3], out=parts[3])


@pytest.mark.parametrize("mode", [thorough(torch.no_grad), torch.inference_mode])
@pytest.mark.parametrize(
    ("tensors", "split"),
    [(9, []), (6.5, []), (4.5, ["gelu"]), (2.5, ["addmm", "scaled_dot_product_attention"])],
)
def test_a_model_keeps_its_bits_and_its_budget(gpu, mode, tensors, split):
    model, x = seeded(Video).to(gpu.device), tokens(gpu.device)
    with mode():
        want = model(x).cpu()
        got, paged = paged_run(gpu, int(tensors * TENSOR_BYTES), lambda: model(x))
    assert (paged.moved_bytes > 0) == (tensors < 8)
    assert set(paged.split_operations) >= set(split) and bool(paged.split_operations) == bool(split)
    assert bool(paged.inexact_operations) == ("addmm" in split)
    assert torch.allclose(got, want, atol=1e-4) if "addmm" in split else torch.equal(got, want)


def test_weights_stream_while_activations_page(gpu):
    model, x = seeded(Video), tokens(gpu.device)
    want = seeded(Video).to(gpu.device)(x).cpu()
    handle = memory_mode.manage(model, mode="layer", device=gpu.device)
    with paged_activations(5 * TENSOR_BYTES, gpu.device) as paged:
        got = [model(x).cpu() for _ in range(3)]
    assert paged.moved_bytes and all(torch.equal(one, want) for one in got)
    assert handle.stats()["paged_bytes"] == paged.moved_bytes


@pytest.mark.parametrize("is_loaded", [False, True])
def test_weights_leave_the_room_that_the_budget_names(machine, gpu, is_loaded):
    model, x, budget = seeded(Video), tokens(gpu.device), 13 * TENSOR_BYTES // 2
    machine.capacity = machine.used + budget + TENSOR_BYTES
    handle = memory_mode.manage(model, device=gpu.device)
    if is_loaded:
        handle.load()
    with paged_activations(budget, gpu.device) as paged:
        model(x)
    assert paged.split_operations == [] and handle.stats()["held_device_bytes"] <= TENSOR_BYTES


def changed(x, change):
    change(x)
    return x


def attend(x, **options):
    q, k, v = (x.view(1, -1, 8, 32).transpose(1, 2) * scale for scale in (1, 0.5, 2))
    if options.get("enable_gqa"):
        k, v = k[:, :4], v[:, :4]
    return functional.scaled_dot_product_attention(q, k, v, **options)


def image(x):
    return x.view(1, 16, 128, 128)


def convolve(x, size=3, **options):
    return functional.conv2d(image(x), ramp(x.device, 16, 16, size, size), **options)


# On a tensor of 1024 x 256, with a budget of half of it.
EXACT = {
    "broadcast": lambda x: x * x[:, :1].clone() + x[0].clone(),
    "in place": lambda x: x.mul_(2).add_(x).tanh_(),
    "given as out": lambda x: torch.clamp(x, -1, 1, out=x),
    "part in place": lambda x: changed(x, lambda x: x[:, 64:128].add_(x[:, :64])),
    "assigned": lambda x: changed(x, lambda x: x[100:110].fill_(3)),
    "transposed": lambda x: x.t().contiguous(),
    "cast": lambda x: x.to(torch.bfloat16).float(),
    "bits": lambda x: x.view(torch.int32) + 1,
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * 2j),
    "chunks": lambda x: torch.mul(*x.chunk(2, dim=1)),
    "where": lambda x: torch.where(x > 0, x, 0.5),
    "cat": lambda x: torch.cat([x, x[:, :7]], dim=1),
    "cat rows": lambda x: torch.cat([x[:9], x]),
    "zeros": lambda x: torch.zeros(1024, 256, device=x.device) + torch.ones_like(x) * x,
    "one value": lambda x: x + x[1000, 3].item(),
    "heads": attend,
    "causal heads": lambda x: attend(x, is_causal=True),
    "shared heads": lambda x: attend(x, enable_gqa=True),
    "padded": lambda x: functional.pad(image(x), (1, 2, 3, 0)),
    "upsampled": lambda x: functional.interpolate(image(x), scale_factor=1.5),
}
CLOSE = {
    "linear": lambda x: functional.linear(x, ramp(x.device, 64, 256), ramp(x.device, 64)),
    "batched": lambda x: x.view(16, 64, 256) @ x.view(16, 256, 64),
    "layer norm": lambda x: functional.layer_norm(x, (256,), ramp(x.device, 256)),
    "rms norm": lambda x: functional.rms_norm(x, (256,)),
    "group norm": lambda x: functional.group_norm(image(x), 16, ramp(x.device, 16)),
    "softmax": lambda x: x.softmax(0),
    "sum": lambda x: x.sum(0),
    "convolution": lambda x: convolve(x, padding=1),
    "strided convolution": lambda x: convolve(x, stride=2, padding=1),
    "dilated convolution": lambda x: convolve(x, 4, stride=3, dilation=2, padding=(5, 0)),
}


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_an_operation_larger_than_the_budget_runs_in_pieces(gpu, name):
    source, work = ramp("cpu", 1024, 256), (EXACT | CLOSE)[name]
    want = work(source.to(gpu.device)).cpu()
    budget = source.nbytes * 3 // 2 if "heads" in name else source.nbytes // 2
    got, paged = paged_run(gpu, budget, lambda: work(source.to(gpu.device)))
    assert bool(paged.inexact_operations) == (name in CLOSE), paged.inexact_operations
    assert torch.equal(got, want) if name in EXACT else torch.allclose(got, want, atol=1e-3)


def test_views_follow_their_base_out_and_back(gpu):
    source = ramp("cpu", 64, 256)
    with paged_activations(256 * KB, gpu.device) as paged:
        x = source.to(gpu.device)
        early = x[1]
        crowd_out(gpu.device, 256 * KB)
        moved, late = paged.moved_bytes, x.t()[:, 1]
        assert moved == paged.moved_bytes > 0
        late += 1
        crowd_out(gpu.device, 256 * KB)
    assert early.device == gpu.device and torch.equal(early.cpu(), source[1] + 1)


CHANGES = {
    "transpose_": lambda view: view.transpose_(0, 2),
    "squeeze_": lambda view: view.squeeze_(0).t_(),
    "unsqueeze_": lambda view: view.unsqueeze_(1),
    "as_strided_": lambda view: view.as_strided_((3, 5), (7, 2), 11),
    "resize_": lambda view: view.resize_(3, 64),
    "set_": lambda view: view.new_empty(0).set_(view),
    "unsafe_chunk": lambda view: view.unsafe_chunk(2, 1)[1],
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_view_of_a_tensor_larger_than_the_budget_changes_in_place(gpu, name):
    def work():
        x = ramp(gpu.device, 4, 64, 64)
        view = CHANGES[name](x[1:2, :8])
        view += 1
        layouts.append((view.shape, view.stride(), view.storage_offset()))
        return x

    layouts = []
    want = work().cpu()
    assert torch.equal(paged_run(gpu, 48 * KB, work)[0], want) and layouts[0] == layouts[1]


def fill(scale):
    scale.fill_(7)


LIBRARY = torch.library.Library("memory_mode_tests", "FRAGMENT")
LIBRARY.define("fill_unannounced(Tensor scale) -> ()")  # as SageAttention's Windows build has
LIBRARY.impl("fill_unannounced", fill, "CompositeExplicitAutograd")


def test_a_write_that_no_schema_declares_is_kept_or_refused(gpu):
    def work(rows):
        x = ramp(gpu.device, rows, 256)
        crowd_out(gpu.device, 256 * KB)
        torch.ops.memory_mode_tests.fill_unannounced(x[:32])
        crowd_out(gpu.device, 256 * KB)
        return x

    assert paged_run(gpu, 256 * KB, lambda: work(32))[0].eq(7).all()
    with pytest.raises(memory_mode.BudgetError, match="fill_unannounced' needs"):
        paged_run(gpu, 256 * KB, lambda: work(512))


def test_a_conjugate_view_keeps_its_sign(gpu):
    with paged_activations(256 * KB, gpu.device):
        x = torch.view_as_complex(ramp(gpu.device, 32, 256).view(-1, 2)).conj()
        crowd_out(gpu.device, 256 * KB)
        assert x[5:].is_conj()


class Tagged(torch.Tensor):
    shape = (1, 2, 3)  # as a GGUF weight claims the shape of its unpacked values


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [nn.Parameter, Tagged, lambda x: x.as_subclass(Tagged)])
def test_subclasses_with_no_dispatch_of_their_own_are_ordinary_tensors(gpu, mode, wrap):
    source = ramp("cpu", 32, 256)
    earlier = wrap(source.to(gpu.device))
    with mode(), paged_activations(256 * KB, gpu.device):
        later = wrap(source.to(gpu.device))
        for x in (earlier, later):
            for use in (lambda x: x.data, torch.Tensor.detach, wrap, lambda x: x * 1):
                crowd_out(gpu.device, 256 * KB)
                assert torch.equal(use(x).cpu(), source)
            assert type(torch.Tensor(x)) is torch.Tensor


def test_random_numbers_and_fused_paths_are_those_of_an_unpaged_run(gpu):
    layer = seeded(nn.TransformerEncoderLayer, 64, 4, 128, 0.0, "relu", 1e-5, True).eval()
    layer, x = layer.to(gpu.device), ramp(gpu.device, 1, 64, 64)

    def work():
        torch.manual_seed(1)
        return layer(x + torch.randn_like(x)).cpu()

    with paged_activations("1 MB", gpu.device):
        got = work()
    assert torch.equal(got, work())


def test_a_tensor_whose_address_was_taken_stays(gpu, simulated_only):
    source = ramp("cpu", 16, 256)
    with paged_activations(256 * KB, gpu.device):
        x = source.to(gpu.device)
        crowd_out(gpu.device, 256 * KB)
        address = x[1].data_ptr()
        crowd_out(gpu.device, 240 * KB)
        assert ctypes.string_at(address, 1024) == source[1].numpy().tobytes()
        ctypes.memset(address, 0, 1024)
        assert not x[1].any()
        with pytest.raises(memory_mode.BudgetError, match="test_a_tensor_whose_address"):
            torch.ones(62 * KB, device=gpu.device).cumsum(0)
    assert "data_ptr" not in vars(torch.Tensor) and sys.getprofile() is None


def test_a_compiled_function_finds_its_arguments_on_the_device(gpu, simulated_only, monkeypatch):
    """One of torch's own pybind functions, which reads a storage's size, plays an extension's."""
    monkeypatch.setattr(
        "memory_mode.backend.paging.addresses._takes_tensors",
        lambda function: function is torch._C._data_address,
    )
    with paged_activations(256 * KB, gpu.device):
        kept = {"x": [ramp(gpu.device, 32, 256)]}
        crowd_out(gpu.device, 256 * KB)
        assert torch._C._data_address(kept["x"][0])
        crowd_out(gpu.device, 256 * KB)  # it is free to leave again


def test_compiled_functions_are_still_noticed_after_one_was_refused(
    gpu, simulated_only, monkeypatch
):
    """ComfyUI catches an error in SageAttention and goes on."""
    monkeypatch.setattr(
        "memory_mode.backend.paging.addresses._takes_tensors",
        lambda function: function is torch._C._data_address,
    )

    def address_of(x):
        return torch._C._data_address(x)

    tracer = sys.gettrace()
    with paged_activations(256 * KB, gpu.device) as paged:
        small, large = ramp(gpu.device, 32, 256), ramp(gpu.device, 512, 256)
        for _ in range(2):
            with pytest.raises(memory_mode.BudgetError, match="_data_address"):
                address_of(large)
        crowd_out(gpu.device, 256 * KB)
        assert address_of(small) and sys.gettrace() is tracer
        large.neg_()  # inside a kernel that had never ended, it could not be split
    assert "neg_" in paged.split_operations


@torch.library.custom_op("memory_mode_tests::wasteful", mutates_args=())
def wasteful(x: torch.Tensor) -> torch.Tensor:
    return (x.double() * x.double()).float()


def test_temporaries_inside_a_custom_operator_page_too(gpu):
    source = ramp("cpu", 256, 256)
    got, _ = paged_run(gpu, 3 * source.nbytes, lambda: wasteful(source.to(gpu.device)))
    assert torch.equal(got, wasteful(source))


def test_printing_and_copying_read_the_true_values(gpu):
    source = ramp("cpu", 32, 256)
    want = repr(source.to(gpu.device))
    with paged_activations(256 * KB, gpu.device):
        x = source.to(gpu.device)
        for read, expected in (
            (repr, want),
            (torch.Tensor.tolist, source.tolist()),
            (lambda x: torch.tensor([x[0, 0], x[0, 1]]).tolist(), source[0, :2].tolist()),
        ):
            crowd_out(gpu.device, 256 * KB)
            assert read(x) == expected


def test_a_second_stream_finds_its_operands(gpu):
    source, stream = ramp("cpu", 16, 256), torch.Stream(gpu.device)
    with paged_activations(256 * KB, gpu.device):
        x = source.to(gpu.device)
        crowd_out(gpu.device, 256 * KB)
        with stream:
            assert torch.equal((x * 2).cpu(), source * 2)


def test_many_small_tensors_keep_the_budget_too(gpu):
    def work():
        parts = [torch.full((128,), float(n), device=gpu.device) for n in range(400)]
        return sum(parts)

    assert paged_run(gpu, 150 * KB, work)[0][0] == sum(range(400))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupted_call_leaves_nothing_behind(gpu, error):
    model, x, kept = seeded(Video).to(gpu.device), tokens(gpu.device), []
    model(x, lambda hidden: kept.append(hidden.cpu()))
    used, pinned = gpu.used(), pinned_bytes()

    def stop(hidden):
        kept.append(hidden)
        crowd_out(gpu.device, 4 * TENSOR_BYTES)
        raise error

    with pytest.raises(error), paged_activations(4 * TENSOR_BYTES, gpu.device):
        model(x, stop)
    assert torch.equal(kept.pop().cpu(), kept[0])
    assert (gpu.used(), pinned_bytes()) == (used, pinned)


@pytest.mark.parametrize("name", ["in place", "part in place", "transposed", "cat"])
def test_cancel_is_heard_all_through_an_operation_in_pieces(gpu, monkeypatch, name):
    """Between two checks it moves about one piece and takes one chunk of RAM."""
    source, work, seen = ramp("cpu", 256, 256), (EXACT | CLOSE)[name], []
    budget, before, cancel_at = source.nbytes // 2, (gpu.used(), pinned_bytes()), None

    def check_cancel():
        seen.append((paged.moved_bytes, pinned_bytes()))
        if len(seen) == cancel_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(MANAGER, "check_cancel", check_cancel)
    with paged_activations(budget, gpu.device) as paged:
        work(source.to(gpu.device))
        check_cancel()
    moved, pinned = torch.tensor(seen).diff(dim=0).amax(0)
    assert 0 < moved <= budget and pinned <= budget // 16
    cancel_at = len(seen) * 7 // 4
    with pytest.raises(KeyboardInterrupt), paged_activations(budget, gpu.device) as paged:
        work(source.to(gpu.device))
    assert (gpu.used(), pinned_bytes()) == before


@pytest.mark.parametrize("nth", [3, 42, 81, *map(thorough, range(16, 120, 13))])
def test_a_failed_allocation_costs_only_time(machine, gpu, simulated_only, nth):
    model, x = seeded(Video).to(gpu.device), tokens(gpu.device)
    want = model(x).cpu()
    with failing_allocation(machine, nth) as failures:
        got, _ = paged_run(gpu, 5 * TENSOR_BYTES, lambda: model(x))
    assert failures and torch.allclose(got, want, atol=1e-4)


def test_it_works_with_no_pinned_ram(machine, gpu):
    model, x = seeded(Video).to(gpu.device), tokens(gpu.device)
    machine.reset(pin_limit=0)
    with paged_activations(5 * TENSOR_BYTES, gpu.device) as paged:
        got = model(x)
    assert paged.moved_bytes and torch.equal(got.cpu(), model(x).cpu())


def test_results_that_the_device_cannot_hold_become_cpu_tensors(
    machine, gpu, simulated_only, caplog
):
    machine.reset(capacity=machine.used + 256 * KB)
    with paged_activations("auto", gpu.device):
        rows = [torch.full((2, 4 * KB), float(n), device=gpu.device)[1] for n in range(16)]
    assert [row.cpu().mean().item() for row in rows] == list(range(16))
    assert {row.device.type for row in rows} == {"cpu", "sim"} and "CPU tensors" in caplog.text


def test_a_conjugate_or_negative_view_stays_one_as_a_cpu_tensor():
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    for view in (torch.conj, lambda x: x.conj().imag):
        tensor = view(numbers.clone())
        tensor.untyped_storage().resize_(0)
        point_at(tensor, numbers.untyped_storage())
        assert torch.equal(tensor, view(numbers))


def test_what_cannot_be_split_is_refused_with_a_budget_that_works(gpu):
    def work():
        return ramp(gpu.device, 256, 256).cumsum(0)

    with pytest.raises(memory_mode.BudgetError, match="'cumsum' needs") as caught:
        paged_run(gpu, 300 * KB, work)
    with paged_activations(str(caught.value).split("at least ")[1].split(",")[0], gpu.device):
        work()


def test_gradients_higher_order_operators_nesting_and_bad_budgets_are_refused(gpu):
    weight = torch.ones(4, device=gpu.device, requires_grad=True)
    with paged_activations("1 MB", gpu.device):
        with pytest.raises(memory_mode.UnsupportedError, match="no_grad"), torch.enable_grad():
            weight * 2
        with pytest.raises(memory_mode.UnsupportedError, match="'cond' cannot run"):
            torch.ops.higher_order.cond(weight[0] > 0, torch.sin, torch.cos, (weight,))
        with pytest.raises(memory_mode.UnsupportedError, match="already"):
            paged_activations("1 MB", gpu.device).__enter__()
    with pytest.raises(memory_mode.PolicyError, match="budget 'lots'"):
        paged_activations("lots", gpu.device).__enter__()


def test_on_a_cpu_it_does_nothing():
    with paged_activations("1 KB", "cpu") as paged:
        assert torch.ones(1 << 16).sum() == 1 << 16
    assert (paged.peak_bytes, paged.moved_bytes, paged.split_operations) == (0, 0, [])


class Packed(torch.Tensor):
    """As a quantised weight does, it computes `linear` and the parts of it in different ways."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, plain):
        packed = cls._make_wrapper_subclass(cls, plain.shape, device=plain.device)
        packed.plain = plain
        return packed

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(getattr(value, "plain", value) for value in args), **(kwargs or {}))
        return result + 1 if func is torch.ops.aten.linear.default else result


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_subclass_is_shown_the_operations_that_it_sees_without_paging(gpu, mode):
    with torch.inference_mode(False), mode():
        x, weight = torch.ones(4, 8, device=gpu.device), Packed(torch.ones(2, 8, device=gpu.device))
        want = nn.functional.linear(x, weight).cpu()
        with paged_activations("1 MB", gpu.device):
            assert nn.functional.linear(x, weight).cpu().equal(want)
    assert want[0, 0] == 8 + (mode is torch.inference_mode)
