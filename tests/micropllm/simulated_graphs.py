"""CUDA graphs on a CPU, so that the code around them is tested where there is no GPU.

As a real graph does, this one changes nothing while it is captured, and a replay runs no Python: it repeats
the operators on the same memory, with every plain number as it was. It knows nothing of streams or kernels.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(values):
    return [value for value in tree_leaves(values) if torch.is_tensor(value)]


class Noting(TorchDispatchMode):
    """Has no state, as autograd puts the old mode back after a hook that has begun a new capture."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return Graph.open.note(func, args, kwargs)


class Graph:
    open = None

    def __init__(self):
        self.calls, self.before = [], {}

    def note(self, func, args, kwargs):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in tensors(given)):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = func(*args, **(kwargs or {}))
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if func.namespace in ("aten", "mkldnn") and not is_view:
            self.calls.append((func, *given, [tensor.detach() for tensor in tensors(result)]))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, homes in self.calls:
            for home, value in zip(homes, tensors(func(*args, **kwargs)), strict=True):
                if home.data_ptr() != value.data_ptr():
                    home.copy_(value)

    def pool(self):
        return None


@contextmanager
def capturing(graph, *_, **__):
    Graph.open = graph
    with Noting():
        yield
    for storage, content in graph.before.values():
        storage.copy_(content)


def simulate_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
