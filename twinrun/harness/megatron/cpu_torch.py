"""Make torch's CUDA calls act on the CPU. Megatron names the device `cuda` throughout."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from twinrun.harness.patching import replace, returning, wrap

_FACTORIES = (
    *("arange", "as_tensor", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn"),
    *("randperm", "tensor", "zeros", "empty_like", "full_like", "ones_like", "zeros_like"),
)
_NO_EFFECT = ("set_device", "synchronize", "set_rng_state", "manual_seed", "reset_peak_memory_stats")
_MEMORY_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


class _Inert:
    """A stream or an event. The CPU runs everything in order, so there is nothing to wait for."""

    __init__ = record = wait = synchronize = wait_stream = wait_event = returning()
    query = returning(True)
    priority_range = staticmethod(returning((0, 0)))

    def record_event(self, event: "_Inert | None" = None) -> "_Inert":
        return event or _Inert()


def adapt() -> None:
    torch.set_num_threads(1)
    _place_tensors_on_cpu()
    _describe_one_device()
    _disable_streams()
    wrap(torch.distributed, "all_to_all_single", _with_listed_sizes)


def sum_gradients_in_fp32() -> None:
    """Sum the gradients of norms and embeddings over the tokens in fp32, as a GPU does.

    The CPU keeps a running sum in bf16. Its error grows with the micro-batch, which no nudged rerun changes.
    """
    from megatron.core.tensor_parallel import VocabParallelEmbedding

    for name in ("layer_norm", "embedding"):
        wrap(torch, name, _in_fp32)
    # Megatron has two more ways to look tokens up: with a backward pass of its own, and by indexing.
    wrap(torch.ops.aten, "embedding_dense_backward", _in_fp32)
    wrap(VocabParallelEmbedding, "forward", _indexing_in_fp32)


def _in_fp32(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(function)
    def widened(first: torch.Tensor, *rest: Any) -> torch.Tensor:
        return function(first.float(), *map(_widened, rest)).to(first.dtype)

    return widened


def _indexing_in_fp32(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    class Widening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
            if function is torch.Tensor.__getitem__ and arguments[0].requires_grad:
                function = _in_fp32(function)
            return function(*arguments, **(options or {}))

    def widened(embedding: Any, *arguments: Any, **options: Any) -> torch.Tensor:
        with Widening() if embedding.deterministic_mode else contextlib.nullcontext():
            return forward(embedding, *arguments, **options)

    return widened


def _widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


def _place_tensors_on_cpu() -> None:
    replace(torch.cuda, "current_device", returning(torch.device("cpu")))
    for factory in _FACTORIES:
        wrap(torch, factory, _with_cuda_as_cpu)
    wrap(torch.Tensor, "to", _with_cuda_as_cpu)
    replace(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    wrap(torch.Tensor, "type", _reporting_cuda)


def _with_cuda_as_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def place(value: Any) -> Any:
        is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return torch.cuda.current_device() if is_cuda else value

    @functools.wraps(function)
    def redirected(*arguments: Any, **options: Any) -> Any:
        if "device" in options:
            options["device"] = place(options["device"])
        options.pop("pin_memory", None)
        return function(*map(place, arguments), **options)

    return redirected


def _reporting_cuda(tensor_type: Callable[..., Any]) -> Callable[..., Any]:
    # Clipping and the bf16 optimizer recognise a dtype by the name of its CUDA tensor type.
    def reporting(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = tensor_type(tensor, *arguments, **options)
        return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result

    return reporting


def _describe_one_device() -> None:
    # Megatron sets up no process groups when it counts no device.
    replace(torch.cuda, "device_count", returning(1))
    properties = types.SimpleNamespace(name="cpu", major=8, minor=0, total_memory=0)
    replace(torch.cuda, "get_device_properties", returning(properties))
    replace(torch.cuda, "get_device_capability", returning((properties.major, properties.minor)))
    # Random numbers come from the CPU's generator, whose state Megatron saves as well.
    for owner in (torch.cuda, torch.cuda.random):
        replace(owner, "get_rng_state", returning(torch.zeros(8, dtype=torch.uint8)))
    for name in _NO_EFFECT:
        replace(torch.cuda, name, returning())
    for name in _MEMORY_COUNTERS:
        replace(torch.cuda, name, returning(0))


def _disable_streams() -> None:
    replace(torch.cuda, "Stream", _Inert)
    replace(torch.cuda, "Event", _Inert)
    for name in ("current_stream", "default_stream"):
        replace(torch.cuda, name, returning(_Inert()))
    replace(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    replace(torch.cuda, "is_current_stream_capturing", returning(False))
    replace(torch.Tensor, "record_stream", returning())


def _with_listed_sizes(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    # Expert parallelism turns its split sizes from tensors into numbers only as it copies them off a GPU.
    def listed(*arguments: Any, **options: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if torch.is_tensor(options.get(name)):
                options[name] = options[name].tolist()
        return all_to_all(*arguments, **options)

    return listed
