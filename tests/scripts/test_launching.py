"""The ways in which people start their scripts, and what is said when one does not train."""

import contextlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from stepbench import cli
from stepbench.core import settings, terminal
from stepbench.errors import BadInput
from stepbench.process import log


def test_a_shell_wrapper_that_sets_its_own_path_and_sitecustomize(workspace, training, measured):
    workspace.env["PATH"] = f"{Path(sys.executable).parent}:{workspace.env['PATH']}"
    workspace.commit(
        {
            "src/sitecustomize.py": "import builtins; builtins.BATCH = 3",
            "src/package/train.py": training("backward(BATCH); update()"),
            "train.sh": "export PYTHONPATH=src\npython -m package.train\necho done",
        }
    )
    code, output, result = measured("sh", "train.sh")
    assert (code, result["items"]) == (0, 3), output


def test_a_console_script_of_an_interpreter_without_stepbench_runs_the_copy(workspace, training, measured):
    environment = workspace.root / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "paths.pth").write_text(f"{sysconfig.get_path('purelib')}\n{workspace.root / 'src'}\n")
    program = environment / "bin/train"
    program.write_text(f"#!{environment}/bin/python\nimport package.train\n")
    program.chmod(0o755)
    in_the_copy = f"assert not __file__.startswith({str(workspace.root)!r})"
    workspace.commit(
        {
            ".gitignore": ".venv",
            "src/package/__init__.py": "",
            "src/package/train.py": training(before=in_the_copy),
        }
    )
    code, output, result = measured(".venv/bin/train")
    assert code == 0, output
    assert {"src/package/__init__.py", "src/package/train.py"} <= set(result["imported"])


def test_it_runs_from_the_folder_in_which_it_was_typed(workspace, training, measured):
    workspace.commit({"vision/train.py": training(before="open('settings.txt')"), "vision/settings.txt": ""})
    workspace.root = workspace.root / "vision"
    code, output, result = measured(sys.executable, workspace.root / "train.py")
    assert (code, result["imported"]) == (0, ["vision/train.py"]), output


FAILURES = {
    "a crash": (
        "print('loading'); raise ValueError('no such layer')",
        ["failed before its first step: ValueError: no such layer (at train.py:1)", "loading"],
    ),
    "an exit code": ("print('bad flag'); raise SystemExit(7)", ["exited with code 7", "bad flag"]),
    "a signal": ("import os; os.kill(os.getpid(), 9)", ["killed by SIGKILL"]),
    "a question": ("input('Overwrite? ')", ["waits for input", "Overwrite?"]),
    "no step": ("print('nothing to do')", ["never stepped", "stepbench.step()", "nothing to do"]),
    "a slow import": (
        "import time\nprint('importing')\ntime.sleep(600)",
        ["timed out before its first step", "importing", 'train.py", line 3'],
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_script_that_does_not_train_gets_its_cause_and_last_output(workspace, measured, name):
    text, expected = FAILURES[name]
    workspace.write({"train.py": text})
    code, output, _ = measured(flags=["--timeout", 3])
    assert code == 2
    assert [part for part in expected if part not in output] == [], output
    assert not workspace.processes()


def test_a_script_that_hangs_in_the_middle_says_where(workspace, training, measured):
    workspace.write({"train.py": training("backward(); update()\nif step == 2: time.sleep(600)")})
    code, output, _ = measured(flags=["--timeout", 15])
    assert code == 2 and "timed out after step 3" in output and 'train.py", line' in output, output
    assert not workspace.processes()


def test_a_torch_that_is_too_old_is_named(workspace, measured):
    workspace.write({"train.py": "import torch", "torch.py": "__version__ = '2.5.1+cu124'"})
    code, output, _ = measured()
    assert code == 2 and "has torch 2.5.1+cu124, and stepbench needs 2.6 or later" in output, output


def test_a_python_that_drops_the_hook_is_named(workspace, measured):
    workspace.write({"train.py": ""})
    code, output, _ = measured(sys.executable, "-I", "train.py")
    assert code == 2
    assert "no Python was seen to start" in output


@pytest.mark.parametrize(
    ("before", "step", "passes"),
    [("", "backward()", "2,048"), ("del optimiser", "backward(); model.weight.data *= 0.9", "64")],
)
def test_a_loop_that_never_steps_is_refused_early(workspace, training, measured, before, step, passes):
    workspace.write({"train.py": training(step, before)})
    code, output, _ = measured()
    assert code == 2
    assert "it never steps" in output and f"in {passes} backward passes" in output


@pytest.mark.parametrize(
    ("words", "script", "names"),
    [
        (["run", "--", "sh", "--", "-v"], ["sh", "--", "-v"], []),
        (["run", "--", "A=1", "python"], ["A=1", "python"], []),
        (["run", "--", "micropllm/train"], [], ["micropllm/train"]),
    ],
)
def test_what_follows_two_dashes_is_a_script_if_it_is_a_command(words, script, names):
    args = cli._parse(words)
    assert (args.script, args.names) == (script, names)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["pyhton", "train.py"], "cannot find the program 'pyhton'"), (["train.py"], "-- python train.py")],
)
def test_a_command_that_cannot_start_is_refused(words, message):
    with pytest.raises(BadInput, match=message):
        cli._parse(["gate", "main", "--", *words])


@pytest.mark.parametrize(
    ("line", "message"),
    [("train = 3", "must be a command"), ("train = 'a && b'", "no shell"), ("'a b' = 'python'", "name")],
)
def test_a_wrong_script_in_the_settings_is_named(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.stepbench.scripts]\n{line}")
    with pytest.raises(BadInput, match=message):
        settings.load(tmp_path)


def test_only_the_tail_of_the_output_is_kept(workspace):
    kept = log.Log()
    talk = "import sys\nfor line in range(40): print('x' * 2**20)\nprint('the end')"
    subprocess.run([sys.executable, "-c", talk], stdout=kept.fileno(), check=True)
    workspace.wait_for(lambda: len(kept.tail(1 << 30)) <= 4 * log.KEPT_BYTES)
    subprocess.run(["echo", "the very end"], stdout=kept.fileno(), check=True)
    assert kept.last_lines(2) == ["the end", "the very end"]
    assert os.fstat(kept.fileno()).st_blocks * 512 <= 5 * log.KEPT_BYTES
    kept.close()


def test_a_progress_bars_last_lines_are_plain_text():
    with contextlib.closing(log.Log()) as output:
        os.write(output.fileno(), b"start\r\n\x1b[1m1/2\x1b[0m\b\b\b\r\x1b[K2/2\r\x1b[?25h")
        assert output.last_lines(5) == ["start", "1/2", "2/2"]


def test_no_line_is_lost_while_the_output_is_trimmed(monkeypatch):
    monkeypatch.setattr(log, "KEPT_BYTES", 1 << 16)
    monkeypatch.setattr(log, "_TRIM_SECONDS", 0.001)
    kept = log.Log()
    talk = "for line in range(40_000): print(line, 'x' * 100, flush=True)"
    with subprocess.Popen([sys.executable, "-c", talk], stdout=kept.fileno()) as talker:
        while talker.poll() is None:
            numbers = [int(line.split()[0]) for line in kept.tail(1 << 20).splitlines()[1:-1]]
            assert numbers == [numbers[0] + count for count in range(len(numbers))]
    assert kept.last_lines(1, width=5) == ["39999"]
    kept.close()


def test_a_long_silence_is_broken_once(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_last_spoke", -1e9)
    for _ in range(2):
        terminal.show_life(lambda: "still running")
    assert capsys.readouterr().err == "still running\n"
