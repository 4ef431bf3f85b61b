import lightning as L
import pytest
import torch

from lightning_mixedprec import MasterAdamW, MasterWeightGuard
from tests.training import Net, Task, adamw, batches, fit, loader, make_trainer, weights

SIZES = pytest.mark.parametrize("size", [1, 2])
NO_MASTERS = {"master_weights": False}


def guarded(precision="bf16-true", optimizer=adamw, build=Net, guard=None, **options):
    callbacks = [MasterWeightGuard(**(guard or {}))]
    return fit(
        lambda: Task(build, optimizer),
        batches(3),
        precision=precision,
        callbacks=callbacks,
        **{"strategy": NO_MASTERS, **options},
    )


def warnings_about_masters(recwarn):
    return [warning for warning in recwarn if "no fp32 master" in str(warning.message)]


@SIZES
def test_adamw_on_bf16_weights_stops_with_names_cause_and_both_fixes(ranks, size):
    for error in ranks.errors(size, guarded):
        assert "AdamW is updating 16 bf16 parameters with no fp32 master (model.stem.weight" in error
        assert "precision='bf16-true' stores weights in 16 bits" in error
        assert '"bf16-mixed"' in error
        assert "MasterAdamW" in error


def test_it_stops_before_any_update():
    module = Task(lambda: Net().bfloat16(), adamw)
    before = weights(module)
    with pytest.raises(ValueError, match="storage_dtype keeps"):
        make_trainer("bf16-mixed", {"storage_dtype": "auto", **NO_MASTERS}, callbacks=[MasterWeightGuard()]).fit(
            module, loader(batches(1))
        )
    torch.testing.assert_close(weights(module), before, rtol=0, atol=0)


@SIZES
@pytest.mark.parametrize(("precision", "optimizer"), [("bf16-mixed", adamw), ("bf16-true", MasterAdamW)])
def test_the_safe_patterns_train(ranks, size, precision, optimizer):
    result = ranks(size, guarded, precision, optimizer)[0]
    assert not torch.equal(result["model.head.bias"].float(), Task().model.head.bias.bfloat16().float())


def test_warn_warns_once_and_the_strategys_own_masters_satisfy_the_guard(recwarn):
    guarded(guard={"action": " WARN "})
    assert len(warnings_about_masters(recwarn)) == 1
    recwarn.clear()
    fit(lambda: Task(optimizer=adamw), batches(3), precision="bf16-true", callbacks=[MasterWeightGuard()])
    assert not warnings_about_masters(recwarn)


def test_allow_accepts_what_it_names_and_no_more(recwarn):
    guarded(guard={"allow": "model"})
    assert not warnings_about_masters(recwarn)
    with pytest.raises(ValueError, match=r"2 bf16 parameters with no fp32 master \(model.head.weight"):
        guarded(guard={"allow": ["*.layers.*", "model.stem"]})
    with pytest.raises(ValueError, match="allow='model.stemm' matches nothing"):
        guarded(guard={"allow": "model.stemm"})


def test_an_unknown_optimizer_is_judged_by_what_it_holds_after_its_first_step():
    class Own(torch.optim.Optimizer):
        def __init__(self, parameters, master):
            super().__init__(parameters, {})
            self.master = master

        def step(self, closure):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["fp32_master" if self.master else "velocity"] = parameter.detach().float()

    guarded(optimizer=lambda parameters: Own(parameters, master=True))
    with pytest.raises(ValueError, match="Own is updating 16 bf16"):
        guarded(optimizer=lambda parameters: Own(parameters, master=False))


@SIZES
def test_thawing_a_16_bit_weight_with_no_master_stops_before_it_is_updated(ranks, size):
    def build():
        net = Net()
        net.stem.bfloat16().requires_grad_(False)
        return net

    def run():
        thaw = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda _, module, *args: module.requires_grad_())
        fit(
            lambda: Task(build, adamw),
            batches(3),
            precision="bf16-mixed",
            callbacks=[thaw, MasterWeightGuard()],
            strategy=NO_MASTERS,
        )

    for error in ranks.errors(size, run):
        assert "have been thawed since" in error
        assert 'storage_dtype="float32"' in error


@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, "ddp")])
def test_it_works_under_lightnings_own_strategies(ranks, size, strategy):
    for error in ranks.errors(size, guarded, "bf16-mixed", build=lambda: Net().bfloat16(), strategy=strategy):
        assert "loaded in or cast to 16 bits" in error
