"""A module written for ModelParallelStrategy, with only the strategy changed."""

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Shard

from lightning_mixedprec import FreezeParameters
from tests.parallelize.models import SelfSharding
from tests.training import (
    Net,
    Task,
    assert_close,
    assert_same_training,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    weights,
)

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def planned(module, **options):
    trainer = make_trainer(**options)
    trainer.fit(module, loader(batches(1)))
    return trainer.strategy.plan


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.core
def test_it_trains_as_a_plain_loop_does_through_fit_test_and_fit_again(ranks, alone, size):
    data = batches(3)

    def run():
        module, trainer = SelfSharding(), make_trainer(gradient_clip_val=0.5)
        trainer.fit(module, loader(data))
        first, shard = weights(module), module.model.stem.weight
        trainer.test(module, loader(data), verbose=False)
        module.model.reshard()
        make_trainer().fit(module, loader(data))
        assert module.model.stem.weight is shard
        return first

    results = ranks(size, run) if size > 1 else alone.run(run)
    assert_close(results, plain_loop(Task, data, clip=0.5))


@pytest.mark.core
def test_its_own_bf16_policy_is_followed_as_under_model_parallel_strategy(ranks):
    data = batches(6)

    def run(ours):
        strategy = None if ours else ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        module, seen = SelfSharding(mp_policy=BF16), []
        module.loss = lambda x, y, index: torch.nn.functional.mse_loss(module.model(x).float(), y)
        module.model.layers[1].up.register_forward_hook(lambda layer, _, out: seen.append(layer.weight.dtype))
        make_trainer(strategy=strategy).fit(module, loader(data))
        assert set(seen) == {torch.bfloat16}
        return weights(module)

    assert_same_training(ranks(2, run, True), ranks(2, run, False)[0], weights(Task()), share=0.05)


def test_its_groups_and_dtypes_become_the_plan_and_freeze_rules_still_act(ranks):
    def run():
        module = SelfSharding(mp_policy=BF16, first={"mp_policy": MixedPrecisionPolicy(output_dtype=torch.bfloat16)})
        outputs = []
        module.model.layers[1].norm.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0].dtype))
        plan = planned(module, callbacks=[FreezeParameters(freeze_modules=["model.stem"])])
        assert outputs == [torch.bfloat16]
        return plan

    plan = ranks(2, run)[0]
    assert plan.blocks == ("model.layers.0", "model.layers.1")
    assert plan["model.layers.0.up.weight"].compute == torch.float32
    assert plan["model.layers.1.up.weight"].compute == torch.bfloat16
    assert plan["model.stem.weight"].storage == torch.bfloat16


def test_its_other_options_are_kept(ranks):
    data = batches(3)

    def run():
        module = SelfSharding(
            reshard_after_forward=False,
            offload_policy=CPUOffloadPolicy(pin_memory=False),
            shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1) if parameter.ndim > 1 else None,
            prepare=lambda model: register_fsdp_forward_method(model, "body"),
        )
        module.loss = lambda x, y, index: torch.nn.functional.mse_loss(module.model.head(module.model.body(x)), y)
        copies, kept = [], []
        module.model.layers[0].up.register_forward_hook(lambda up, *_: copies.append(up.weight))
        module.model.head.register_forward_hook(lambda *_: kept.append(copies[-1].untyped_storage().nbytes()))
        make_trainer().fit(module, loader(data))
        assert module.model.stem.weight.placements == (Shard(1),)
        assert kept and all(kept)
        return weights(module)

    assert_close(ranks(2, run), plain_loop(Task, data))


def test_a_model_on_the_meta_device_with_wrapped_blocks_is_filled_and_trains(ranks):
    class OnMeta(Task):
        def configure_model(self):
            with torch.device("meta"):
                self.model = Net()
            for index, block in enumerate(self.model.layers):
                self.model.layers[index] = fully_shard(
                    checkpoint_wrapper(block), mesh=self.device_mesh["data_parallel"]
                )
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def on_train_start(self):
            self.start = weights(self)

    data = batches(3)

    def run():
        module = OnMeta()
        make_trainer().fit(module, loader(data))
        return module.start, weights(module)

    results = ranks(2, run)

    def from_start():
        module = Task()
        module.load_state_dict(results[0][0])
        return module

    assert_close([end for _, end in results], plain_loop(from_start, data))


def test_with_replicas_it_still_averages_over_all_ranks(ranks):
    data = batches(3)
    assert_close(ranks(4, fit, SelfSharding, data, strategy={"replicate_size": 2}), plain_loop(Task, data))


@pytest.mark.parametrize(
    ("own", "options", "message"),
    [
        ({"mp_policy": BF16}, {"precision": "16-mixed"}, "compute in bf16, but under precision='16-mixed'"),
        ({"mp_policy": BF16}, {"strategy": {"mp_policy": {"reduce_dtype": "bf16"}}}, "reduces .* in fp32"),
        ({"prepare": lambda model: model.set_gradient_divide_factor(8)}, {}, "divide factor of 8"),
        ({"first": {"offload_policy": CPUOffloadPolicy(pin_memory=False)}}, {}, "some groups to the CPU"),
        ({}, {"callbacks": [WeightAveraging()]}, "Delete the fully_shard calls"),
    ],
    ids=["compute", "reduce", "divide factor", "offload", "averaging"],
)
def test_what_goes_against_the_plan_is_refused_on_every_rank(ranks, own, options, message):
    def run():
        with pytest.raises(ValueError, match=message):
            planned(SelfSharding(**own), **options)

    ranks(2, run)
