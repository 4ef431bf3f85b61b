import lightning as L
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_mixedprec import FreezeConfig, FreezeParameters, ModuleSelector
from lightning_mixedprec.core.names import canonical
from lightning_mixedprec.errors import SetupError
from tests.training import Net, Task, assert_close, batches, fit, loader, make_trainer, plain_loop, weights

DATA = batches(3)
CHOSEN = ["model.layers.0.norm.weight", "model.layers.1.up.bias"]


def only(names, make=Task):
    module = make()
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in names)
    return module


def wrapped(*wrappers):
    module = Task()
    for wrapper in wrappers:
        module.model.layers = nn.ModuleList(wrapper(layer) for layer in module.model.layers)
    return module


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize(
    ("size", "wrappers", "strategy"),
    [
        (1, (), {}),
        (2, (), {}),
        (2, (), {"activation_checkpointing": True, "compile_blocks": {"backend": "eager"}}),
        (2, (checkpoint_wrapper,), {}),
        (1, (compiled,), {}),
        (2, (checkpoint_wrapper, compiled), {}),
    ],
)
def test_named_tensors_train_and_no_sibling_does_whatever_wraps_them(ranks, size, wrappers, strategy):
    class Checking(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            assert [canonical(name) for name, p in module.named_parameters() if p.grad is not None] == CHOSEN

    def run():
        freeze = FreezeParameters(freeze_modules=[ModuleSelector(glob="*")], unfreeze_parameters=CHOSEN)
        module, trainer = wrapped(*wrappers), make_trainer(strategy=strategy, callbacks=[freeze, Checking()])
        trainer.fit(module, loader(DATA))
        assert len(trainer.optimizers[0].state) == len(CHOSEN)
        return {canonical(name): value for name, value in weights(module).items()}

    results = ranks(size, run)
    assert_close(results, plain_loop(lambda: only(CHOSEN), DATA))
    assert [name for name, value in weights(Task()).items() if not torch.equal(value, results[0][name])] == CHOSEN


class LateAndTied(Task):
    def __init__(self):
        super().__init__()
        self.built = False

    def configure_model(self):
        if not self.built:
            torch.manual_seed(1)
            self.model, self.built = Net(), True
            self.model.layers[1].up.weight = self.model.layers[0].up.weight


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("rule", [{"freeze_parameters": "model.layers.1.up.weight"}, {"freeze_modules": "*.1.up"}])
def test_rules_reach_a_weight_that_configure_model_built_and_tied_by_its_second_name(ranks, size, rule):
    def oracle():
        (module := LateAndTied()).configure_model()
        module.model.layers[0].up.weight.requires_grad_(False)
        module.model.layers[1].up.bias.requires_grad_("freeze_parameters" in rule)
        return module

    assert_close(ranks(size, fit, LateAndTied, DATA, callbacks=[FreezeParameters(rule)]), plain_loop(oracle, DATA))


def test_rules_apply_again_to_a_module_replaced_between_runs(ranks):
    def run():
        module, freeze = Task(), FreezeParameters(freeze_parameters="model.head.weight")
        make_trainer(callbacks=[freeze]).fit(module, loader(DATA))
        torch.manual_seed(1)
        module.model.head = nn.Linear(8, 1)
        before = weights(module)
        make_trainer(callbacks=[freeze]).fit(module, loader(DATA))
        return [name for name, value in weights(module).items() if torch.equal(value, before[name])]

    assert ranks(2, run) == [["model.head.weight"]] * 2


@pytest.mark.parametrize("size", [1, 2])
def test_rules_hold_across_a_resume(ranks, tmp_path, size):
    def run():
        for epochs, path in ((1, None), (2, tmp_path / "run.ckpt")):
            freeze = FreezeParameters(FreezeConfig(freeze_modules="*", unfreeze_parameters=CHOSEN))
            trainer = make_trainer(callbacks=[freeze], max_epochs=epochs)
            trainer.fit(module := Task(), loader(DATA), ckpt_path=path)
            trainer.save_checkpoint(tmp_path / "run.ckpt")
        return weights(module)

    assert_close(ranks(size, run), plain_loop(lambda: only(CHOSEN), DATA * 2))


class Flipping(Task):
    def on_train_batch_end(self, *args):
        self.model.head.weight.requires_grad_(True)


def test_a_flip_against_the_rules_is_reported_once():
    with pytest.warns(UserWarning, match="model.head.weight was changed against the freeze rules") as caught:
        fit(Flipping, DATA, callbacks=[FreezeParameters(freeze_modules="model.head")])
    assert sum("against the freeze rules" in str(warning.message) for warning in caught) == 1


def test_an_unknown_name_stops_every_rank_with_the_nearest_one(ranks):
    freeze = FreezeParameters(freeze_parameters="head.weight")
    for error in ranks.errors(2, fit, Task, DATA, callbacks=[freeze]):
        assert "no parameter 'head.weight'" in error and "model.head.weight" in error


@pytest.mark.parametrize("size", [1, 2])
def test_it_works_under_lightnings_own_strategies(ranks, size):
    def run():
        strategy = "auto" if size == 1 else L.pytorch.strategies.DDPStrategy()
        freeze = FreezeParameters(freeze_modules="*", unfreeze_parameters=CHOSEN)
        return fit(Task, DATA, strategy=strategy, callbacks=[freeze])

    assert_close(ranks(size, run), plain_loop(lambda: only(CHOSEN), DATA))


@pytest.mark.parametrize("exists_at_first", [True, False])
def test_under_lightnings_own_strategies_a_model_built_late_is_an_error(exists_at_first):
    module = LateAndTied()
    if not exists_at_first:
        del module.model
    with pytest.raises(SetupError, match="Build the model in __init__"):
        fit(lambda: module, DATA, strategy="auto", callbacks=[FreezeParameters(freeze_modules="model.head")])


def test_a_config_and_keywords_together_are_refused():
    with pytest.raises(SetupError, match="not both"):
        FreezeParameters({"freeze_modules": "a"}, freeze_parameters="b")
