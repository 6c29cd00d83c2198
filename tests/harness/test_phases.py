"""Following a step that compiles."""

from types import SimpleNamespace

import pytest
import torch

from stepbench.worker import compiling, phases


def in_place(model):
    model.compile(backend="eager")
    return model


def wrapped(model):
    return torch.compile(model, backend="eager")


def twice(model):
    return wrapped(torch.nn.Sequential(in_place(model)))


@pytest.mark.parametrize("compiled", [in_place, wrapped, twice])
def test_a_compiled_models_call_is_forward_and_is_not_compiled_again(compiled, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    model = compiled(Model(4, 1))
    model(torch.ones(4))
    graphs = compiling.count_graphs()
    marks = []
    with phases.followed(phases.Marking(marks.append), SimpleNamespace(top=tmp_path)):
        model(torch.ones(4)).backward()
    model(torch.ones(4))
    assert marks == ["forward", "the rest", "backward", "the rest"]
    assert compiling.count_graphs() == graphs
    torch.compiler.reset()
