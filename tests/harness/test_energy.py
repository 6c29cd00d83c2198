"""Energy, against a stand-in for NVML's counter."""

import math
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from stepbench.core import record
from stepbench.core.record import Result
from stepbench.host import gpu
from stepbench.measure import energy
from stepbench.report import run_table


def test_power_is_taken_between_ticks_inside_the_steps():
    idle = [(0.0, 0), (0.1, 7)]
    busy = [(0.2 + tick / 10, 40 + 69.1 * tick) for tick in range(10)]
    assert energy.mean_watts(idle + busy, start=0.15, end=1.17) == pytest.approx(691)


@pytest.mark.parametrize("ticks", [[], [(0.5, 1)], [(0.5, 1), (0.6, 70)]])
def test_too_few_ticks_give_no_figure(ticks):
    assert energy.mean_watts(ticks, start=0, end=1) is None


def side_on_a_card():
    def time_steps(method, *, lead_in, at_least, drain):
        time.sleep((lead_in + at_least) * 0.05)
        return {"seconds": [0.05] * at_least}

    return SimpleNamespace(
        result=Result("toy", seconds=[0.05] * 6, device={"type": "cuda", "uuid": "GPU-1"}),
        worker=SimpleNamespace(last_step=math.inf),
        steps_in=lambda seconds: round(seconds / 0.05),
        has_helpers=False,
        uses_card=True,
        awake=nullcontext,
        call=time_steps,
    )


def test_a_card_at_its_limit_is_said_to_be(monkeypatch):
    monkeypatch.setattr(gpu, "joules_used", lambda uuid: 691 * math.floor(10 * time.monotonic()) / 10)
    monkeypatch.setattr(gpu, "watts_allowed", lambda uuid: 700)
    live = side_on_a_card()
    energy.measure(live)
    assert record.encode(live.result)["joules"] == pytest.approx(691 * 0.05, rel=0.2)
    live.result.watts = 691
    assert run_table.extras(live.result) == ["34.6 J at 691 W", "the card is at its power limit of 700 W"]


def test_a_card_with_no_counter_has_null_joules(monkeypatch):
    monkeypatch.setattr(gpu, "joules_used", lambda uuid: None)
    live = side_on_a_card()
    energy.measure(live)
    assert record.encode(live.result)["joules"] is None


def test_a_step_that_leaves_the_card_idle_is_not_charged_its_power(monkeypatch):
    monkeypatch.setattr(gpu, "joules_used", lambda uuid: 70 * time.monotonic())
    live = side_on_a_card()
    live.uses_card = False
    energy.measure(live)
    assert live.result.watts is None
