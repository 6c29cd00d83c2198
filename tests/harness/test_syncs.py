"""A CPU counts the syncs that a GPU has, and no others."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from stepbench.measure import sync_rates
from stepbench.worker import releases, syncs
from stepbench.worker.stepping import drive, plain_step

ROOT = Path(__file__).resolve().parents[2]
ONE_SYNC = [
    "x[0].item()",
    "bool(x[0])",
    "float(x[0])",
    "f'{x[0]:.1f}'",
    "x.tolist()",
    "x.nonzero()",
    "x[x > 1]",
    "torch.where(x > 1)",
    "x.masked_select(x > 1)",
    "x.cpu().numpy().tolist()",
    "(x.to('cpu')[0] + 1).item()",
    "torch.equal(x, x + 1)",
    "torch.ones(1, device=x.device).item()",
    "(torch.tensor(2.0) * x[0]).item()",
    "torch.ones(2).to(x.device, non_blocking=True).sum().item()",
    "next(iter(loader))[0].to(x.device, non_blocking=True).sum().item()",
]
NO_SYNC = [
    "x.to(x.device) * 2",
    "F.one_hot(x.long(), 9)",
    "torch._assert_async(x[1])",
    "torch._assert_async(x[1], 'it is zero')",
    "x.std() + x.var()",
    "x.clone().requires_grad_().max().backward()",
    "optimizer.step()",
    "[data[i : i + 8] for i in torch.randint(90, (16,))]",
    "torch.from_numpy(data).max().item()",
    "torch.randperm(5).tolist()",
    "torch.zeros(1).item()",
    "bool(torch.rand(1) < 0.5)",
    "list(loader)",
    "next(iter(loader))[0].max().item()",
]


class Labels(torch.utils.data.Dataset):
    labels = torch.arange(8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.zeros(2), int(self.labels[index])


def counted(step, device="cpu", steps=1, compiled=False, has_model=True):
    work = syncs.by_step(
        plain_step, steps, torch.device(device), ROOT, compiled=compiled, has_model=has_model
    )
    return drive(work, step)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "cpu, the way of torch 2.8"])
def device(request, monkeypatch):
    if "2.8" in request.param:
        monkeypatch.setattr(releases, "_RELEASE", (2, 8))
    return request.param.partition(",")[0]


@pytest.mark.parametrize("code", ONE_SYNC + NO_SYNC)
def test_each_call_counts_as_on_a_gpu(device, code):
    weight = torch.ones(2, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    names = {
        "x": torch.arange(4.0, device=device),
        "torch": torch,
        "F": torch.nn.functional,
        "optimizer": torch.optim.AdamW([weight]),
        "data": np.arange(100),
        "loader": torch.utils.data.DataLoader(Labels(), 4, shuffle=True),
    }
    found = counted(lambda: eval(code, names), device)
    assert list(found.values()) == ([[1]] if code in ONE_SYNC else [])
    assert all(site.startswith("tests/harness/test_syncs.py:") for site in found)


def test_with_no_model_to_go_by_only_whole_numbers_are_taken_for_the_hosts():
    assert len(counted(lambda: torch.ones(1).item(), has_model=False)) == 1
    assert not counted(lambda: torch.randperm(5).tolist(), has_model=False)


def test_around_compiled_code_host_tensors_are_left_out_and_nothing_recompiles():
    compiles = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: compiles.append(graph) or graph)
    x = torch.ones(2)

    def step():
        torch.randperm(5).tolist()
        return double(x).sum().item()

    step()
    assert list(counted(step, compiled=True).values()) == [[1]]
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("main_computes", "thread_trains", "expected"), [(False, False, 1), (True, True, 1), (True, False, 0)]
)
def test_another_thread_counts_unless_it_is_a_loaders(main_computes, thread_trains, expected):
    weight = torch.ones(2, requires_grad=True)

    def work():
        loss = weight.sum()
        loss.item()
        if thread_trains:
            loss.backward()

    def step():
        if main_computes:
            weight.sum()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    assert sum(map(sum, counted(step).values())) == expected


@pytest.mark.parametrize("period", [1, 2, 7, 10, 25])
def test_a_rate_does_not_depend_on_the_phase(period):
    for phase in range(period):
        counts = [3 * (step % period == phase) for step in range(60)]
        assert sync_rates.rate(counts) == pytest.approx(3 / period)


def test_a_burst_is_no_rate_of_its_own():
    assert sync_rates.rate([1, 0, 1] + [0] * 37) == 2 / 40
