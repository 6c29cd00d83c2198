"""`-u apply.NAME=VALUE`: each speed-up really reaches the step, and leaves its training as it was."""

import sys

import pytest

SCRIPT = """\
import json, os, sys
import torch
from torch import nn
from torch.utils.data import DataLoader

seen = {"calls": 0}

class Block(nn.Conv2d):
    def forward(self, x):
        seen["calls"] += 1
        y = super().forward(x)
        seen["type"] = str(y.dtype)
        return y.tanh()

model = nn.Sequential(Block(3, 3, 3), Block(3, 3, 3))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.999)
loader = DataLoader(torch.randn(4000, 3, 8, 8), 4)
for step, batch in enumerate(loader):
    model(batch).sub(1).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5)
    optimiser.step()
    optimiser.zero_grad()
    schedule.step()
    if step == 0:
        seen["fused"] = optimiser.defaults["fused"]
        seen["loader"] = loader.num_workers, loader.persistent_workers
        seen["channels last"] = not model[0].weight.is_contiguous()
        seen["flags"] = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
        print("seen", json.dumps(seen, sort_keys=True), flush=True)
"""


def run(workspace, **applied):
    flags = [part for name, value in applied.items() for part in ("-u", f"apply.{name}={value}")]
    quick = ("--steps", 6, "--warmup", 4, "--size", "smoke", "-v")
    code, output, results = workspace.record("run", *quick, *flags, script=[sys.executable, "train.py"])
    assert code == 0, output
    return " ".join(output.split()), results["script"]


def test_speed_ups_reach_the_step_and_keep_its_losses(workspace):
    workspace.commit({"train.py": SCRIPT})
    output, plain = run(workspace)
    assert '"calls": 2, "channels last": false, "flags": ["highest", false], "fused": null' in output

    everything = dict.fromkeys(
        (
            "fused_optimiser",
            "channels_last",
            "tf32",
            "cudnn_benchmark",
            "checkpointing",
            "persistent_workers",
        ),
        "true",
    )
    output, applied = run(workspace, workers=1, precision="bf16", **everything)
    assert '"calls": 4, "channels last": true, "flags": ["high", true], "fused": true' in output
    assert '"loader": [1, true], "type": "torch.bfloat16"' in output
    assert applied["outputs"] == pytest.approx(plain["outputs"], rel=0.02)
    assert applied["items"] == plain["items"] == 4

    output, scaled = run(workspace, precision="fp16")
    assert '"type": "torch.float16"' in output
    assert scaled["outputs"] == pytest.approx(plain["outputs"], rel=0.005)


def test_a_speed_up_that_finds_no_model_says_so(workspace, training):
    step = "model.weight.square().sum().backward(); update()"
    workspace.commit({"train.py": training(step)})
    output, _ = run(workspace, precision="bf16")
    assert "-u apply.precision did nothing" in output


NOTE_GRAPHS = """
def backend(graph, inputs, **_):
    print("traced", sum(node.op == "call_function" for node in graph.graph.nodes), "operations", flush=True)
    return graph.forward
compile = torch.compile
torch.compile = lambda call, mode: compile(call, backend=backend)
"""


def test_a_model_of_torchs_own_classes_is_compiled_whole(workspace, training):
    stack = "model = nn.Sequential(model, nn.Tanh(), nn.Sigmoid())"
    workspace.commit({"train.py": training(before=NOTE_GRAPHS + stack)})
    output, result = run(workspace, compile="default")
    assert "traced 3 operations" in output and "did nothing" not in output
    assert result["items"] == 8


def test_compiling_that_finds_nothing_to_compile_says_so(workspace, training):
    workspace.commit({"train.py": training(before="model.forward = torch.compiler.disable(model.forward)")})
    output, _ = run(workspace, compile="default")
    assert "-u apply.compile did nothing" in output


def test_a_wrong_value_is_refused(workspace, training):
    workspace.commit({"train.py": training()})
    code, output = workspace.run("run", "-u", "apply.precision=fp4", "--", sys.executable, "train.py")
    assert code == 2 and "apply.precision" in output and "bf16" in output
