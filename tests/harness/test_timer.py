"""The timer, on clocks that the tests move themselves, and against the wall clock on a GPU."""

import random
import time
from types import SimpleNamespace

import pytest
import torch

from stepbench.core import stalls
from stepbench.errors import BadInput, StepError
from stepbench.worker import outputs, stretch, timer
from stepbench.worker.stepping import drive, plain_step
from stepbench.worker.stretch import Length, Stretch

CPU, CARD = torch.device("cpu"), torch.device("cuda")


def timing(run, device, steps_before, pace, length):
    return drive(Stretch(plain_step, device, steps_before, pace).time(length), run)


class Machine:
    """A host, and a card that works through what it is given in order."""

    def __init__(self, monkeypatch):
        self.now = self.card_is_free_at = self.side_stream_is_free_at = 0.0
        self.waits = 0
        machine = self

        class Event:
            def __init__(self, enable_timing):
                self.at = None

            def record(self, stream):
                self.at = max(machine.now, machine.card_is_free_at)

            def query(self):
                return machine.now >= self.at

            def synchronize(self):
                machine.now = max(machine.now, self.at)

            def elapsed_time(self, later):
                return 1000 * (later.at - self.at)

        self.cuda = SimpleNamespace(
            Event=Event, synchronize=self.synchronize, current_stream=object, is_initialized=lambda: False
        )
        monkeypatch.setattr(timer, "torch", SimpleNamespace(cuda=self.cuda))
        clocks = SimpleNamespace(perf_counter=self.clock, monotonic=self.clock, thread_time=self.clock)
        monkeypatch.setattr(timer, "time", clocks)
        monkeypatch.setattr(stretch, "time", clocks)

    def clock(self):
        return self.now

    def synchronize(self):
        self.waits += 1
        self.now = max(self.now, self.card_is_free_at, self.side_stream_is_free_at)

    def step(self, host, card=0.0):
        self.now += host
        self.card_is_free_at = max(self.now, self.card_is_free_at) + card


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.mark.parametrize(("host", "card"), [(0.002, 0.02), (0.01, 0.02), (0.03, 0.02)])
def test_a_step_takes_as_long_as_the_slower_of_host_and_card(machine, host, card):
    timed = timing(lambda: machine.step(host, card), CARD, 0, 0.02, Length(10, lead_in=1))
    assert timed["seconds"] == pytest.approx([max(host, card)] * 10)
    assert (timed["first_step"], machine.waits) == (2, 2)


def test_a_sync_in_the_step_costs_the_overlap(machine):
    def step():
        machine.step(0.01, 0.02)
        machine.synchronize()

    assert timing(step, CARD, 0, 0.03, Length(5, lead_in=1))["seconds"] == pytest.approx([0.03] * 5)


def test_checking_losses_adds_little_to_a_step_that_waits_on_the_host(machine, monkeypatch):
    monkeypatch.setattr(outputs, "small_copy", lambda loss: machine.step(135e-6))  # as beside an H100
    timed = timing(lambda: machine.step(0.0134), CARD, 0, 0.0134, Length(200))
    assert 0.0134 < sum(timed["seconds"]) / 200 < 0.0134 * 1.002


def test_a_card_that_is_slow_to_wake_does_not_lengthen_the_stretch(machine, monkeypatch):
    monkeypatch.setattr(machine.cuda, "synchronize", lambda: machine.step(0, card=1e-4))
    timed = timing(lambda: machine.step(0.6), CARD, 0, 0.6, Length(2, 100, seconds=0.75))
    assert len(timed["seconds"]) == 2


def test_a_host_that_runs_far_ahead_still_stops_on_time(machine):
    timed = timing(lambda: machine.step(1e-5, 0.05), CARD, 0, 0.05, Length(6, 5000, 3, lead_in=2))
    assert len(timed["seconds"]) == pytest.approx(60, abs=2)


def test_work_on_a_stream_that_nothing_waits_for_is_counted(machine):
    def step():
        machine.step(0.001)
        machine.side_stream_is_free_at += 0.02

    assert timing(step, CARD, 0, 0.02, Length(8, lead_in=2))["seconds"] == pytest.approx([0.02] * 8)


@pytest.mark.parametrize("read", [0.01, 0.021, 0.035])
def test_the_lead_in_uses_up_what_a_loader_prefetched(machine, read):
    ready_at = [0.0] * 16

    def step():
        machine.now = max(machine.now, ready_at.pop(0))
        ready_at.append(max(machine.now, ready_at[-1]) + read)
        machine.step(0.02)

    running = Stretch(plain_step, CPU, 0, 0.02)
    drive(running.drain(SimpleNamespace(ready=lambda: sum(at <= machine.now for at in ready_at))), step)
    assert sum(drive(running.time(Length(100)), step)["seconds"]) / 100 == pytest.approx(
        max(read, 0.02), rel=0.002
    )


def test_a_loss_that_is_overwritten_in_place_is_still_seen_to_diverge():
    loss, values = torch.zeros(()), iter([1.0, float("nan"), 1.0, 1.0])
    with pytest.raises(StepError, match="step 12 returned nan"):
        timing(lambda: loss.fill_(next(values)), CPU, 10, 0.02, Length(4))


def test_a_generator_is_no_step():
    def run():
        yield 1

    with pytest.raises(BadInput, match="generator"):
        timing(run, CPU, 0, 0.02, Length(1))


def noisy(rng, count, period=None, extra=0.0, phase=0):
    return [
        0.02 * rng.lognormvariate(0, 0.05) + extra * (period is not None and step % period == phase)
        for step in range(count)
    ]


@pytest.mark.parametrize(("period", "extra", "count"), [(2, 0.03, 40), (25, 0.18, 220), (200, 0.4, 440)])
def test_a_period_is_found_and_whole_ones_give_the_true_mean(period, extra, count):
    rng = random.Random(period)
    for phase in rng.sample(range(period), 2):
        seconds = noisy(rng, count, period, extra, phase)
        found = stalls.find_period(seconds)
        assert (found.steps, found.extra_seconds) == (period, pytest.approx(extra, rel=0.1))
        whole = stalls.whole_periods(seconds, period)
        assert sum(whole) / len(whole) == pytest.approx(0.02 + extra / period, rel=0.02)
    assert str(stalls.Period(25, 0.18)) == "every 25th step takes 180 ms more"


def test_hiccups_seldom_pass_for_a_period_and_do_not_hide_one():
    rng = random.Random(0)

    def with_hiccups(seconds, count):
        for step in rng.sample(range(len(seconds)), count):
            seconds[step] += rng.expovariate(1 / 0.03)
        return seconds

    assert sum(bool(stalls.find_period(with_hiccups(noisy(rng, 220), 4))) for _ in range(300)) <= 3
    assert stalls.find_period(with_hiccups(noisy(rng, 220, 25, 0.18), 3)).steps == 25


@pytest.mark.gpu
def test_on_a_real_card_the_host_runs_ahead():
    matrix = torch.randn(8192, 8192, device=CARD, dtype=torch.bfloat16)
    idle_at_start = []

    def step():
        idle_at_start.append(torch.cuda.current_stream().query())
        for _ in range(12):
            product = matrix @ matrix
        return product[0, 0]

    step()
    start = time.perf_counter()
    timed = timing(step, CARD, 0, 0.02, Length(20, lead_in=1))
    assert not any(idle_at_start[2:])
    assert 20 * 12 * 2 * 8192**3 / 5e15 < sum(timed["seconds"]) < time.perf_counter() - start
