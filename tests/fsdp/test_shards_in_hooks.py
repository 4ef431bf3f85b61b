"""Hook code that was written for whole tensors, run on shards, against the same code on one device."""

import io

import pytest
import torch
from torch import nn

from tests.device import DEVICE
from tests.ranks import rank
from tests.training import Task, assert_close, batches, loader, make_trainer, weights


def set_item(layer):
    layer.bias.data[5] = 1
    layer.weight.data[2:12:3, 1] = torch.arange(4.0, device=DEVICE)


def keep_a_view_across_an_edit(layer):
    row = layer.weight.data[9]
    layer.weight.data.mul_(2)
    row.zero_()


def add_to_a_slice(layer):
    layer.weight.data[6:10] += 1


def save_and_load(layer):
    torch.save(layer.state_dict(), file := io.BytesIO())
    return {name: value.tolist() for name, value in torch.load(io.BytesIO(file.getvalue())).items()}["bias"]


HOOKS = {
    "set_item": set_item,
    "stale_view": keep_a_view_across_an_edit,
    "add_to_a_slice": add_to_a_slice,
    "save": save_and_load,
    "zero_a_row": lambda layer: layer.weight[0].zero_().sum().item(),
    "fill_through_data": lambda layer: layer.bias[6:10].data.fill_(1).tolist(),
    "fill_a_chunk": lambda layer: layer.bias.chunk(4)[1].fill_(1).tolist(),
    "reset": lambda layer: layer.reset_parameters(),
    "xavier": lambda layer: float(nn.init.xavier_normal_(layer.weight).std()),
    "copy": lambda layer: layer.weight.copy_(torch.eye(16, 8, device=DEVICE)).sum().item(),
    "mask": lambda layer: layer.weight.mul_(torch.arange(16.0, device=DEVICE)[:, None] % 2).mean().item(),
    "statistics": lambda layer: [
        layer.weight.norm().item(),
        layer.weight.max().item(),
        float(f"{layer.bias.min():.3f}"),
    ],
    "gradient": lambda layer: [layer.weight.grad.data.norm(2).item(), *layer.bias.grad.cpu().numpy()],
    "condition": lambda layer: bool((layer.bias == layer.bias.max()).any()),
}


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.core
def test_a_hook_acts_as_on_one_device(ranks, name):
    class Hooked(Task):
        def on_train_batch_end(self, *args):
            torch.manual_seed(self.global_step)
            with torch.no_grad():
                self.result = HOOKS[name](self.model.layers[0].up) or 0

    def run(strategy=None):
        make_trainer(strategy=strategy).fit(module := Hooked(), loader(batches(2)))
        return weights(module), module.result

    expected, result = run("auto")
    results = ranks(2, run)
    assert_close([trained for trained, _ in results], expected)
    assert [value for _, value in results] == [pytest.approx(result, rel=1e-4, abs=1e-6)] * 2


def test_saving_on_rank_0_alone_is_an_error_not_half_a_model(ranks):
    class Saving(Task):
        def on_train_epoch_end(self):
            if rank() == 0:
                torch.save(self.state_dict(), io.BytesIO())

    errors = ranks.errors(
        2, lambda: make_trainer(strategy={"timeout": 3}, max_epochs=2).fit(Saving(), loader(batches(1)))
    )
    assert "Call it on all ranks" in errors[0]
