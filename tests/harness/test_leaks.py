"""Which growth of memory is a leak, on a side that is made up, and what counts as in use."""

import contextlib
import functools
import random

import pytest
import torch

from stepbench.measure import leaks
from stepbench.worker import memory


class Growing:
    """Steps of 20 ms, after each of which `held(steps)` bytes are in use."""

    awake = contextlib.nullcontext

    def __init__(self, held):
        self.held, self.steps, self.process = held, 3, lambda step: 1

    def steps_in(self, seconds):
        return round(seconds / 0.02)

    def call(self, method, steps=0):
        self.steps += steps
        return {"host": self.held(self.steps), "steps": self.steps, "process": self.process(self.steps)}


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        (lambda step: 100_000 * step, {"host": 100_000}),
        (lambda step: 2_000_000 * (step // 100), {"host": 20_000}),
        (lambda step: 900 * step, {"host": 900}),
        (lambda step: 100_000 * min(step, 300), {}),
        (lambda step: 5_000_000 * (step > 50), {}),
    ],
    ids=["steady", "in rare lumps", "slight", "a buffer that fills", "once"],
)
def test_growth_has_to_go_on(held, expected):
    side = Growing(held)
    before, after = side.call("memory_in_use"), side.call("take_steps", steps=200)
    assert leaks.since(side, before, after) == expected


def test_what_is_taken_between_steps_is_no_part_of_a_leak():
    side = Growing(lambda step: 2_000 * step)
    before, after = side.call("memory_in_use"), side.call("take_steps", steps=200)
    side.held = lambda step: 2_000 * step + 30_000_000  # as when its metrics load a kernel
    assert leaks.since(side, before, after) == {"host": 2_000}


def leaks_found(rng, leak):
    """In 500 trials, of a loop that holds its last batch, of up to 4 MB."""
    found = 0
    for _ in range(500):
        batch = functools.cache(lambda step: rng.randrange(4_000_000))
        side = Growing(lambda step, batch=batch: batch(step) + leak * step)
        before, after = side.call("memory_in_use"), side.call("take_steps", steps=200)
        found += leaks.since(side, before, after).get("host", 0) >= leaks.SMALLEST_LEAK
    return found


def test_batches_of_uneven_size_are_no_leak_and_hide_no_larger_one():
    rng = random.Random(0)
    assert leaks_found(rng, leak=0) <= 2  # one in 24 rises three times in a row
    assert leaks_found(rng, leak=40_000) == 500


def test_a_script_that_starts_again_has_not_given_its_leak_back():
    side = Growing(lambda step: 100_000 * (step % 606))
    side.process = lambda step: step // 606
    before, after = side.call("memory_in_use"), side.call("take_steps", steps=200)
    assert leaks.since(side, before, after) == {"host": 100_000}
    assert side.process(side.steps) == 1


@pytest.mark.parametrize(
    ("large_blocks", "large_tensors", "expected"),
    [(9_000_000, 8_000_000, 8_001_024), (0, 0, 9_001_024)],
    ids=["native", "cudaMallocAsync, which has no pools"],
)
def test_room_to_spare_in_a_cards_blocks_is_not_in_use(monkeypatch, large_blocks, large_tensors, expected):
    counters = {
        "allocated_bytes.all.current": 9_001_024,
        "active_bytes.large_pool.current": large_blocks,
        "requested_bytes.large_pool.current": large_tensors,
    }
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: counters)
    assert memory.in_use(torch.device("cuda"))["card"] == expected


@pytest.mark.gpu
def test_a_tensor_counts_the_same_in_whichever_block_it_gets():
    card = torch.device("cuda")
    before = memory.in_use(card)["card"]
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):  # which has no blocks yet
        tensor = torch.empty(20 << 20, dtype=torch.uint8, device=card)
        del tensor
        blocks = torch.cuda.memory_allocated()
        tensor = torch.empty((20 << 20) - 4096, dtype=torch.uint8, device=card)
    assert torch.cuda.memory_allocated() - blocks == 20 << 20
    assert memory.in_use(card)["card"] - before == len(tensor)
