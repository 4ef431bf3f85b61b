"""Tensors in host memory beside a mesh of GPUs, as under offload and in every load."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from lightning_mixedprec import full_precision
from lightning_mixedprec.checkpoint.errors import checkpoint_ranks
from lightning_mixedprec.checkpoint.format import full, sharded
from lightning_mixedprec.checkpoint.storage.memory import Staging
from lightning_mixedprec.core.dtensors import laid_out_as, like, local
from tests.device import CUDA, DEVICE, lag
from tests.training import Task, assert_close, batches, loader, plain_loop, sharded_trainer, weights


class Tempered(Task):
    """The scalar comes first, and stays on the device when the shards are offloaded."""

    def __init__(self, tensor_lr):
        super().__init__()
        self.temperature, self.tensor_lr = nn.Parameter(torch.ones(())), tensor_lr

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x) * self.temperature, y)

    def configure_optimizers(self):
        lr = torch.tensor(0.05, device=DEVICE) if self.tensor_lr else 0.05
        optimizer = torch.optim.AdamW(self.parameters(), lr=lr, eps=1.0, fused=True)
        optimizer.register_step_pre_hook(lambda *_: lag())
        return optimizer


def _train_offloaded(tensor_lr):
    module = Tempered(tensor_lr)
    trainer = sharded_trainer(strategy={"cpu_offload": True}, gradient_clip_val=0.1)
    trainer.fit(module, loader(batches(4)))
    assert not tensor_lr or trainer.optimizers[0].param_groups[0]["lr"].device.type == DEVICE
    return weights(module)


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_a_fused_optimizer_under_offload_reads_no_scalar_before_it_has_arrived(pool, tensor_lr):
    expected = plain_loop(lambda: Tempered(tensor_lr), batches(4), clip=0.1)
    assert_close(pool.run(_train_offloaded, tensor_lr), expected)


def _lay_out_on_the_host():
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for shape, placement in [((5, 3), Shard(0)), ((1, 4), Shard(0)), ((2, 3), Shard(1)), ((3, 2), Replicate())]:
        value = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        reference = distribute_tensor(value, mesh, [placement]).cpu()
        # On a CPU the mesh claims a device that is not there, so that any trip to it raises.
        mesh._device_type = "cuda"
        if CUDA:
            torch.cuda.set_sync_debug_mode("error")
        try:
            part = local(reference).double()
            wrapped, cut = like(reference, part), laid_out_as(reference, value)
        finally:
            mesh._device_type = DEVICE
            if CUDA:
                torch.cuda.set_sync_debug_mode("default")
        assert local(wrapped).data_ptr() == part.data_ptr() and wrapped.dtype == torch.float64
        assert (cut.shape, cut.placements, cut.device) == (value.shape, reference.placements, value.device)
        assert torch.equal(local(cut), local(reference))
        assert local(cut).untyped_storage().nbytes() == local(cut).nbytes  # so it keeps no whole tensor alive


def test_host_tensors_are_laid_out_with_no_trip_through_the_device(pool):
    pool.run(_lay_out_on_the_host)


@pytest.mark.gpu_only
@pytest.mark.parametrize("kind", [sharded.Snapshot, full.Snapshot])
def test_a_background_save_has_its_pinned_copies_when_training_goes_on(kind):
    staging, weight = Staging(), torch.zeros(1 << 16, device=DEVICE)
    for value in (1, 2):  # the second time no allocation waits for the GPU
        lag()
        snapshot = kind.take({"state_dict": {"weight": weight.fill_(value)}}, checkpoint_ranks(), staging)
        if kind is full.Snapshot:
            copy = snapshot.checkpoint["state_dict"]["weight"]
        else:
            (copy,) = (piece.values for piece in snapshot.pieces.values())
        assert (copy == value).all() and copy.is_pinned()


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
@pytest.mark.parametrize("device_type", ["mps", "xpu"])
def test_full_precision_switches_off_the_autocast_of_any_device(device_type):
    torch.set_autocast_enabled(device_type, True)
    try:
        with full_precision():
            assert not torch.is_autocast_enabled(device_type)
        assert torch.is_autocast_enabled(device_type)
    finally:
        torch.set_autocast_enabled(device_type, False)
