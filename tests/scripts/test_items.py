"""How many items a step of a script has."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepbench.worker.script import batches, inputs

IDS = torch.zeros(2, 5, dtype=torch.long)


class Graphs(SimpleNamespace):
    num_graphs = 8


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ((torch.zeros(3, 7, dtype=torch.long),), (3, 21)),
        (({"labels": torch.zeros(2), "input_ids": IDS},), (2, 10)),
        (([torch.zeros(3, 8, 8), torch.zeros(3, 9, 8)],), (2, 0)),
        ((torch.tensor(1.0), torch.zeros(4, 3, 8, 8)), (4, 0)),
        (({"boxes": torch.zeros(17, 4), "frames": torch.zeros(4, 3, 8, 8)},), (4, 0)),
        (({"batch_idx": torch.zeros(17), "img": torch.zeros(4, 1, 8, 8)},), (4, 0)),
        ((Graphs(x=torch.zeros(96, 5)),), (8, 0)),
        ((SimpleNamespace(tensors=torch.zeros(4, 3, 8, 8), mask=None),), (4, 0)),
        ((nn.Linear(3, 3), IDS), (2, 10)),
    ],
)
def test_the_batch_is_found_among_a_models_arguments(arguments, size):
    assert inputs.find_batch(arguments).size == size


def test_no_count_is_guessed_for_what_may_be_one_sample():
    assert inputs.find_batch((torch.zeros(4),)) is None
    found = []
    torch.vmap(lambda sample: found.append(inputs.find_batch((sample[None],))) or sample)(torch.zeros(8, 4))
    assert found == [None]


def test_padded_batches_are_counted_in_samples():
    assert batches.items_a_step([(4, 40), (4, 52)]) == batches.Items(4, "sample", varies=False)
    assert batches.items_a_step([(4, 40), (4, 40)]) == batches.Items(40, "tok", varies=False)


def checkpointed(model, batch, backward):
    backward(checkpoint(lambda batch: model(batch * 2).relu(), batch, use_reentrant=False))


def checkpointed_the_old_way(model, batch, backward):
    backward(checkpoint(model, batch.requires_grad_(), use_reentrant=True))


def again_with_other_weights(model, batch, backward):
    for _ in range(3):
        backward(model(batch.view(8, 4)))
        with torch.no_grad():
            model.weight += 1


def twice_for_one_loss(model, batch, backward):
    backward(model(batch) - model(batch))


def on_its_own_output(model, batch, backward):
    backward(model(model(model(batch))))


def in_two_halves(model, batch, backward):
    backward(sum(model(half) for half in batch.chunk(2)))


def through_one_buffer(model, batch, backward):
    buffer = torch.empty(4, 4)
    for half in batch.chunk(2):
        backward(model(buffer.copy_(half)))
        with torch.no_grad():
            model.weight.clamp_(-1, 1)


def as_a_synthetic_micro_batch(model, batch, backward):
    half = batch[:4]
    for _ in range(2):
        backward(model(half))


def after_a_weight_outside_the_model(model, batch, backward):
    scale = torch.ones(4, requires_grad=True)
    for half in batch.chunk(2):
        backward(model(half * scale))


@pytest.mark.parametrize(
    "step",
    [
        checkpointed,
        checkpointed_the_old_way,
        again_with_other_weights,
        twice_for_one_loss,
        on_its_own_output,
        in_two_halves,
        through_one_buffer,
        as_a_synthetic_micro_batch,
        after_a_weight_outside_the_model,
    ],
)
def test_eight_samples_are_eight_however_the_model_goes_over_them(step):
    model = nn.Linear(4, 4)
    counting = batches.Batches(lambda: model.weight._version)

    def backward(output):
        output.sum().backward()
        counting.after_backward()

    counting.begin()
    try:
        step(model, torch.randn(8, 4), backward)
    finally:
        size = counting.end()
    assert size == (8, 0)
