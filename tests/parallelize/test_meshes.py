"""Norm, skip, sampler and checkpoints on every kind of mesh, on four ranks, against one process."""

import math
from functools import partial

import lightning as L
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_mixedprec import FreezeParameters, FSDP2Strategy, GradientMonitor, MasterAdamW
from tests import training
from tests.device import CUDA, DEVICE
from tests.loss import models as language
from tests.parallelize.models import Dealt, ExpertParallel, SelfSharding, SelfShardingExperts, TensorParallel, stacked
from tests.training import (
    Logged,
    Task,
    adamw,
    assert_close,
    assert_same_training,
    batches,
    fit,
    make_trainer,
    plain_loop,
    poisoned,
    weights,
)


def own_mesh():
    return {"device_mesh": init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))}


# The module, the strategy's arguments, and how many ranks see different batches.
MESHES = {
    "replicas": (Task, lambda: {"replicate_size": 2}, 4),
    "own mesh": (Task, own_mesh, 4),
    "smaller reshard": (Task, lambda: {"reshard_after_forward": 2, "prefetch": 2}, 4),
    "tensor": (TensorParallel, lambda: {"tensor_parallel_size": 2}, 2),
    "tensor only": (TensorParallel, lambda: {"device_mesh": {"dp": 1, "tp": "auto"}}, 1),
    "replicas and tensor": (TensorParallel, lambda: {"replicate_size": 2, "tensor_parallel_size": 2}, 2),
    "self-sharding": (SelfSharding, lambda: {"tensor_parallel_size": 2}, 2),
    "experts": (ExpertParallel, lambda: {"device_mesh": {"dp": 2, "ep": 2}}, 4),
    "self-sharding experts": (SelfShardingExperts, lambda: {"device_mesh": {"dp": 2, "ep": 2}}, 4),
    "replicas and experts": (ExpertParallel, lambda: {"device_mesh": {"replicate": 2, "dp": 1, "ep": 2}}, 4),
}


def train(name, data, *, optimizer=None, strategy=None, save=None, load=None, callbacks=(), **options):
    kind, arguments, data_ranks = MESHES[name]
    module, logged = kind(**({"optimizer": optimizer} if optimizer else {})), Logged()
    trainer = make_trainer(
        strategy={**arguments(), **(strategy or {})},
        callbacks=[GradientMonitor(), logged, *callbacks],
        gradient_clip_val=0.5,
        **options,
    )
    trainer.fit(module, Dealt(data), ckpt_path=load)
    assert trainer.train_dataloader.sampler.num_replicas == data_ranks
    held = sum(parameter.to_local().nbytes for parameter in module.parameters())
    assert trainer.global_rank or held == trainer.strategy.plan.budget().weights
    if save:
        trainer.save_checkpoint(save)
    return weights(module), logged.column("grad_norm"), trainer.precision_plugin.counts.skipped_steps


def oracle(name, data, optimizer=None, **options):
    kind = MESHES[name][0]
    result = plain_loop(partial(kind, **({"optimizer": optimizer} if optimizer else {})), data, clip=0.5, **options)
    return stacked(result) if kind is ExpertParallel else result


@pytest.mark.parametrize("name", MESHES)
@pytest.mark.core
def test_sampler_norm_and_skip_match_one_process(ranks, name):
    data, norms = poisoned(batches(5), 2, row=3), []
    expected = oracle(name, data, norms=norms)
    results = ranks(4, train, name, data)
    assert_close([result[0] for result in results], expected)
    for _, logged, skipped in results:
        assert skipped == 1
        assert logged[:2] + logged[3:] == pytest.approx([norm for norm in norms if math.isfinite(norm)], rel=1e-4)


@pytest.mark.parametrize(
    ("saved_on", "resumed_on", "checkpoint_format"),
    [
        ("tensor", "replicas", "sharded"),
        ("own mesh", "self-sharding", "sharded"),
        ("replicas and tensor", "tensor", "full"),
        ("experts", "replicas and experts", "sharded"),
    ],
)
@pytest.mark.core
def test_a_checkpoint_resumes_on_another_mesh(ranks, tmp_path, saved_on, resumed_on, checkpoint_format):
    data, path, optimizer = batches(3), tmp_path / "epoch.ckpt", partial(adamw, lr=1e-3, fused=True)
    ranks(4, train, saved_on, data, optimizer=optimizer, save=path, strategy={"checkpoint_format": checkpoint_format})
    results = ranks(4, train, resumed_on, data, optimizer=optimizer, load=path, max_epochs=2)
    assert_close([result[0] for result in results], oracle(saved_on, data * 2, optimizer))


@pytest.mark.parametrize("precision", ["bf16-true", "16-mixed"])
def test_tensor_parallel_weights_train_in_16_bits_with_masters_and_accumulation(ranks, precision):
    data, optimizer = batches(8), partial(MasterAdamW, lr=1e-2, eps=1e-2)
    options = {"plugin": {"init_scale": 256}, "strategy": {"reduce_every": "step"}, "accumulate_grad_batches": 2}
    results = ranks(4, train, "tensor", data, optimizer=optimizer, precision=precision, **options)
    expected = oracle("tensor", data, partial(adamw, eps=1e-2), accumulate=2)
    assert_same_training([result[0] for result in results], expected, weights(Task()), share=0.25)


@pytest.mark.parametrize("name", ["replicas", "tensor", "experts"])
def test_resident_mode_with_an_optimizer_on_whole_tensors(ranks, name):
    data, optimizer = batches(2), partial(torch.optim.Rprop if name == "experts" else torch.optim.Adafactor, lr=1e-2)
    results = ranks(4, train, name, data, optimizer=optimizer, strategy={"reshard_after_forward": False})
    assert_close([result[0] for result in results], oracle(name, data, optimizer))


def test_a_penalty_may_sum_over_tensor_parallel_weights(ranks):
    class Penalized(TensorParallel):
        def loss(self, x, y, index):
            return super().loss(x, y, index) + 0.01 * sum(weight.square().sum() for weight in self.parameters())

    def run():
        make_trainer(strategy={"tensor_parallel_size": 2}).fit(module := Penalized(), Dealt(batches(2)))
        return weights(module)

    assert_close(ranks(4, run), plain_loop(Penalized, batches(2)))


class OverflowOnLastRank(L.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_rank == 3 and trainer.global_step == 0:
            module.model.stem.weight.grad.to_local()[0, 0] = torch.inf


@pytest.mark.parametrize("name", ["replicas", "tensor"])
def test_an_overflow_in_one_copy_of_a_shard_is_skipped_by_all(ranks, name):
    data = batches(3)
    results = ranks(4, train, name, data, callbacks=[OverflowOnLastRank()])
    assert_close([result[0] for result in results], oracle(name, data[1:]))


def test_a_numbered_expert_weight_is_refused_by_name_and_frozen_through_its_module(ranks):
    data, owner = batches(2), "model.layers.0.experts"

    def by_name():
        with pytest.raises(ValueError) as caught:
            train("experts", data, callbacks=[FreezeParameters(freeze_parameters=[f"{owner}.weight0"])])
        return str(caught.value)

    for message in ranks(4, by_name):
        assert "numbers its experts from 0" in message and f"freeze_modules=['{owner}']" in message

    def frozen():
        module = ExpertParallel()
        module.get_submodule(owner).requires_grad_(False)
        return module

    results = ranks(4, train, "experts", data, callbacks=[FreezeParameters(freeze_modules=[owner])])
    assert_close([result[0] for result in results], stacked(plain_loop(frozen, data, clip=0.5)))


def test_a_tensor_parallel_model_is_laid_out_again_for_another_precision_and_evaluates(ranks):
    data = batches(3)

    def run():
        module, strategy = TensorParallel(), {"tensor_parallel_size": 2}
        make_trainer(strategy=strategy).fit(module, Dealt(data))
        same_rows = torch.utils.data.DataLoader(data[:1], batch_size=None)
        trainer = make_trainer("bf16-true", strategy, use_distributed_sampler=False)
        return trainer.test(module, same_rows, verbose=False)[0]["test_loss"]

    trained = Task()
    trained.load_state_dict(plain_loop(Task, data))
    assert ranks(2, run) == pytest.approx([trained.loss(*data[0], 0).item()] * 2, rel=0.03)


def test_compiled_blocks_average_their_experts_gradients(ranks):
    data, strategy = batches(2), {"compile_blocks": {"backend": "eager"}}
    results = ranks(4, train, "experts", data, strategy=strategy)
    assert_close([trained for trained, *_ in results], oracle("experts", data))


def test_a_buffer_beside_experts_is_refused(ranks):
    class Counting(ExpertParallel):
        def configure_model(self):
            super().configure_model()
            self.model.layers[0].experts.register_buffer("load", torch.zeros(2))

    for error in ranks.errors(2, training.fit, Counting, batches(1), strategy={"device_mesh": {"dp": 1, "ep": 2}}):
        assert "also holds model.layers.0.experts.load" in error


def test_an_expert_dimension_with_no_experts_on_it_is_refused(ranks):
    def run():
        with pytest.raises(ValueError, match="no weight is split over it"):
            make_trainer(strategy={"device_mesh": {"dp": 1, "ep": 2}}).fit(Task(), Dealt(batches(1)))

    ranks(2, run)


def test_weights_split_over_ranks_that_see_different_batches_are_refused(ranks):
    class OnOwnMesh(Task):
        def configure_model(self):
            mesh = init_device_mesh(DEVICE, (2,))
            self.model.stem.weight = torch.nn.Parameter(distribute_tensor(self.model.stem.weight, mesh, [Shard(0)]))

    def run():
        with pytest.raises(ValueError, match=r"model.stem.weight is distributed over .*tensor_parallel_size"):
            make_trainer().fit(OnOwnMesh(), Dealt(batches(1)))

    ranks(2, run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replicate_size": 3}, "does not divide the 4 ranks"),
        ({"device_mesh": {"dp": 2}}, "does not cover the 4 ranks"),
        ({"device_mesh": {"pp": 2, "dp": 2}}, "under these names"),
        ({"device_mesh": {"tp": 2, "dp": 2}}, "in this order"),
        ({"device_mesh": {"dp": -1, "tp": "auto"}}, "more than one size open"),
        ({"device_mesh": {"dp": 4}, "replicate_size": 2}, "Leave out replicate_size"),
        ({"device_mesh": "2x2"}, "must be a DeviceMesh"),
        ({"prefetch": -1}, "0 or more"),
    ],
    ids=str,
)
@pytest.mark.cpu_only
def test_a_mesh_that_cannot_work_is_refused_before_any_process_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(strategy=FSDP2Strategy(**arguments), devices=4)


def test_a_tensor_dimension_that_splits_no_weight_is_refused(ranks):
    for error in ranks.errors(
        2, training.fit, training.Task, training.batches(1), strategy={"tensor_parallel_size": 2}
    ):
        assert "no weight is split over them" in error


def test_tensor_parallel_ranks_with_different_seeds_keep_equal_copies_under_dropout(ranks):
    class Dropping(training.Task):
        def configure_model(self):
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(self.model.layers[0], self.device_mesh["tensor_parallel"], plan)
            torch.manual_seed(torch.distributed.get_rank())

        def loss(self, x, y, index):
            return super().loss(torch.dropout(x, 0.5, True), y, index)

    def run():
        module, data = Dropping(), torch.utils.data.DataLoader(training.batches(3), batch_size=None)
        training.make_trainer(strategy={"tensor_parallel_size": 2}, use_distributed_sampler=False).fit(module, data)
        return training.weights(module)

    first, second = ranks(2, run)
    training.assert_close([first], second, 0)


@pytest.mark.skipif(CUDA, reason="transformers gives each rank the GPU of its own number")
def test_transformers_own_expert_parallelism_trains_as_the_whole_model(ranks, tmp_path):
    transformers = pytest.importorskip("transformers", "5.27")
    sizes = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 4, "use_cache": False}
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**language.SIZES, **sizes)).save_pretrained(tmp_path)

    def load(**options):
        from transformers import Qwen3MoeForCausalLM

        return Qwen3MoeForCausalLM.from_pretrained(tmp_path, **options).train()

    class Whole(language.LanguageTask):
        def __init__(self):
            Task.__init__(self, load)

    class Split(Whole):
        def configure_model(self):
            from transformers.distributed import DistributedConfig

            self.model = load(distributed_config=DistributedConfig(fsdp_size=2, ep_size=2))

    found = ranks(2, lambda: fit(Split, language.texts(2), strategy={"device_mesh": {"dp": -1, "ep": 2}}))
    assert_close(found, plain_loop(Whole, language.texts(2), size=2), 1e-4)
