"""A tensor-parallel group trains on one batch and keeps one copy of each whole weight, or stops before an update."""

import threading

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_mixedprec.strategy.tensor_groups import _checksum
from tests.ranks import rank
from tests.training import Block, Net, Task, assert_close, batches, make_trainer, plain_loop, weights

ROWS = list(zip(*batches(1, size=16)[0], strict=True))
SPLIT = {"tensor_parallel_size": 2}


class Split(Task):
    plan = {}

    def configure_model(self):
        for block in self.model.layers:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), **self.plan}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)


class Stream(IterableDataset):
    def __init__(self, rank, num_replicas):
        self.rows = ROWS[rank::num_replicas]

    def __iter__(self):
        return iter(self.rows)


def augmented(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x * (1 + rank()), y


def trained(make_loader, make=Split):
    module, trainer = make(), make_trainer(strategy=SPLIT)
    module.train_dataloader = lambda: make_loader(trainer.strategy.distributed_sampler_kwargs)
    try:
        trainer.fit(module)
    except RuntimeError as error:
        assert trainer.global_step == 0
        return str(error)
    return weights(module)


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda group: DataLoader(
            ROWS, 4, sampler=DistributedSampler(ROWS, shuffle=False, **group), collate_fn=augmented
        ),
        lambda group: DataLoader(Stream(**group), 4),
    ],
    ids=["augmented by each rank", "a stream split as advised"],
)
def test_the_group_trains_on_its_first_ranks_batches(ranks, make_loader):
    assert_close(ranks(2, trained, make_loader), plain_loop(Task, list(DataLoader(ROWS, 4))))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda group: DataLoader(Stream(rank(), 2), 4),
        lambda group: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS)),
    ],
    ids=["a stream", "a sampler"],
)
def test_different_samples_stop_the_run(ranks, make_loader):
    assert all("got different batches" in said for said in ranks(2, trained, make_loader))


class Held:
    def __init__(self, value):
        self.value, self.itself, self.lock, self.function = value, self, threading.Lock(), lambda: None


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "form",
    [
        Held,
        lambda x: x.as_subclass(Marked),
        lambda x: {"same": torch.ones(2), "data": x.tolist()},
        lambda x: {str(value) for value in x.tolist()},
        lambda x: x.numpy(),
        lambda x: x.to_sparse(),
        lambda x: x[0].bfloat16(),
    ],
)
def test_a_batch_is_compared_in_any_form(form):
    one, same, other = (_checksum(form(torch.tensor([value, 2.0]))) for value in (1.0, 1.0, 3.0))
    assert one == same != other


class Heads(Block):
    """As attention with a norm for each head, of which a rank has only some."""

    def __init__(self):
        super().__init__()
        self.head_norm = nn.RMSNorm(4)

    def forward(self, x):
        return x + self.down(self.head_norm(self.up(x).view(len(x), -1, 4)).flatten(1))


def with_heads():
    net = Net()
    net.layers = nn.ModuleList([Heads(), Heads()])
    return net


@pytest.mark.parametrize("as_advised", [False, True])
def test_a_whole_weight_that_sees_only_some_heads(ranks, as_advised):
    def make():
        module = Split(with_heads)
        module.plan = {"head_norm": SequenceParallel(sequence_dim=1, use_local_output=True)} if as_advised else {}
        return module

    data = list(DataLoader(ROWS, 4))
    results = ranks(2, trained, lambda group: DataLoader(Stream(**group), 4), make)
    if as_advised:
        assert_close(results, plain_loop(lambda: Task(with_heads), data))
    else:
        assert all("model.layers.0.head_norm.weight, model.layers.1.head_norm.weight." in said for said in results)
