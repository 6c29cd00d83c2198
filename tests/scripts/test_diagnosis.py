"""What profiling finds in a real script, for the gate to compare."""

import sys

import pytest

pytestmark = pytest.mark.slow

MODEL = """\
import torch

class Model(torch.nn.Linear):
    tag = ""

    def forward(self, x):
        x = super().forward(x).relu()
        torch._dynamo.graph_break()
        x = x + 1
        return x * (self.tag != "off")
"""
COMPILED = """
    from model import Model
    plain = Model(4, 1)
    model = torch.compile(plain, backend="eager")
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
"""
LOADED = """
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, index):
            time.sleep(0.005)
            return torch.randn(4)
    batches = iter(torch.utils.data.DataLoader(Slow(), batch_size=2, num_workers=1))
"""
UNDER_AUTOCAST = """
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(next(batches)).mean()
    loss.backward()
    update()
"""


def profiled(workspace):
    code, output, results = workspace.record(
        "profile", "--warmup", 4, "--steps", 10, script=[sys.executable, "train.py"]
    )
    assert code == 0, output
    return output, results["script"]


def test_the_lines_behind_a_graph_break_and_a_recompile_are_named(workspace, training):
    step = "plain.tag = str(min(step, 2)); backward(); update()"
    workspace.commit({"train.py": training(step, COMPILED), "model.py": MODEL})
    output, profile = profiled(workspace)
    diagnosis = profile["diagnosis"]
    assert list(diagnosis["graph_breaks"]) == ["model.py:8"]
    assert list(diagnosis["recompiles"]) == ["model.py:10"]
    assert "self.tag ==" in diagnosis["recompiles"]["model.py:10"]
    assert diagnosis["traits"]["optimiser"] == "fused AdamW"
    assert "line behind a recompile" in output


def test_a_slow_loader_is_followed_into_its_worker(workspace, training):
    workspace.commit({"train.py": training(UNDER_AUTOCAST, LOADED)})
    output, profile = profiled(workspace)
    traits, loader = profile["diagnosis"]["traits"], profile["diagnosis"]["loader"]
    assert (traits["loader workers"], traits["precision"]) == ("1", "autocast to bfloat16")
    heaviest = max(loader["stacks"], key=lambda stack: stack["share"])
    assert loader["lines"][heaviest["sites"][-1]]["text"] == "time.sleep(0.005)"
    assert "line in a loader's worker" in output
