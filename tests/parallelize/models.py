"""Modules that lay themselves out, each of which is an ordinary module to the oracle."""

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.training import WIDTH, Block, Net, Task


class Dealt(L.LightningDataModule):
    """Global batches, dealt out by the sampler that Lightning would add, but unshuffled."""

    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        dataset = TensorDataset(*(torch.cat(column) for column in zip(*self.data, strict=True)))
        sampler = DistributedSampler(dataset, **self.trainer.distributed_sampler_kwargs, shuffle=False)
        return DataLoader(dataset, batch_size=len(self.data[0][0]) // sampler.num_replicas, sampler=sampler)


class Wide(Net):
    """Its blocks have sizes that FP8 takes, and its head would too."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, 32), nn.Linear(32, 16)
        self.layers = nn.ModuleList(Block(32) for _ in range(2))

    def forward(self, x):
        return super().forward(x)[:, :1]


def split_blocks(model, mesh):
    for block in model.layers:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


class TensorParallel(Task):
    def configure_model(self):
        mesh = self.device_mesh
        if not isinstance(self.model.layers[0].up.weight, DTensor):
            split_blocks(self.model, mesh[mesh.mesh_dim_names[-1]])


class SelfSharding(Task):
    """As Lightning's guide to ModelParallelStrategy has it. `options` go to `fully_shard`, `first` for block 0."""

    def __init__(self, first=None, prepare=None, optimizer=None, **options):
        super().__init__(**({"optimizer": optimizer} if optimizer else {}))
        self.options, self.first, self.prepare = options, first or {}, prepare

    def configure_model(self):
        if isinstance(self.model, FSDPModule):
            return
        if self.device_mesh["tensor_parallel"].size() > 1:
            split_blocks(self.model, self.device_mesh["tensor_parallel"])
        options = {"mesh": self.device_mesh["data_parallel"], **self.options}
        for index, block in enumerate(self.model.layers):
            fully_shard(block, **{**options, **({} if index else self.first)})
        fully_shard(self.model, **options)
        if self.prepare:
            self.prepare(self.model)


class GroupedLinear(nn.Module):
    """Names its weights as Transformer Engine's class does: from 0, whichever experts it holds."""

    def __init__(self, weights):
        super().__init__()
        for index, weight in enumerate(weights):
            self.register_parameter(f"weight{index}", nn.Parameter(weight.clone()))
        self.count = len(weights)

    def forward(self, x):
        return torch.stack([x @ getattr(self, f"weight{index}").T for index in range(self.count)])


class Mixture(nn.Module):
    """Every token visits every expert. Under expert parallelism tokens go to the experts' ranks and back."""

    def __init__(self):
        super().__init__()
        self.mix, self.experts, self.mesh = nn.Linear(WIDTH, 4), GroupedLinear(torch.randn(4, WIDTH, WIDTH) / 3), None

    def forward(self, x):
        if self.mesh is None:
            outputs = self.experts(x)
        else:
            group, mine = self.mesh.get_group(), self.mesh.get_local_rank()
            outputs = _Gather.apply(self.experts(torch.cat(list(_Gather.apply(x, group)))), group).flatten(0, 1)
            outputs = outputs[:, mine * len(x) : (mine + 1) * len(x)]
        return x + (self.mix(x).softmax(-1).T[..., None] * outputs.tanh()).sum(0)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, group):
        ctx.group, parts = group, [torch.empty_like(value) for _ in range(group.size())]
        torch.distributed.all_gather(parts, value.contiguous(), group)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()], None


def mixture_net():
    net = Net()
    net.layers = nn.ModuleList(Mixture() for _ in range(2))
    return net


class ExpertParallel(Task):
    def __init__(self, **options):
        super().__init__(mixture_net, **options)

    def configure_model(self):
        mesh = self.device_mesh["ep"]
        for layer in (layer for layer in self.model.layers if layer.mesh is None):
            mine = torch.stack(list(layer.experts.parameters())).detach().chunk(mesh.size())[mesh.get_local_rank()]
            layer.experts, layer.mesh = GroupedLinear(mine), mesh


class Stacked(nn.Module):
    """All experts in one weight."""

    def __init__(self, weights):
        super().__init__()
        self.weight = nn.Parameter(torch.stack(list(weights)).detach())

    def forward(self, x):
        return x @ (self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight).mT


class SelfShardingExperts(Task):
    def __init__(self):
        super().__init__(mixture_net)
        for layer in self.model.layers:
            layer.experts = Stacked(layer.experts.parameters())

    def configure_model(self):
        mesh = self.device_mesh
        for layer in self.model.layers:
            layer.mesh = mesh["ep"]
            layer.experts.weight = nn.Parameter(distribute_tensor(layer.experts.weight, layer.mesh, [Shard(0)]))
            fully_shard(layer.experts, mesh=mesh["dp"]).set_gradient_divide_factor(mesh.size())
            fully_shard(layer, mesh=mesh["dp"])
        fully_shard(self.model, mesh=mesh["dp"])


def stacked(weights, ranks=2):
    """The oracle's four experts as an expert-parallel run names them: each name holds one expert of every rank."""
    result = {name: value for name, value in weights.items() if ".experts." not in name}
    for owner in {name.rpartition(".")[0] for name in weights.keys() - result.keys()}:
        for index in range(4 // ranks):
            experts = [weights[f"{owner}.weight{rank * (4 // ranks) + index}"] for rank in range(ranks)]
            result[f"{owner}.weight{index}"] = torch.cat(experts)
    return result
