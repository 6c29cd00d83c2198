"""Several ranks as one benchmark, on real gloo ranks."""

import pytest

SUITE = """
    import itertools, os, time
    import torch
    import stepbench
    from stepbench.ddp.team import together

    class Unreadable(torch.Tensor):
        def item(self):
            raise AssertionError("a helper read its loss")

    def rank(ctx):
        fault = ctx.variant if ctx.rank == len(ctx.shares) - 1 else None
        if fault == "set_up_raises":
            raise ValueError("no shard")
        model, steps = torch.nn.Linear(1, 1), itertools.count()

        def accumulate(module, weight):
            if next(steps) == 2:
                if fault == "raises":
                    raise ValueError("bad batch")
                if fault == "exits":
                    os._exit(7)
                if ctx.variant == f"{ctx.rank}_hangs":
                    time.sleep(3600)
                if ctx.variant == "first_raises" and ctx.rank == 0:
                    raise RuntimeError("its own fault")
            loss = (0 * module(torch.ones(1)).sum() + 10 * (1 + ctx.rank)) * weight
            loss.backward()
            return loss.detach().as_subclass(Unreadable) if ctx.rank else loss

        parallel = stepbench.Parallel(model, accumulate, model.zero_grad)
        return stepbench.Step(run=print, items=1, parallel=parallel)

    def declared(fault, ranks, **limits):
        # Each on its own, as a variant that fails beside others is run again.
        declare = stepbench.benchmark(name=f"with_{fault}", variants=[fault])
        return declare(lambda ctx: together(rank, ctx, (1,) * ranks, **limits))

    fine = declared("fine", 2)
    raises = declared("raises", 3)
    exits = declared("exits", 2)
    set_up_raises = declared("set_up_raises", 2)
    first_raises = declared("first_raises", 2)
    middle_hangs = declared("1_hangs", 3, timeout=2)
    first_hangs = declared("0_hangs", 2, timeout=2)
"""


@pytest.fixture(scope="module")
def results(shared_workspace):
    shared_workspace.write({"suites/toy.py": SUITE})
    _, _, found = shared_workspace.record("run", "--device", "cpu", "--steps", 6, "--timeout", 120)
    shared_workspace.wait_for(lambda: not shared_workspace.processes(), 20)
    return {name.rpartition("/")[2]: result for name, result in found.items()}


def test_the_ranks_losses_are_summed_and_no_helper_reads_its_own(results):
    fine = results["fine"]
    assert (fine["status"], fine["reason"]) == ("ok", None)
    assert set(fine["outputs"]) == {15}


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("raises", "rank 2, in step 3: ValueError: bad batch"),
        ("exits", "rank 1, in step 3: the worker exited with code 7"),
        ("set_up_raises", "rank 1, setting up: ValueError: no shard"),
        ("first_raises", "RuntimeError: its own fault"),
    ],
)
def test_a_rank_that_fails_ends_the_step_with_its_own_error(results, variant, reason):
    assert results[variant]["reason"].startswith(reason)


@pytest.mark.parametrize("rank", [1, 0])
def test_a_rank_that_hangs_is_named_and_not_those_that_wait_for_it(results, rank):
    assert results[f"{rank}_hangs"]["reason"].startswith(f"rank {rank} hung in step 3: no progress for ")
