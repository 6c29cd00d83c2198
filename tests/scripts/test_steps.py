"""Where a script's steps end, and what is found in them."""

import importlib.metadata
import sys

import pytest
import torch

from stepbench.core.oldest_torch import release
from stepbench.worker.script import settling

PAUSE = 0.02


def is_one_pause_a_step(result):
    """A sleep is never too short. A step that was split would have no pause, and one that was doubled two."""
    return min(result["seconds"]) >= PAUSE and sorted(result["seconds"])[0] < 2 * PAUSE


def test_a_plain_loop_is_measured_as_it_is(workspace, training, measured):
    step = f"loss = backward(); update(); time.sleep({PAUSE}); print(loss.item())"
    workspace.write({"train.py": training(step, before="time.sleep(1)")})
    code, output, result = measured()
    assert code == 0, output
    assert is_one_pause_a_step(result)
    assert (result["items"], result["unit"], result["sync_sites"]) == (8, "sample", {"train.py:15": 1})
    assert result["first_step_seconds"] > result["setup_seconds"] + 1  # the sleep follows the optimiser
    torch.manual_seed(0)
    first_loss = torch.nn.Linear(4, 1)(torch.randn(8, 4)).pow(2).mean().item()
    assert result["outputs"][0] == pytest.approx(first_loss)


@pytest.mark.parametrize("command", ["run", "profile"])
def test_a_compile_that_makes_no_graph_does_not_start_on_the_watchers(workspace, training, command):
    before = 'model.compile(backend="eager")'  # torch 2.11 skips a forward of its own, as this one is
    workspace.write({"train.py": training("backward().item(); update()", before)})
    code, output, results = workspace.record(command, "--steps", 6, script=[sys.executable, "train.py"])
    assert code == 0, output
    assert results["script"]["sync_sites"] == {"train.py:15": 1}


def test_a_step_that_is_compiled_whole_has_nothing_of_the_watchers_compiled(workspace, training):
    before = """
        scaler = torch.amp.GradScaler("cpu")
        @torch.compile(backend="eager")
        def train(batch):
            scaler.scale(model(batch).pow(2).mean()).backward()
            scaler.step(optimiser); scaler.update(); optimiser.zero_grad()
    """
    workspace.write({"train.py": training("train(torch.randn(8, 4))", before)})
    code, output, results = workspace.record("profile", "--steps", 6, script=[sys.executable, "train.py"])
    assert code == 0, output
    assert results["script"]["diagnosis"]["recompiles"] == {}


LOOPS = {
    "accumulation": ("", "for _ in range(3): backward()\nupdate()", 24),
    "one backward pass for several batches": (
        "",
        "sum(model(torch.randn(8, 4)).sum() for _ in range(2)).backward()\nupdate()",
        16,
    ),
    "a subclass that calls super": (
        "class Mine(torch.optim.SGD):\n"
        "    def step(self): return super().step()\n"
        "optimiser = Mine(model.parameters(), lr=0.01)",
        "backward(); update()",
        8,
    ),
    "a GAN": (
        "maker = nn.Linear(2, 4); other = torch.optim.Adam(maker.parameters())",
        "backward(); fake = maker(torch.randn(8, 2)); model(fake.detach()).mean().backward(); update()\n"
        "model(fake).mean().backward(); other.step()",
        8,
    ),
    "Muon with AdamW": (
        "optimiser = torch.optim.Muon([model.weight]); other = torch.optim.AdamW([model.bias])",
        "backward(); other.step(); update()",
        8,
    ),
    "steps that a scaler skips": (
        "scaler = torch.amp.GradScaler('cpu')",
        "scaler.scale(model(torch.randn(8, 4)).mean()).backward()\n"
        "if step % 2: model.weight.grad.fill_(float('inf'))\n"
        "scaler.step(optimiser); scaler.update(); optimiser.zero_grad()",
        8,
    ),
    "a compiled model and optimiser, with evaluation": (
        "model = torch.compile(model, backend='eager')\n"
        "optimiser.step = torch.compile(optimiser.step, backend='eager')",
        "backward(); update()\nif step == 7:\n    with torch.no_grad(): model(torch.randn(3, 4))",
        8,
    ),
    "loader workers": (
        "data = iter(torch.utils.data.DataLoader(torch.randn(10**5, 4), batch_size=5, num_workers=2))",
        "model(next(data)).mean().backward(); update()",
        5,
    ),
    "no optimiser": (
        "import stepbench",
        "loss = backward()\nwith torch.no_grad(): model.weight -= 0.01 * model.weight.grad\n"
        "stepbench.step(loss, items=100)",
        100,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_step_is_everything_from_one_update_to_the_next(workspace, training, measured, name):
    before, step, items = LOOPS[name]
    workspace.write({"train.py": training(f"{step}\ntime.sleep({PAUSE})", before)})
    code, output, result = measured()
    assert code == 0, output
    assert is_one_pause_a_step(result)
    assert result["items"] == items
    assert all(abs(loss) < 100 for loss in result["outputs"])
    assert "compil" not in output


def test_updates_inside_backward_are_the_same_training(workspace, training, measured):
    before = """
        each = {weight: torch.optim.SGD([weight], lr=0.01) for weight in model.parameters()}
        def update_one(weight): each[weight].step(); each[weight].zero_grad()
        for weight in each: weight.register_post_accumulate_grad_hook(update_one)
    """
    workspace.write({"train.py": training(f"backward().item(); time.sleep({PAUSE})", before)})
    code, output, result = measured()
    assert code == 0, output
    assert is_one_pause_a_step(result)
    assert (result["items"], list(result["sync_sites"].values())) == (8, [1])
    plain = {}
    torch.manual_seed(0)
    exec(training("losses.append(backward().item()); update()", "losses = []", steps=5), plain)
    assert result["outputs"] == pytest.approx(plain["losses"])


def test_a_loss_counts_with_the_factor_that_backward_is_given(workspace, training, measured):
    step = "(model.bias.sum() * 0 + 3).backward(torch.tensor(-0.5)); update()"
    workspace.write({"train.py": training(step)})
    code, output, result = measured()
    assert code == 0, output
    assert set(result["outputs"]) == {-1.5}


def test_fastais_optimiser_steps_once_though_its_scaler_gets_a_callback(workspace, training, measured):
    like_fastai = """
        class Optimizer:
            def __init__(self, weights): self.param_groups = [{"params": list(weights)}]
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.01 * weight.grad
                    weight.grad = None
    """
    before = """
        import types, fastai.optimizer
        optimiser = fastai.optimizer.Optimizer(model.parameters())
        callback = types.SimpleNamespace(param_groups=optimiser.param_groups, step=lambda: None)
        scaler = torch.amp.GradScaler("cpu")
    """
    step = f"""
        scaler.scale(model(torch.randn(8, 4)).mean()).backward()
        scaler.step(callback); optimiser.step(); scaler.update(); time.sleep({PAUSE})
    """
    files = {"fastai/__init__.py": "", "fastai/optimizer.py": like_fastai}
    workspace.write(files | {"train.py": training(step, before)})
    code, output, result = measured()
    assert code == 0, output
    assert is_one_pause_a_step(result)
    assert result["items"] == 8


def test_accumulation_that_ramps_up_leaves_no_throughput(workspace, training, measured):
    workspace.write({"train.py": training("for _ in range(1 if step < 6 else 4): backward()\nupdate()")})
    code, output, result = measured()
    assert code == 0, output
    assert result["items"] is None
    assert "have changed 4-fold" in output and "sample/s" not in output


def test_the_line_for_a_manual_loop_does_nothing_elsewhere():
    import stepbench

    assert stepbench.step(loss=object(), items=-1) is None


def test_a_script_that_ends_early_is_started_again_in_a_fresh_copy(workspace, training, measured):
    before = "assert not os.path.exists('checkpoint'); open('checkpoint', 'w').close()"
    workspace.write({"train.py": training(f"backward(); update(); time.sleep({PAUSE})", before, steps=16)})
    code, output, result = measured(flags=["--steps", 12])
    assert code == 0, output
    assert len(result["seconds"]) == 12
    assert is_one_pause_a_step(result)


RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
WRAPPERS = {
    "DDP": "model = nn.parallel.DistributedDataParallel(model)",
    "FSDP2": "from torch.distributed.fsdp import fully_shard\nfully_shard(model)\n"
    "optimiser = torch.optim.SGD(model.parameters(), lr=0.01)",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_ranks_step_together_and_their_items_add_up(workspace, training, measured, wrapper):
    step = f"time.sleep({PAUSE} * rank); backward(8 - 3 * rank); update()"
    workspace.write({"train.py": training(step, RANKS + WRAPPERS[wrapper])})
    code, output, result = measured(
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"
    )
    assert code == 0, output
    assert result["workload"] == {"unit": "sample", "items": 13, "ranks": 2}
    assert result["mean"] >= 0.95 * PAUSE
    assert not workspace.processes()


def test_ranks_that_split_the_model_do_not_count_its_batch_twice(workspace, training, measured):
    split = """
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
model = parallelize_module(nn.Linear(4, 2), dist.init_device_mesh("cpu", (2,)), ColwiseParallel())
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)"""
    workspace.write({"train.py": training(before=RANKS + split)})
    code, output, result = measured(
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"
    )
    assert code == 0, output
    assert result["items"] is None and "its ranks share their batches" in output


def test_processes_that_train_apart_are_not_passed_off_as_one(workspace, training, measured):
    before = "import torch._dynamo; os.fork()"  # which both would otherwise import in their first step
    workspace.write({"train.py": training(f"backward(); update(); time.sleep({PAUSE})", before)})
    code, output, result = measured()
    assert code == 0, output
    assert result["items"] == 8 and "only the first is measured" in output


@pytest.mark.parametrize("state", ["NONE", "WARMUP", "RECORD"])
def test_a_profiler_that_the_script_keeps_running_is_named(workspace, training, measured, state):
    if state == "WARMUP" and release(importlib.metadata.version("torch")) >= (2, 16):
        pytest.skip("this torch profiles while another profiler warms up")
    before = f"""
        state = torch.profiler.ProfilerAction.{state}
        own = torch.profiler.profile(schedule=lambda _: state)
        own.start()
    """
    in_between = "\nwith torch.profiler.profile(): pass" if state == "NONE" else ""
    workspace.write({"train.py": training(f"backward(); update(); time.sleep({PAUSE}){in_between}", before)})
    code, output, _ = measured()
    assert code == 2 and "keeps running torch's profiler" in output, output


def test_torchs_record_of_collectives_is_no_leak(workspace, training, measured):
    step = f"backward(); [dist.all_reduce(model.bias.grad) for _ in range(8)]; update(); time.sleep({PAUSE})"
    alone = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """
    workspace.write({"train.py": training(step, alone)})
    code, output, result = measured(flags=["--steps", 20])
    assert code == 0, output
    assert result["growth"].get("host", 0) < 1024 and "memory grows" not in output


def test_warm_up_lasts_for_as_long_as_the_steps_get_quicker():
    seconds = [max(0.2 * 0.95**step, 0.02) for step in range(200)]
    settled_after = next(count for count in range(200) if settling.has_settled(seconds[:count]))
    assert 45 < settled_after < 120
    assert settling.has_settled([0.02] * 51)
