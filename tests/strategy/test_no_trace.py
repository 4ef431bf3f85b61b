"""When the user drops a module and its Trainer, their memory is free and other code behaves as before."""

import gc
import weakref
from contextlib import closing, suppress

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import lightning_mixedprec as mp
from tests.device import DEVICE
from tests.ranks import Pool, rank, world
from tests.training import Task, batches, loader, make_trainer, whole


class SelfSharding(Task):
    def configure_model(self):
        for part in (*self.model.layers, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Hooked(Task):
    def __init__(self, **options):
        super().__init__(**options)
        for parameter in self.parameters():
            parameter.register_hook(torch.clone)
            parameter.register_post_accumulate_grad_hook(lambda _: None)


class Failing(Task):
    def loss(self, x, y, index):
        loss = super().loss(x, y, index)
        return loss if index == 0 else 1 / 0


def diagnostics():
    frozen = mp.FreezeParameters(freeze_modules="model.stem")
    watching = [mp.NonFiniteTracer(watch=True), mp.PrecisionAudit(steps=[0], save_dir=None)]
    return [frozen, mp.MasterWeightGuard(), mp.GradientMonitor(), *watching]


RUNS = {
    "fit": {},
    "validate": {"stage": "validate"},
    "unshard": {"unshard": True},
    "callbacks": {"callbacks": diagnostics},
    "averaging": {"callbacks": lambda: [EMAWeightAveraging()]},
    "self-sharding": {"task": SelfSharding},
    "hooks": {"task": Hooked},
    "recomputed": {"strategy": {"activation_checkpointing": True}},
    "compiled": {"strategy": {"compile_blocks": {"backend": "aot_eager"}}},
    "error": {"task": Failing},
}


def global_settings():
    return {
        "recompile limit": torch._dynamo.config.recompile_limit,
        "matmul precision": torch.get_float32_matmul_precision(),
        "default dtype": torch.get_default_dtype(),
        "autocast": torch.is_autocast_enabled(DEVICE),
        "gradients": torch.is_grad_enabled(),
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
    }


def run_and_drop(task=Task, stage="fit", callbacks=list, strategy=None, unshard=False):
    module = task(optimizer=mp.MasterAdamW)
    trainer = make_trainer("bf16-true", strategy, callbacks=callbacks())
    with suppress(ZeroDivisionError):
        getattr(trainer, stage)(module, loader(batches(2)))
    held = {"trainer": trainer, **dict(module.named_modules()), **dict(module.named_parameters())}
    for optimizer in trainer.optimizers:
        assert optimizer.state
        held["optimizer"] = optimizer
        held.update({f"moment {n}": state["exp_avg"] for n, state in enumerate(optimizer.state.values())})
    if unshard:
        trainer.strategy.unshard_model()
    return {name: weakref.ref(value) for name, value in held.items()}


def survivors(run):
    before = global_settings()
    references = run_and_drop(**RUNS[run])
    gc.collect()
    gc.collect()  # what a weakly keyed table held goes only after its key
    assert global_settings() == before
    return [name for name, reference in references.items() if reference() is not None]


@pytest.mark.parametrize(
    ("size", "run"), [(n, run) for n in (1, 2) for run in RUNS if (n, run) != (1, "self-sharding")]
)
def test_a_dropped_run_is_freed_and_leaves_settings_as_they_were(ranks, size, run):
    assert ranks(size, survivors, run) == [[]] * size


def fitted():
    make_trainer().fit(module := Task(), loader(batches(1)))
    return module


def assert_acts_whole(weight):
    assert weight.sum().item() == pytest.approx(whole(weight).sum().item(), abs=1e-5)
    with torch.no_grad():
        weight[0].fill_(3)
    assert whole(weight)[0].eq(3).all()


@pytest.mark.parametrize("kept", [0, 1])
def test_freeing_one_model_does_not_change_another(ranks, kept):
    def run():
        module = [fitted(), fitted()][kept]
        gc.collect()
        assert_acts_whole(module.model.stem.weight)

    ranks(2, run)


def test_a_shard_that_outlives_its_model_acts_whole_even_if_one_rank_keeps_the_model(ranks):
    def run():
        module = fitted()
        weight, reference = module.model.stem.weight, weakref.ref(module)
        module = module if rank() else None
        gc.collect()
        assert (reference() is None) == (rank() == 0)
        assert_acts_whole(weight)

    ranks(2, run)


def own_tensors():
    mesh = init_device_mesh(DEVICE, (world(),), mesh_dim_names=("data_parallel",))

    def check_own(weight):
        own = distribute_tensor(torch.ones(weight.shape), mesh, [Shard(0)])
        assert own.sum().item() == own.to_local().numel()  # torch gives this rank's part
        return own

    first = Task().model.stem.weight
    check_own(first)
    module = fitted()
    weight, later = module.model.stem.weight.detach(), module.model.layers[0].up.weight.detach()
    assert weight.device_mesh == mesh
    for shard in (weight, later):
        assert_acts_whole(shard)
        own = check_own(shard)
    assert (own * later).sum().item() == pytest.approx(whole(later).sum().item(), abs=1e-5)


def test_the_users_own_tensors_on_an_equal_mesh_behave_as_in_torch_until_they_meet_a_shard():
    """Torch's caches hand back the first equal mesh that they met, so it takes new processes, and both orders."""
    with closing(Pool(2)) as fresh:
        fresh.run(own_tensors)
