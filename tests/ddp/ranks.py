"""Runs small experiments on real ranks and saves their findings. It forks, to import torch once."""

import json
import multiprocessing
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed as dist

import stepbench
from models.detector import synthetic
from models.detector.data.batch import Target
from models.runtime.captured import CapturedTrainer
from models.runtime.exchange import _Bucket
from stepbench.core import options
from stepbench.ddp.balance import Share
from stepbench.ddp.joining import as_own_host, join, loopback
from stepbench.ddp.replica import Replica
from suites import detector, leire, micropllm
from tests.micropllm.simulated_graphs import simulate_graphs

CPU = torch.device("cpu")
SPLITS = {2: [Share(3, 1), Share(1, 4)], 3: [Share(4, 3), Share(4, 2, last_micro_batch=1), Share(3, 1)]}
HOMES = {}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


def language_model(variant, device, micro_batch, accum, given=None, **placed):
    """`gather` is Leire, and the other variants are MicroPLLM's."""
    suite = leire if variant == "gather" else micropllm
    size = "smoke" if device == CPU else "small"
    given = {"micro_batch": str(micro_batch), "accum": str(accum), "vocab_size": "256", **(given or {})}
    if device != CPU:
        given["context"] = "256"  # the shortest that the GPU kernels take
    if suite is leire:
        given.setdefault("precision", "fp32")  # in which the same tokens are routed
    chosen = options.resolve(suite.train.options, size, given)
    ctx = stepbench.Context(device=device, options=chosen, size=size, variant=variant, **placed)
    torch.manual_seed(0)
    return ctx, suite.train(ctx)


def noting_homes(bucket, gather=_Bucket.gather):
    """A replay leaves each `grad` None, and fills the memory that it had when it was recorded."""
    gathered = gather(bucket)
    HOMES.update({parameter: parameter.grad for parameter in bucket.parameters})
    return gathered


def spying(step, gradients):
    """The step, which also keeps the gradient that each update is given."""
    parts = step.parallel
    trained = [parameter for parameter in parts.module.parameters() if parameter.requires_grad]

    def update():
        gradients.append(flat(parameter.grad for parameter in trained))
        parts.update()

    def join(exchange, share):
        def spy(bucket, last):
            exchange(bucket, last)
            if last:
                gradients.append(flat(HOMES.get(parameter, parameter.grad) for parameter in trained))

        parts.join(spy, share)
        gradients.clear()  # what the ranks agree on as they join is no step

    return replace(step, parallel=replace(parts, update=update, join=parts.join and join))


def joined_batch(variant, device, rank, world, given=None, **sending):
    """Three steps on unequal ranks, against the reference in one process with one micro-batch."""
    shares = tuple(share.samples for share in SPLITS[world])
    ours, theirs = [], []
    size, accum, last = SPLITS[world][rank]
    given = {"last_micro_batch": str(last), **(given or {})}
    ctx, step = language_model(variant, device, size, accum, given, rank=rank, shares=shares)
    replica = Replica(spying(step, ours), ctx, **sending)
    plain = "gather" if variant == "gather" else "reference"
    single = spying(language_model(plain, device, sum(shares), 1)[1], theirs).parallel
    losses, exchanges = [], []
    for _ in range(3):
        loss = replica.step()
        exchanges.append(len(replica.exchange_seconds(replica.stamps)))
        dist.all_reduce(loss)
        losses.append([loss.item(), single.accumulate(single.module, 1.0).item()])
        single.update()
        # AdamW moves the weights too little to show a step that still uses the old ones.
        with torch.no_grad():
            for parameter in (*step.parallel.module.parameters(), *single.module.parameters()):
                parameter.mul_(1.25)
    errors = [distance(a, b) for a, b in zip(ours, theirs, strict=True)]
    found = {"errors": errors, "losses": losses, "exchanges": exchanges, "check": replica.check()}
    return found | {"sent": replica.sent_bytes, "all_reduce": replica.time_all_reduce()}


def overflow(variant, device, rank, world):
    """In the second of three steps in fp16, the last rank's gradient alone is infinite."""
    ctx, step = language_model(variant, device, 2, 1, {"precision": "fp16"}, rank=rank, shares=(2,) * world)
    moved, parts = [], step.parallel

    def is_due():
        return len(moved) == 1 and rank == world - 1

    def accumulate(module, weight):
        return parts.accumulate(module, 1e30 if is_due() else weight)

    def join(exchange, share):
        parts.join(lambda bucket, last: exchange(bucket.add_(torch.inf if is_due() else 0), last), share)

    changed = replace(parts, accumulate=accumulate, join=parts.join and join)
    replica = Replica(replace(step, parallel=changed), ctx)
    for _ in range(3):
        before = flat(parts.module.parameters())
        replica.step()
        moved.append(not flat(parts.module.parameters()).equal(before))
    return {"moved": moved, "check": replica.check()}


def refusal(variant, given):
    ctx, step = language_model(variant, CPU, 1, 1, given)
    try:
        Replica(step, ctx)
    except stepbench.BadInput as error:
        return str(error)
    return None


def boxless_rank(variant, device, rank, world):
    """Rank 0 has three images and no box. DDP's usual mean of the ranks' gradients is the yardstick."""
    if rank == 0:
        empty = Target(torch.zeros(0, dtype=torch.long), torch.zeros(0, 4))
        synthetic.targets = lambda images, generator: [empty] * images
    shares = (3, 2, 4)[:world]
    given = {"batch_size": str(shares[rank]), "precision": "fp32", "allow_tf32": "false"}
    chosen = options.resolve(detector.train.options, "smoke", given)
    ctx = stepbench.Context(device=device, options=chosen, variant=variant, rank=rank, shares=shares)
    ours, unwrapped = [], detector.train(replace(ctx, shares=(1,))).parallel
    unwrapped.accumulate(unwrapped.module, 1.0)
    mean = flat(p.grad for p in unwrapped.module.parameters() if p.requires_grad) / world
    dist.all_reduce(mean)
    replica = Replica(spying(detector.train(ctx), ours), ctx)
    losses = [replica.step().item() for _ in range(2)]
    found = {"error": distance(ours[0], mean), "losses": losses, "check": replica.check()}
    return found | {"exchanges": len(replica.exchange_seconds(replica.stamps))}


def toy(rank, fault):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.randn(8, 4) + (0 if fault == "bypass on the same data" else rank)

    def accumulate(module, weight):
        loss = (model if fault.startswith("bypass") else module)(x).square().mean() * weight
        loss.backward()
        return loss

    def update():
        optimiser.step()
        optimiser.zero_grad()

    step = stepbench.Step(run=print, items=8, parallel=stepbench.Parallel(model, accumulate, update))
    replica = Replica(step, stepbench.Context(device=CPU, options=None, rank=rank))
    replica.step()
    last = model[1].bias.data
    if rank == 1 and fault == "one bit":
        last.copy_(last.nextafter(last + 1))
    if rank == 1 and fault == "nan":
        last.fill_(torch.nan)
    return {"check": replica.check(), "draw": torch.rand(()).item()}


def experiments(device, rank, world):
    variants = ("reference", "tuned", "gather")
    found = {variant: joined_batch(variant, device, rank, world) for variant in variants}
    found["bf16 gradients"] = joined_batch("tuned", device, rank, world, bf16_gradients=True)
    found["overflow"] = [overflow(variant, device, rank, world) for variant in variants]
    if world == 2 or device != CPU:
        found["detector"] = [boxless_rank(variant, device, rank, world) for variant in variants[:2]]
    if device != CPU:
        if torch.cuda.get_device_capability(device)[0] == 9:
            given = {"kernels": ("hopper", "portable", "plain")[rank]}
            found["mixed paths"] = joined_batch("tuned", device, rank, world, given)
        return found
    with pytest.MonkeyPatch.context() as patch:
        simulate_graphs(patch)
        patch.setattr(CapturedTrainer, "_graphs", property(lambda _: True, lambda *_: None), raising=False)
        found["replayed"] = joined_batch("tuned", device, rank, world)
    found["mixed precisions"] = refusal("reference", {"precision": "fp32" if rank else "fp16"})
    found["mixed buckets"] = refusal("reference" if rank else "tuned", {})
    faults = ("none", "bypass", "bypass on the same data", "one bit", "nan")
    return found | {fault: toy(rank, fault) for fault in faults}


def one_rank(device, backend, rank, world, folder):
    os.environ.update(as_own_host(rank))
    store = dist.FileStore(str(folder / f"store-{world}"), world)
    join(store, rank, world, device, backend)
    (folder / f"{world}-{rank}.json").write_text(json.dumps(experiments(device, rank, world)))
    dist.destroy_process_group()


def main(folder, device, backend, *worlds):
    os.environ.update(loopback())
    _Bucket.gather = noting_homes
    fork = multiprocessing.get_context("fork").Process
    for world in map(int, worlds):
        processes = [fork(target=one_rank, args=(device, backend, n, world, folder)) for n in range(world)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), torch.device(sys.argv[2]), *sys.argv[3:])
