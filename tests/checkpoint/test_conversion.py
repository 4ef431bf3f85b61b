"""Resuming under other settings than the saved ones, and from stock Lightning."""

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lightning_mixedprec import FreezeParameters, MasterAdamW
from tests.checkpoint.runs import (
    QUIET,
    Net,
    differences,
    fit,
    loader,
    make_trainer,
    refusal,
    restored,
    run,
    state_of,
    told,
    weights,
)
from tests.device import DEVICE
from tests.ranks import placement, world


def with_masters(**settings):
    return Net(optimizer=lambda module: MasterAdamW(module.parameters(), lr=0.01, **settings))


def exact(state):
    """`state` with every weight as its fp32 master, by the documented formula."""
    result = {key: value for key, value in state.items() if not key.endswith("/master_param")}
    for name, weight in weights(state).items():
        stored = state.get(f"{'first.weight' if name == 'last.weight' else name}/master_param")
        if stored is None or stored.dtype == torch.int16:
            bits = weight.float().view(torch.int32) + (0 if stored is None else stored.int())
            stored = bits.view(torch.float32)
        result[name] = stored
    return result


@pytest.mark.parametrize("kind", ["sharded", "full"])
@pytest.mark.parametrize(
    ("precision", "settings", "key", "dtype"),
    [
        ("bf16-mixed", {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}, "exp_avg", torch.bfloat16),
        ("bf16-true", {"store_param_remainders": True}, "master_param", torch.int16),
    ],
)
def test_each_state_tensor_comes_back_in_its_dtype(ranks, tmp_path, kind, precision, settings, key, dtype):
    def story():
        options = {"precision": precision, "strategy": {"checkpoint_format": kind}}
        saved = run(with_masters(**settings), save=tmp_path / "a", **options)
        assert saved[f"head.weight/{key}"].dtype == dtype
        module = with_masters(**settings)
        start = restored(tmp_path / "a", module, **options)
        unbroken = run(with_masters(**settings), max_epochs=2, **options)
        return differences(start, saved) + differences(state_of(module.trainer), unbroken)

    assert ranks(2, story) == [[], []]


@pytest.mark.parametrize(("size", "kind"), [(1, "full"), (2, "sharded"), (2, "full")])
def test_the_safe_patterns_convert_into_each_other_with_no_bit_lost(ranks, tmp_path, size, kind):
    patterns = {
        "fp32": ("bf16-mixed", Net),
        "masters": ("bf16-true", lambda: with_masters(store_param_remainders=False)),
        "remainders": ("bf16-true", lambda: with_masters(store_param_remainders=True)),
    }

    def story():
        saved, found = {}, {}
        for name, (precision, make) in patterns.items():
            saved[name] = run(make(), precision=precision, strategy={"checkpoint_format": kind}, save=tmp_path / name)
        for before, after in [("masters", "remainders"), ("fp32", "remainders"), ("remainders", "fp32")]:
            precision, make = patterns[after]
            state, said = told(restored, tmp_path / before, make(), precision=precision)
            assert state["head.weight"].dtype == saved[after]["head.weight"].dtype
            found[before, after] = (differences(exact(state), exact(saved[before])), "exactly" in said)
        return found

    assert list(ranks(size, story)[0].values()) == [([], True)] * 3


@pytest.mark.parametrize("size", [1, 2])
def test_fp32_weights_are_not_resumed_into_bf16_without_masters(ranks, tmp_path, size):
    ranks(size, run, save=tmp_path / "a")
    for error in ranks(
        size, refusal, restored, tmp_path / "a", precision="bf16-true", strategy={"master_weights": False}
    ):
        assert "would lose bits" in error and "MasterAdamW" in error


def test_a_changed_precision_is_announced_and_a_missing_scale_warns(tmp_path):
    saved = run(precision="bf16-mixed", save=tmp_path / "a")
    state, said = told(restored, tmp_path / "a", precision="16-mixed")
    assert set(differences(state, saved)) <= {"/scale", "/_growth_tracker"}
    assert "trained with bf16-mixed; this run uses 16-mixed" in said
    assert "scale" in said


def test_evaluation_may_round_the_weights_and_says_so(tmp_path):
    saved, module = run(save=tmp_path / "a"), Net(seed=3)
    _, said = told(make_trainer("bf16-true").test, module, loader(), ckpt_path=tmp_path / "a", verbose=False)
    assert torch.equal(module.head.weight.cpu(), saved["head.weight"].bfloat16())
    assert "from fp32 to bf16 for evaluation" in said


def freezing(**options):
    return {"callbacks": [FreezeParameters(freeze_modules=[{"path": "blocks.0"}])], **options}


def test_frozen_weights_are_the_same_at_any_world_size(ranks, tmp_path):
    options = freezing(precision="bf16-mixed")
    for size, other in ((1, 2), (2, 1)):
        saved = ranks(size, run, save=tmp_path / str(size), **options)[0]
        assert not differences(saved, ranks(other, restored, tmp_path / str(size), **options)[0])


def test_trained_weights_that_a_resume_freezes_keep_their_bits(ranks, tmp_path):
    name, saved = "blocks.0.linear.weight", ranks(2, run, precision="bf16-mixed", save=tmp_path / "a")[0]
    assert torch.equal(ranks(2, restored, tmp_path / "a", **freezing(precision="bf16-mixed"))[0][name], saved[name])


def only_trainable(**options):
    return Net(optimizer=lambda m: torch.optim.AdamW([p for p in m.parameters() if p.requires_grad]), **options)


def test_a_thawed_layer_joins_with_no_state_and_the_rest_keeps_its_own(tmp_path):
    saved = run(only_trainable(), save=tmp_path / "a", **freezing())
    state, said = told(restored, tmp_path / "a", only_trainable(seed=1))
    assert differences(state, saved) == []
    assert "frozen in the checkpoint are trained in this run: blocks.0.linear.weight" in said


def test_dropping_optimizer_state_is_refused_with_the_names(tmp_path):
    run(only_trainable(), save=tmp_path / "a")
    assert "does not hold (blocks.0.linear.weight" in refusal(restored, tmp_path / "a", only_trainable(), **freezing())


def test_another_kind_of_optimizer_is_refused(tmp_path):
    run(Net(optimizer=lambda module: torch.optim.SGD(module.parameters(), 0.01, 0.9)), save=tmp_path / "a")
    error = refusal(restored, tmp_path / "a")
    assert error.startswith("CheckpointError") and "SGD" in error and "AdamW" in error


def test_another_shape_is_refused_before_any_weight_changes(tmp_path):
    run(save=tmp_path / "a")
    module = Net(seed=1)
    module.unused = torch.nn.Linear(5, 4)
    before = module.head.weight.clone()
    assert "unused.weight (3, 5) against (4, 5)" in refusal(fit, module, ckpt_path=tmp_path / "a")
    assert torch.equal(module.head.weight.cpu(), before)


class AllUsed(Net):
    """What stock DDP and `fully_shard` accept."""

    def __init__(self, by_hand=False, **options):
        super().__init__(**options)
        self.by_hand = by_hand
        del self.unused, self.gain
        self.gain = 1.0


@pytest.mark.parametrize("size", [1, 2])
def test_a_stock_checkpoint_resumes_with_its_grad_scaler(ranks, tmp_path, size):
    def stock():
        scaler = torch.amp.GradScaler(DEVICE, init_scale=8.0, growth_interval=4)
        trainer = L.Trainer(
            strategy=DDPStrategy() if size > 1 else "auto",
            plugins=MixedPrecision("16-mixed", DEVICE, scaler),
            max_epochs=1,
            enable_checkpointing=False,
            **QUIET,
            **placement(),
        )
        trainer.fit(AllUsed(), loader())
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return state_of(trainer)

    saved = ranks(size, stock)[0]
    assert (saved["/scale"], saved["/_growth_tracker"]) == (16, 2)
    state = ranks(2, lambda: restored(tmp_path / "a.ckpt", AllUsed(seed=1), precision="16-mixed"))[0]
    assert differences(state, saved) == []


@pytest.mark.cpu_only
def test_a_folder_of_fsdp_strategy_resumes(ranks, tmp_path):
    class OnCpu(FSDPStrategy):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def stock():
        strategy = OnCpu(state_dict_type="sharded")
        trainer = L.Trainer(strategy=strategy, max_epochs=1, enable_checkpointing=False, **QUIET, **placement())
        trainer.fit(AllUsed(noisy=False), loader())
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return restored(tmp_path / "a.ckpt", AllUsed(noisy=False, seed=1)), run(AllUsed(noisy=False))

    resumed, expected = ranks(2, stock)[0]
    torch.testing.assert_close(resumed, expected)


@pytest.mark.parametrize("distributed", [True, False])
def test_a_model_parallel_strategy_checkpoint_resumes(ranks, tmp_path, distributed):
    class ByHand(AllUsed):
        def configure_model(self):
            self.net = torch.nn.Sequential(self._modules.pop("blocks"), self._modules.pop("head"))
            del self.first, self.last
            if self.by_hand:
                for module in (*self.net[0], self.net):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def forward(self, x):
            return self.net(x)

    def stock():
        strategy = ModelParallelStrategy(world(), 1, save_distributed_checkpoint=distributed)
        trainer = L.Trainer(strategy=strategy, max_epochs=1, enable_checkpointing=False, **QUIET, **placement())
        trainer.fit(ByHand(by_hand=True), loader())
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return state_of(trainer)

    saved = ranks(2, stock)[0]
    assert (tmp_path / "a.ckpt").is_dir() == distributed
    for size in (1, 2):
        assert differences(ranks(size, lambda: restored(tmp_path / "a.ckpt", ByHand(seed=1)))[0], saved) == []
