"""A script is one more kind of side: the other commands take it as they take a suite."""

import json
import shlex
import sys

TRAIN = [sys.executable, "train.py"]
SHORT = ["--budget", 1]


def lines(result):
    return {line["check"]: line for line in result["lines"]}


def test_a_commit_with_a_new_sync_and_rate_fails_the_gate(workspace, training):
    read = "assert open('data/train.bin').read() == 'tokens'"
    workspace.commit(
        {".gitignore": "*.bin", "train.py": training("backward(); update(); time.sleep(0.01)", read)}
    )
    workspace.write({"data/train.bin": "tokens"})
    step = "backward().item(); update(); time.sleep(0.01)"
    workspace.write({"train.py": training(step, f"{read}; optimiser.param_groups[0]['lr'] *= 1.1")})
    # A script's results are judged from the second pair on, so the budget must not end the gate at the first.
    code, output, results = workspace.record("gate", "main", "--threshold", "50%", script=TRAIN)
    found = lines(results["script"])
    assert code == 4, output
    assert found["syncs"]["status"] == "regression"
    assert "weight moves 1.09 times as far" in output or "weight moves 1.1 times as far" in output


def test_other_items_are_a_changed_workload_and_old_commits_get_todays_command(workspace, training):
    workspace.commit({"train.py": training("backward(); update()")})
    workspace.write(
        {
            "train.py": training("for _ in range(4): backward()\nupdate()"),
            "pyproject.toml": f"[tool.stepbench.scripts]\ntrain = {json.dumps(shlex.join(TRAIN))}",
        }
    )
    code, output, results = workspace.record("gate", "main", *SHORT)
    assert code == 3, output
    assert "items 8 -> 32" in output
    assert results["scripts/train"]["ratio_per_item"] > 0


def test_data_that_a_commit_lacks_gets_the_line_to_add(workspace):
    workspace.commit({"train.py": "open('corpus.txt')"})
    workspace.write({"corpus.txt": "text", "train.py": "import time; time.sleep(2)"})
    _, output, results = workspace.record("gate", "main", *SHORT, script=TRAIN)
    assert 'add link = ["corpus.txt"] under [tool.stepbench]' in results["script"]["base"]["reason"], output


def test_a_profile_needs_no_marks(workspace, training):
    before = """
        class Slow(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    time.sleep(0.02)
                    yield torch.randn(8, 4)
        data = iter(torch.utils.data.DataLoader(Slow(), batch_size=None))
    """
    workspace.write({"train.py": training("model(next(data)).sum().backward(); update()", before)})
    code, output, results = workspace.record("profile", "--warmup", 4, "--steps", 10, script=TRAIN)
    stages = results["script"]["stage_seconds"]
    assert code == 0, output
    assert {"forward", "backward", "optimiser"} < set(stages)
    assert min(stages["waiting for data"]) >= 0.02
    assert results["script"]["bound"] == "input" and "time.sleep(0.02)" in output


def test_a_regression_names_its_stage_its_function_and_the_changed_line(workspace, training):
    before = """
        NAME = "first"
        def get_batch():
            time.sleep(0.01)
            return torch.randn(8, 4)
    """
    base = training("model(get_batch()).sum().backward(); update()", before)
    workspace.commit({"train.py": base})
    head = base.replace("first", "second").replace(
        "    return torch.randn", "    time.sleep(0.02)\n    return torch.randn"
    )
    workspace.write({"train.py": head})
    markdown, page = workspace.home / "gate.md", workspace.home / "gate.html"
    code, output, results = workspace.record(
        "gate", "main", "--markdown", markdown, "--html", page, script=TRAIN
    )
    cause = lines(results["script"])["time"]["details"][0]
    changed = head.splitlines().index("    time.sleep(0.02)") + 1
    assert code == 1, output
    assert cause.startswith("waiting for data grew") and "in get_batch of train.py" in cause
    assert f"changed at train.py:{changed}" in cause
    assert all("waiting for data grew" in text for text in (output, markdown.read_text(), page.read_text()))


def test_bisection_finds_the_commit_that_made_a_script_sync(workspace, training):
    good = workspace.commit({"train.py": training("backward(); update(); time.sleep(0.01)")})
    bad = workspace.commit({"train.py": training("backward().item(); update(); time.sleep(0.01)")}, "Log")
    workspace.commit({"README": "words"})
    code, output = workspace.run("bisect", good, "main", *SHORT, "--", *TRAIN)
    assert code == 1 and bad[:8] in output.rpartition("\n\n")[2], output


def test_a_script_that_does_not_repeat_has_its_results_not_checked(workspace, training):
    before = "torch.manual_seed(time.time_ns()); model.reset_parameters()"
    workspace.commit({"train.py": training("backward(); update(); time.sleep(0.01)", before)})
    _, output, results = workspace.record("gate", "main", "--budget", 30, script=TRAIN)
    found = lines(results["script"])["results"]
    assert found["status"] != "changed" and "not checked" in found["text"], output


def test_a_loss_that_is_no_longer_one_number_is_the_same_training(workspace, training):
    workspace.commit({"train.py": training("backward(); update(); time.sleep(0.01)")})
    each = "model(torch.randn(8, 4)).pow(2).backward(torch.full((8, 1), 1 / 8))"
    workspace.write({"train.py": training(f"{each}; update(); time.sleep(0.01)")})
    _, output, results = workspace.record("gate", "main", *SHORT, script=TRAIN)
    found = lines(results["script"])["results"]
    assert found["status"] == "pass" and "no loss was seen" in found["text"], output


def test_pytest_benchmark_sees_a_declared_script(workspace, training):
    command = json.dumps(shlex.join(TRAIN))
    workspace.write(
        {"train.py": training(), "pyproject.toml": f"[tool.stepbench.scripts]\ntrain = {command}"}
    )
    code, output = workspace.run("--benchmark-only", "--stepbench-size=smoke", module="pytest")
    assert code == 0, output
    assert "scripts/train" in output


def test_todays_suites_reach_a_commit_that_has_none(workspace):
    workspace.commit({"sizes.py": "BYTES = 100"})
    suite = """
        import stepbench
        import sizes

        @stepbench.benchmark(unit="bytes")
        def size(ctx):
            return stepbench.Quantity(sizes.BYTES)
    """
    workspace.write({"sizes.py": "BYTES = 150", "suites/toy.py": suite})
    code, output = workspace.run("gate", "main", "--todays-suites")
    assert code == 1, output
    assert "100 -> 150 bytes" in output
