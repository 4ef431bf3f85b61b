"""An imported run goes on as the plain loop that saved it does, or stops. `projects` has the real trainers' files."""

import shlex
import shutil
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from safetensors.torch import load_model, save_model
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from lightning_mixedprec import ChainedOptimizer, MasterAdamW, consolidate
from lightning_mixedprec.checkpoint import CheckpointError
from lightning_mixedprec.checkpoint.importing import convert
from lightning_mixedprec.cli import main
from tests.checkpoint.foreign import (
    DATA,
    IN_ORDER,
    SAVED,
    Continued,
    adamw,
    built,
    continued,
    groups,
    imported,
    loss_of,
    schedule,
)
from tests.training import assert_close, loader, make_trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def numbered(folder, model, optimizer, scheduler):
    folder.mkdir()
    save_model(model, folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")
    torch.save(scheduler.state_dict(), folder / "scheduler.bin")


def flattened(folder, model, optimizer, scheduler):
    state = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    progress = {"train_state": {"step": scheduler.last_epoch}, "lr_scheduler": {"last_epoch": scheduler.last_epoch}}
    # Its loader's state could not be unpickled safely.
    entries = {**model.state_dict(), "optimizer": state, **progress, "dataloader": {"dp_rank_0": range(3)}}
    dcp.save(entries, checkpoint_id=folder, no_dist=True)


def their_run(folder, save=numbered, optimizer=adamw, at=SAVED, build=built):
    """Saves at a step, and returns the weights at the end."""
    model = build()
    scheduler = schedule(optimizer := optimizer(model.parameters()))
    for step, batch in enumerate(DATA, 1):
        loss_of(model, *batch).backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step == at:
            save(folder, model, optimizer, scheduler)
    return weights(model)


def backwards(parameters):
    return adamw(reversed(list(parameters)))


def one_group(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2)


def refusal(capsys, source, *flags):
    assert main(["import", str(source), str(source.with_name("refused")), "--quiet", *map(str, flags)]) == 1
    assert not source.with_name("refused").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize(("size", "at"), [(1, 3), (2, SAVED)])
@pytest.mark.parametrize(("save", "optimizer"), [(numbered, adamw), (flattened, backwards)])
def test_the_run_goes_on_as_theirs(ranks, tmp_path, monkeypatch, size, at, save, optimizer):
    monkeypatch.setattr(convert, "_CHUNK_BYTES", 64)
    expected = their_run(tmp_path / "run", save, at=at)
    flags = [IN_ORDER] if save is numbered else []
    assert_close(ranks(size, continued, imported(tmp_path / "run", *flags), partial(Continued, optimizer)), expected)


def test_it_goes_on_by_epochs_from_one_file_and_resumes_again_within_that_epoch(ranks, tmp_path):
    expected = their_run(tmp_path / "run")
    path = consolidate(imported(tmp_path / "run", IN_ORDER), tmp_path / "file")
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"max_steps": -1, "max_epochs": 2, "callbacks": [saver], "enable_checkpointing": True}
    ranks(2, continued, path, **options)
    assert sorted(path.name for path in tmp_path.glob("step=*")) == ["step=5.ckpt", "step=6.ckpt"]
    assert_close(ranks(2, continued, tmp_path / "step=5.ckpt"), expected)


def chained(parameters):
    return ChainedOptimizer(*(torch.optim.AdamW([group], lr=1e-2) for group in groups(parameters)))


@pytest.mark.parametrize("optimizer", [partial(adamw, kind=MasterAdamW), chained])
def test_our_optimizers_take_the_state(tmp_path, optimizer):
    expected = their_run(tmp_path / "run")
    assert_close([continued(imported(tmp_path / "run", IN_ORDER), partial(Continued, optimizer))], expected)


def test_groups_with_the_same_settings_may_merge_and_frozen_weights_may_be_left_out(tmp_path):
    expected = their_run(tmp_path / "all", optimizer=one_group)
    trained = partial(Continued, lambda parameters: one_group([p for p in parameters if p.requires_grad]))
    assert_close([continued(imported(tmp_path / "all", IN_ORDER), trained)], expected)

    def undecayed(parameters):
        return torch.optim.AdamW([{"params": group["params"]} for group in groups(parameters)], lr=1e-2)

    expected = their_run(tmp_path / "two", optimizer=undecayed)
    assert_close([continued(imported(tmp_path / "two", IN_ORDER), partial(Continued, one_group))], expected)


def swapped(parameters):
    """Two weights of one shape change places."""
    parameters = list(parameters)
    parameters[2], parameters[4] = parameters[4], parameters[2]
    return adamw(parameters)


def test_state_that_could_belong_to_either_of_two_weights_needs_its_names(tmp_path, capsys):
    expected = their_run(tmp_path / "run", optimizer=swapped)
    with pytest.raises(CheckpointError, match="in more than one way"):
        continued(imported(shutil.copytree(tmp_path / "run", tmp_path / "copy"), IN_ORDER), partial(Continued, swapped))
    names = {parameter: name for name, parameter in built().named_parameters()}
    order = [names[parameter] for group in swapped(names).param_groups for parameter in group["params"]]
    for wrong, says in ((order[1:], "has 8 names"), (order[::-1], "of shape"), ([order[1], *order[1:]], "once")):
        (tmp_path / "order").write_text("\n".join(wrong))
        assert says in refusal(capsys, tmp_path / "run", "--order", tmp_path / "order")
    (tmp_path / "order").write_text("\n".join(order))
    assert_close([continued(imported(tmp_path / "run", "--order", tmp_path / "order"))], expected)


def test_no_order_is_assumed_where_shapes_cannot_tell(tmp_path, capsys):
    """The model's order fits these files too, and would give two weights each other's moments."""
    expected = their_run(run := tmp_path / "run", optimizer=swapped)
    assert "--order optimizer" in refusal(capsys, run) and "There is no modle" in refusal(capsys, run, "--order=modle")
    path = imported(run, "--order=optimizer")
    assert_close([continued(path, partial(Continued, swapped))], expected)
    with pytest.raises(CheckpointError, match="do not fit this optimizer's groups"):
        continued(path, partial(Continued, backwards))


def test_a_layer_that_never_had_a_gradient_leaves_the_models_order_certain(tmp_path):
    def with_pooler():
        (model := built()).pooler = nn.Linear(3, 3)
        return model

    expected = their_run(tmp_path / "run", build=with_pooler)
    assert_close([continued(imported(tmp_path / "run", IN_ORDER), partial(Continued, build=with_pooler))], expected)


def test_a_run_that_counted_no_steps_does_not_start_its_schedule_over(tmp_path, capsys):
    sgd = partial(torch.optim.SGD, lr=1e-2, momentum=0.9)
    expected = their_run(run := tmp_path / "run", optimizer=sgd)
    for flag in (IN_ORDER, "--no-optimizer"):
        assert "--step N. Its scheduler was stepped 4 times" in refusal(capsys, run, flag)
    with pytest.raises(UserWarning, match="learning rate of 0.006"):
        continued(imported(shutil.copytree(run, tmp_path / "copy"), IN_ORDER, "--step=0"), partial(Continued, sgd))
    assert_close([continued(imported(run, IN_ORDER, "--step=4"), partial(Continued, sgd))], expected)


@pytest.mark.parametrize("change", ["layers", "adapter"])
def test_a_trainers_model_need_not_be_as_its_class_builds_it(tmp_path, change):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def changed(seed):
        torch.manual_seed(0 if change == "adapter" else seed)
        sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
        model = transformers.MixtralForCausalLM(config)
        torch.manual_seed(seed)
        if change == "adapter":
            return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]), "mine")
        model.lm_head, model.value = nn.Linear(8, 3), nn.Linear(8, 1)
        return model

    class Idle(Continued):
        def validation_step(self, batch):
            pass

    (saved := changed(1)).save_pretrained(run := tmp_path / "run")
    (run / "trainer_state.json").write_text('{"global_step": 5}')
    torch.save(one_group(saved.parameters()).state_dict(), run / "optimizer.pt")
    module = Idle(build=partial(changed, 2))
    make_trainer().validate(module, loader(DATA), ckpt_path=imported(run, IN_ORDER), verbose=False)
    assert_close([weights(module.model)], weights(saved), 0)


def test_groups_of_the_same_shapes_are_told_apart_by_their_settings_or_refused(tmp_path):
    def stack():
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1))

    def by_layer(parameters, order=(0, 1, 2)):
        parameters = list(parameters)
        return torch.optim.AdamW([{"params": parameters[2 * n : 2 * n + 2], "lr": 0.01 / (n + 1)} for n in order])

    expected, path = their_run(tmp_path / "run", optimizer=by_layer, build=stack), imported(tmp_path / "run", IN_ORDER)
    with pytest.raises(CheckpointError, match="in more than one way"):
        continued(path, partial(Continued, by_layer, build=stack))
    path = imported(shutil.copytree(tmp_path / "run", tmp_path / "copy"), "--order=optimizer")
    assert_close([continued(path, partial(Continued, by_layer, build=stack))], expected)
    with pytest.raises(CheckpointError, match="do not fit this optimizer's groups"):
        continued(path, partial(Continued, partial(by_layer, order=(1, 0, 2)), build=stack))


@pytest.mark.parametrize(
    ("module", "says"),
    [
        (partial(Continued, one_group), "weight_decay=0.1 for model.layers.0.weight and weight_decay=0.0 for"),
        (partial(Continued, partial(adamw, kind=torch.optim.Adam)), "decays weights the other way"),
        (partial(Continued, partial(adamw, kind=torch.optim.Adamax)), "Adamax cannot continue"),
        (partial(Continued, lambda parameters: adamw(list(parameters)[:-1])), r"not hold \(model.head.bias\)"),
        (partial(Continued, scheduler=lambda it: torch.optim.lr_scheduler.StepLR(it, 9)), "of 0.006, .* gives 0.01"),
        (partial(Continued, scheduler=None), "this one has none"),
    ],
)
def test_a_run_that_would_go_on_otherwise_is_told(tmp_path, module, says):
    their_run(tmp_path / "run", flattened)
    with pytest.raises((CheckpointError, UserWarning), match=says):
        continued(imported(tmp_path / "run"), module)


def test_a_wrong_prefix_gets_the_right_one_and_no_other_strategy_takes_the_state_by_order(tmp_path):
    their_run(tmp_path / "run", flattened)
    with pytest.raises(CheckpointError, match="--prefix 'model'"):
        continued(imported(shutil.copytree(tmp_path / "run", tmp_path / "copy"), "--prefix=net"))
    with pytest.raises(KeyError, match="param_groups"):
        continued(consolidate(imported(tmp_path / "run"), tmp_path / "file"), strategy="auto")


@pytest.mark.parametrize("save", [numbered, flattened])
def test_fit_names_a_command_that_works_and_says_what_it_left(tmp_path, monkeypatch, capsys, save):
    monkeypatch.chdir(tmp_path)
    their_run(tmp_path / "my run", save)
    with pytest.raises(CheckpointError, match="holds some: my run"):
        continued(tmp_path)
    with pytest.raises(CheckpointError) as caught:
        continued(tmp_path / "my run")
    command = shlex.split(str(caught.value).splitlines()[-1])[1:]
    if save is numbered:
        assert main(command) == 1 and "--order model" in capsys.readouterr().err
        command.append(IN_ORDER)
    assert main(command) == main(["inspect", "imported.ckpt"]) == 0
    printed = capsys.readouterr().out
    assert "Step        4" in printed and "exp_avg, exp_avg_sq, step of 9" in printed and "imported from" in printed
    assert "Not carried random numbers" in printed and ("Not carried dataloader" in printed) == (save is flattened)
    assert main(["import", "my run", "imported.ckpt"]) == 1 and "exists already" in capsys.readouterr().err


class Schedule:
    pass


def test_unsafe_and_damaged_files_are_refused(tmp_path, capsys):
    their_run(run := tmp_path / "run")
    torch.save({"last_epoch": SAVED, "own": Schedule()}, run / "scheduler.bin")
    assert "--trust" in refusal(capsys, run)
    assert imported(run, "--trust", IN_ORDER).is_dir()
    data = (run / "optimizer.bin").read_bytes()
    moment = torch.load(run / "optimizer.bin")["state"][0]["exp_avg"].numpy().tobytes()
    (run / "optimizer.bin").write_bytes(data.replace(moment, moment[::-1]))
    assert "optimizer.bin is corrupt" in refusal(capsys, run, "--trust")
    (run / "optimizer.bin").unlink()
    assert "from_pretrained" in refusal(capsys, run)


@pytest.mark.parametrize(
    "strategy", [{"cpu_offload": True}, {"reshard_after_forward": False, "activation_checkpointing": True}]
)
def test_it_goes_on_beside_an_average_and_a_model_that_they_did_not_save(ranks, tmp_path, strategy):
    def with_encoder():
        (module := Continued()).encoder = nn.Linear(3, 3).requires_grad_(False)
        return module

    expected = their_run(tmp_path / "run")
    options = {"strategy": strategy, "callbacks": [EMAWeightAveraging(decay=0.0)]}
    assert_close(ranks(2, continued, imported(tmp_path / "run", IN_ORDER), with_encoder, **options), expected)


def test_the_weights_serve_without_the_optimizer(tmp_path):
    their_run(tmp_path / "run")
    path = imported(tmp_path / "run", "--no-optimizer", "--step=7")
    saved = built(1)
    load_model(saved, tmp_path / "run/model.safetensors")
    make_trainer().validate(module := Continued(), loader(DATA), ckpt_path=path, verbose=False)
    assert_close([weights(module.model)], weights(saved), 0)
    # One step of a new optimizer, at the eighth step's rate, on the second batch of its epoch.
    optimizer = torch.optim.AdamW(groups(saved.parameters()), lr=3e-3, betas=(0.8, 0.9))
    loss_of(saved, *DATA[7]).backward()
    optimizer.step()
    assert_close([continued(path)], weights(saved))


def test_an_fp16_run_keeps_its_scale_and_a_schedule_that_its_skips_held_back(tmp_path):
    their_run(tmp_path / "run")
    torch.save(torch.amp.GradScaler("cpu", 32, growth_interval=50).state_dict(), tmp_path / "run/scaler.pt")
    (tmp_path / "run/trainer_state.json").write_text('{"global_step": 5}')
    trainer = make_trainer("16-mixed", max_steps=6, max_epochs=None)
    trainer.fit(Continued(), loader(DATA), ckpt_path=imported(tmp_path / "run", IN_ORDER))
    assert (trainer.precision_plugin.loss_scale, trainer.lr_scheduler_configs[0].scheduler.last_epoch) == (32, 5)
