"""Follows docs/guide.md, command by command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def script():
    """A command must succeed, or end with the exit code that its comment states."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guide.md").read_text(), re.MULTILINE | re.DOTALL)
    return re.sub(
        r"(?m)^(.*?) +# exit code (\d)$", r'code=0; \1 || code=$?; test "$code" = \2', "".join(blocks)
    )


def test_the_guide_leads_to_a_gate_a_site_and_a_recipe(workspace):
    identity = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = workspace.env | identity | {"STEPBENCH": str(ROOT), "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["bash", "-exc", script()], cwd=workspace.root, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    mine = workspace.root / "mine"
    assert "switches for `stepbench recipe`: bf16, channels_last, fused" in done.stdout
    assert "0 -> 1 host syncs" in done.stdout and "self.last_loss = loss.item()" in done.stdout
    # Not the front page's graph, which leaves out a time that the machine's noise made doubtful.
    (graph,) = (mine / ".asv/html/graphs").glob("branch-main/*/resnet.train.time.json")
    assert [seconds > 0 for _, seconds in json.loads(graph.read_text())] == [True, True]
    recipe = json.loads((mine / "hw_optimizations.json").read_text())
    (fused,) = (row for row in recipe["switches"] if row["name"] == "fused")
    assert recipe["complete"] and (fused["status"], fused["results"]) == ("measured", "same")
    assert re.search(r"gpt2/train.*^forward .*^backward .*^optimiser ", done.stdout, re.MULTILINE | re.DOTALL)
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=mine, env=env) == b""
