"""Plants ten kinds of slowdown in a training script, and checks the cause that the gate puts first.

    python tools/planted_causes.py [KIND...]

Each commit also changes three lines that cost nothing, so that the blamed line is not the only one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

SCRIPT = """\
import torch
from torch import nn
from torchvision.transforms import v2

NAME = "first"
LOG_EVERY = 100
WIDTH = 384
BATCH = 32
device = "cuda" if torch.cuda.is_available() else "cpu"


class Pictures(torch.utils.data.Dataset):
    transform = v2.Compose([
        v2.RandomHorizontalFlip(),
        v2.CenterCrop(16),
    ])

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        picture = torch.rand(3, 24, 24)
        return self.transform(picture).flatten(), index % 10


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(768, WIDTH)
        self.body = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.neck = nn.Linear(WIDTH, 64)
        self.head = nn.LazyLinear(10)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.body:
            x = x + layer(x).tanh()
        return self.head(self.neck(x))


def report(step):
    print(NAME, "step", step)


model = Model().to(device)
model(torch.zeros(1, 768, device=device))
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
loader = torch.utils.data.DataLoader(Pictures(), batch_size=BATCH, num_workers=0)
for step, (x, y) in enumerate(loader):
    with torch.autocast(device, torch.bfloat16, enabled=False):
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    if step % LOG_EVERY == 0:
        report(step)
"""
HARMLESS = {'"first"': '"second"', "LOG_EVERY = 100": "LOG_EVERY = 200", '"step", step': '"at step", step'}
COMPILED = {"optimiser = torch": "model = torch.compile(model)\noptimiser = torch"}
WIDE = {
    "WIDTH = 384": "WIDTH = 2048",
    "self.stem(x)\n": "self.stem(x).expand(128, -1, -1)\n",
    "self.neck(x))": "self.neck(x)).mean(0)",
}
"""On a GPU the plain script waits on the host, and more arithmetic would cost it nothing."""
_UPDATE = "    optimiser.step()\n"
_LAYER = "            x = x + layer(x).tanh()\n"


@dataclass(frozen=True)
class Plant:
    edits: dict[str, str]
    cause: str
    """Words that the first cause must hold."""
    line: str
    """And those of the line that it blames."""
    on_base: dict[str, str] = field(default_factory=dict)
    on_a_gpu: dict[str, str] = field(default_factory=dict)


PLANTS = {
    "transform": Plant(
        {"        v2.CenterCrop": "        v2.GaussianBlur(15),\n" * 2 + "        v2.CenterCrop"},
        "waiting for data grew",
        "GaussianBlur",
        {"num_workers=0": "num_workers=1"},
    ),
    "workers": Plant(
        {"num_workers=4": "num_workers=1"},
        "loader workers went from 4 to 1",
        "num_workers=1",
        {
            "num_workers=0": "num_workers=4",
            "        picture = ": "        __import__('time').sleep(1e-3)\n        picture = ",
        },
    ),
    "sync": Plant(
        {_UPDATE: "    norms = [p.grad.abs().pow(3).sum().item() for p in model.parameters()]\n" + _UPDATE},
        "syncs",
        ".item()",
    ),
    "graph-break": Plant(
        {_LAYER: _LAYER + "        torch._dynamo.graph_break()\n"},
        "graph break",
        "graph_break()",
        COMPILED | {"WIDTH = 384": "WIDTH = 16", "BATCH = 32": "BATCH = 2"},
    ),
    "recompiles": Plant(
        {_UPDATE: _UPDATE + "    model.tag = str(step)\n"},
        "recompiles",
        "model.tag",
        COMPILED
        | {
            "WIDTH = 384": "WIDTH = 16",
            "BATCH = 32": "BATCH = 2",
            "class Model(nn.Module):\n": "class Model(nn.Module):\n    tag = ''\n",
            "        x = self.stem(x)\n": "        x = self.stem(x) * (self.tag != 'off')\n",
        },
    ),
    "autocast": Plant(
        {"enabled=True": "enabled=False"},
        "precision went from autocast to bfloat16 to float32",
        "autocast",
        {
            "enabled=False": "enabled=True",
            "model(x.to(device)), y.to(device)": "model(x.to(device).repeat(8, 1)), y.to(device).repeat(8)",
        },
        on_a_gpu=WIDE | {"WIDTH = 384": "WIDTH = 1024"},
    ),
    "unfused": Plant({", fused=True": ""}, "optimiser went from fused AdamW", "AdamW"),
    "python": Plant(
        {_UPDATE: _UPDATE + "    state = sorted(str(n) for n in range(40000))\n"}, "the rest grew", "sorted("
    ),
    "layer": Plant(
        {"nn.Linear(WIDTH, 64)": "nn.Linear(WIDTH, 4096)"}, "most in neck", "self.neck", on_a_gpu=WIDE
    ),
    "anomaly": Plant(
        {"model = Model()": "torch.autograd.set_detect_anomaly(True)\nmodel = Model()"},
        "anomaly detection",
        "set_detect_anomaly",
    ),
}


def edited(text: str, edits: dict[str, str]) -> str:
    for old, new in edits.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


def time_line(plant: Plant, folder: Path) -> dict[str, list[str]]:
    """What the gate says of the time."""
    script = folder / "train.py"
    base = edited(SCRIPT, plant.on_base)
    if torch.cuda.is_available():
        base = edited(base, plant.on_a_gpu)
    script.write_text(base)
    who = ["-c", "user.name=stepbench", "-c", "user.email=stepbench@example.invalid"]
    for words in (["init", "-q", "-b", "main"], ["add", "."], [*who, "commit", "-qm", "base"]):
        subprocess.run(["git", *words], cwd=folder, check=True)
    script.write_text(edited(base, HARMLESS | plant.edits))
    record = folder / ".git" / "gate.json"
    gate = [sys.executable, "-m", "stepbench", "gate", "main", "--budget", "300", "--json", str(record)]
    subprocess.run([*gate, "--", sys.executable, "train.py"], cwd=folder, capture_output=True, check=False)
    return json.loads(record.read_bytes())["benchmarks"][0]["lines"][0]


def has_bf16() -> bool:
    return torch.cuda.is_available() or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(PLANTS), metavar="KIND", help=", ".join(PLANTS))
    for kind in parser.parse_args().kinds:
        if kind == "autocast" and not has_bf16():
            print(f"{kind}: skipped, as bf16 is the slower on a CPU that emulates it", flush=True)
            continue
        plant = PLANTS[kind]
        with tempfile.TemporaryDirectory() as folder:
            line = time_line(plant, Path(folder))
        cause, _, blamed = "".join(line["details"][:1]).rpartition("; changed at ")
        is_right = plant.cause in cause and plant.line in blamed
        print(f"{kind}: {'right' if is_right else 'WRONG'}; {line['status']}, {line['text']}", flush=True)
        for detail in line["details"]:
            print(f"    {detail}", flush=True)


if __name__ == "__main__":
    main()
