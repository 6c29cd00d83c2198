"""The recipe for a step that declares no switches."""

import json
import shlex
import sys

import pytest

from stepbench.core.speed_ups import Survey, SurveyedLoader
from stepbench.tune.recipe import outside

SCRIPT = """\
import time
import torch
from torch import nn
from torch.utils.data import DataLoader

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.full((3, 8, 8), index % 7 / 7) + 0.3 * torch.randn(3, 8, 8)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.head = nn.Linear(144, 1)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))

model = Net()
optimiser = torch.optim.AdamW(model.parameters(), fused=True)
for batch in DataLoader(Noisy(), batch_size=4):
    model(batch).sub(1).square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
"""
SUITE = """
    import time
    import torch
    import stepbench

    class Fickle(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            if y.dtype == torch.float32:
                return y
            time.sleep(0.005)  # so much slower that one pair is enough
            return 1.2 * y

    @stepbench.benchmark()
    def train(ctx):
        model = Fickle(8, 8)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

        def run():
            loss = model(torch.randn(4, 8)).square().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss

        return stepbench.Step(run=run)
"""


def line_of(text):
    return next(number for number, line in enumerate(SCRIPT.splitlines(), 1) if text in line)


def rows(found):
    return {row["name"]: row for row in found["switches"]}


def test_a_script_gets_its_recipe_with_the_edits_to_make(workspace):
    workspace.commit({"train.py": SCRIPT})
    flags = ("--only", "workers,channels_last,fused_optimiser", "--out", workspace.home)
    code, output, results = workspace.record("recipe", *flags, script=[sys.executable, "train.py"])
    assert code == 0, output
    found = rows(results["script"])
    workers = found["workers"]
    assert workers["enabled"] and workers["results"] == "same"  # though its workers draw other noise
    assert workers["how_to_enable"].startswith(
        f"train.py:{line_of('in DataLoader')}: give DataLoader num_workers="
    )
    assert workers["how_to_enable"] in output
    assert found["fused_optimiser"]["status"] == "already on"
    assert not found["channels_last"]["enabled"]
    assert found["channels_last"]["note"].startswith("breaks the step: the script failed")
    assert found["channels_last"]["how_to_enable"].startswith(f"train.py:{line_of('= Net()')}: ")
    assert found["tf32"]["note"] == "needs a GPU"

    command = shlex.split(json.loads((workspace.home / "hw_optimizations.json").read_text())["command"])
    split = command.index("--")
    code, output, results = workspace.record(*command[1:split], "--steps", 6, script=command[split + 1 :])
    assert code == 0 and "apply.workers" in results["script"]["options"], output
    assert not workspace.processes()


def test_a_switch_that_changes_a_suites_training_is_not_recommended(workspace):
    workspace.write({"suites/toy.py": SUITE})
    flags = ("--device", "cpu", "--only", "bf16")
    _, output, results = workspace.record("recipe", "toy", *flags)
    found = rows(results["toy/train"])
    assert (found["bf16"]["results"], found["bf16"]["enabled"]) == ("changed", False), output


def measurable(device="cuda", **facts):
    survey = Survey(has_model=True, model_site="a.py:3", framework_site="a.py:9", call_site="a.py:5", **facts)
    return {name: switch for name, switch in outside.offered(survey, device).items() if switch.measurable}


@pytest.mark.parametrize(
    ("framework", "edit"),
    [
        ("trainer", "a.py:9: give TrainingArguments bf16=True"),
        ("lightning", 'a.py:9: give Trainer precision="bf16-mixed"'),
        ("accelerate", 'a.py:9: give Accelerator mixed_precision="bf16"'),
        ("plain", 'a.py:5: run the model and its loss inside `with torch.autocast("cuda", torch.bfloat16):`'),
    ],
)
def test_an_edit_is_in_the_frameworks_words(framework, edit):
    assert measurable(framework=framework)["bf16"].edit == edit


def test_a_model_that_its_compile_method_would_skip_is_to_be_wrapped():
    assert measurable()["compile"].edit == "a.py:3: call .compile() on this model"
    offered = measurable(has_torchs_forward=True)
    assert offered["compile"].edit == "a.py:3: wrap this model in torch.compile()"
    assert offered["compile_cuda_graphs"].edit.endswith('torch.compile(..., mode="reduce-overhead")')


def test_a_t4_is_offered_fp16_in_place_of_bf16_and_tf32():
    offered = measurable(is_before_ampere=True)
    assert not {"bf16", "tf32"} & offered.keys() and not offered["fp16"].opt_in


def test_a_stream_gets_no_workers():
    loader = SurveyedLoader("a.py:1", workers=0, is_pinned=False, is_persistent=False, is_stream=True)
    assert not {"workers", "persistent_workers"} & measurable(loader=loader).keys()


def test_cudnn_attention_is_measured_on_top_of_what_it_needs():
    assert measurable(has_eager_attention=True)["attention_cudnn"].needs == ["sdpa", "bf16"]
