"""The sampler on a simulated clock, where each phase's share of a step is known."""

from types import SimpleNamespace

import pytest

from stepbench.worker import sampling


@pytest.mark.parametrize("step", [0.0005, 0.001, 0.002, 0.0137])
def test_a_step_as_long_as_the_samplers_period_gets_its_true_shares(step, monkeypatch):
    now = step / 8

    def wait(seconds):
        nonlocal now
        now += seconds
        return now > 5

    def place():
        return "forward" if now % step < step / 4 else "backward", ""

    sampler = sampling.Sampler(checkout=None, place=place)
    monkeypatch.setattr(sampling, "time", SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(sampler._done, "wait", wait)
    sampler._sample(thread=0)
    shares = {stack.phase: stack.share for stack in sampler.samples(step).stacks}
    assert shares == pytest.approx({"forward": 0.25, "backward": 0.75}, abs=0.03)
