"""Tensors that lie on the CPU and pretend to be on a GPU, to find those that were left on the host."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_MAY_MIX = {"copy_", "to", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


def _names_a_gpu(value):
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


def move_to_gpu(tensor):
    tensor.untyped_storage().is_on_gpu = True


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


class PretendGPU(torch.overrides.TorchFunctionMode):
    """Within it, an operation that mixes the two devices raises, as it would on a GPU."""

    waits = 0
    """How often the host has read from the device."""
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        self.calls += 1
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        has_gpu_input, asks_for_gpu = any(map(is_on_gpu, tensors)), any(map(_names_a_gpu, leaves))
        if function == torch.Tensor.device.__get__ and has_gpu_input:
            return GPU
        if has_gpu_input and name not in _MAY_MIX and any(each.dim() and not is_on_gpu(each) for each in tensors):
            raise RuntimeError(f"{name} got a tensor that was left on the host")
        asks_for_host = name == "cpu" or (name == "to" and "cpu" in map(str, [*args[1:2], kwargs.get("device")]))
        self.waits += has_gpu_input and (asks_for_host or name in _READS)
        if asks_for_gpu:
            args, kwargs = tree_map(lambda leaf: "cpu" if _names_a_gpu(leaf) else leaf, (args, kwargs))

        result = function(*args, **kwargs)

        if asks_for_host if has_gpu_input else asks_for_gpu:
            result = result.clone()  # it changes devices, so it has storage of its own
        stays_on_gpu = has_gpu_input and not asks_for_host and name not in ("copy_", "__get__")
        if asks_for_gpu or stays_on_gpu:
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor):
                    move_to_gpu(leaf)
        return result


@contextlib.contextmanager
def for_the_torch_backend():
    """An engine that is started within this, on a seat with a GPU, takes the pretend one."""
    import raybench.engines.torch.loading  # noqa: F401  (transformers must not see the pretend GPU)
    from raybench.engines.torch import devices, executor

    cuda = mock.Mock(is_available=lambda: True, max_memory_allocated=lambda _: 0, memory_allocated=lambda _: 0)
    cuda.get_device_properties.return_value.total_memory = 2**33
    with (
        mock.patch.object(devices, "torch", mock.Mock(cuda=cuda, device=torch.device)),
        mock.patch.object(executor, "torch", mock.Mock(wraps=torch, Generator=lambda _: torch.Generator())),
        PretendGPU() as gpu,
    ):
        yield gpu


@contextlib.contextmanager
def for_diffulex(runner):
    """Moves a started runner to the pretend GPU. Its attention kernel then takes nothing from the host."""
    from diffulex.attention import attn_impl

    def on_the_gpu(kernel):
        def launch(*arguments):
            with torch._C.DisableTorchFunction():
                for name, value in (vars(runner.fetch_attn_metadata()) | dict(enumerate(arguments))).items():
                    if torch.is_tensor(value) and not is_on_gpu(value):
                        raise RuntimeError(f"the attention kernel's {name} was left on the host")
                move_to_gpu(result := kernel(*arguments))
            return result

        return launch

    for tensor in (runner.kv_cache, *runner.model.parameters(), *runner.model.buffers()):
        move_to_gpu(tensor)
    kernels = {name: on_the_gpu(getattr(attn_impl, name)) for name in ("triton_attention", "triton_grouped_attention")}
    with (
        mock.patch.multiple(attn_impl, **kernels),
        mock.patch.object(runner, "_cuda_graph_device", lambda: GPU),
        PretendGPU() as gpu,
    ):
        yield gpu
