"""Code that assigns a module's `forward` during a run drops none of what the strategy put around it."""

from types import MethodType

import pytest
import torch
from torch import nn

from tests.training import Net, Task, assert_close, batches, loader, make_trainer, weights


def own_forward(layer, x):
    layer.seen.add((torch.is_autocast_enabled(x.device.type), x.dtype))
    return nn.Linear.forward(layer, x)


class Swapping(Net):
    """As transformers does under `use_kernels`."""

    def train(self, mode=True):
        for layer in self.layers:
            layer.down.forward = MethodType(own_forward, layer.down)
        return super().train(mode)


class InStep(Task):
    def loss(self, x, y, index):
        self.model.eval().train()
        return super().loss(x, y, index)


class InHook(Task):
    def on_train_batch_start(self, batch, index):
        for layer in self.model.layers:
            layer.down.forward = MethodType(own_forward, layer.down)
            vars(layer).pop("forward", None)


class Wrapping(Task):
    def on_train_start(self):
        for layer in self.model.layers:
            layer.down.forward = lambda x, inner=layer.down.forward: inner(x)
            layer.forward = lambda x, inner=layer.forward: inner(x)


def trained(task, build, **strategy):
    module = task(build)
    for layer in module.model.layers:
        layer.down.seen = set()
    make_trainer("bf16-mixed", {"keep_fp32": "*.down", **strategy}).fit(module, loader(batches(3)))
    return weights(module), set.union(*(layer.down.seen for layer in module.model.layers))


@pytest.mark.parametrize(("task", "build"), [(InStep, Swapping), (InHook, Net), (Wrapping, Net)])
@pytest.mark.parametrize("strategy", [{}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.parametrize("size", [1, 2])
def test_a_protected_layer_stays_protected(ranks, size, strategy, task, build):
    results = ranks(size, trained, task, build, **strategy)
    assert results[0][1] == (set() if task is Wrapping else {(False, torch.float32)})
    assert_close([found for found, _ in results], ranks(size, trained, Task, Net, **strategy)[0][0], 0)


def test_transformers_own_kernel_swaps_leave_its_norms_protected(published):
    kernels = pytest.importorskip("kernels")
    from transformers import AutoModelForCausalLM

    class Swapped(Task):
        def loss(self, x, y, index):
            tokens = torch.ones(1, 4, dtype=torch.int64, device=x.device)
            return self.model(tokens, labels=tokens).loss

        def on_train_batch_start(self, batch, index):
            with kernels.use_kernel_mapping({}, inherit_mapping=False):
                kernels.kernelize(self.model, mode=kernels.Mode.TRAINING, device="cuda")

    module, seen = Swapped(lambda: AutoModelForCausalLM.from_pretrained(published("llama"), use_kernels=False)), []
    mlp = module.model.model.layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda _, args, out: seen.append(torch.is_autocast_enabled(out.device.type)))
    make_trainer("bf16-mixed", {"keep_fp32": "*.mlp"}).fit(module, loader(batches(2)))
    assert seen == [False, False]
