"""Checkpoints that Accelerate, transformers and DeepSpeed wrote are imported, and the run goes on as theirs does."""

import os
from functools import partial

import lightning as L
import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from lightning_mixedprec import MasterAdamW
from lightning_mixedprec.checkpoint import CheckpointError
from lightning_mixedprec.cli import main
from tests.checkpoint.foreign import (
    DATA,
    EPOCH,
    IN_ORDER,
    SAVED,
    STEPS,
    Continued,
    adamw,
    built,
    continued,
    groups,
    imported,
    loss_of,
    schedule,
)
from tests.ranks import rank, world
from tests.training import assert_close, loader, make_trainer, weights


def own_share(batch):
    return [column[rank() :: world()] for column in batch]


def join_the_ranks():
    os.environ.update(RANK=str(rank()), WORLD_SIZE=str(world()), LOCAL_WORLD_SIZE=str(world()))


def gathered_weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return weights(model)


def named_by_fit(folder):
    with pytest.raises(CheckpointError, match="lightning-mixedprec import"):
        continued(folder)
    return folder


# Accelerate


def accelerate_run(folder, fsdp, **saving):
    from accelerate import Accelerator
    from accelerate.utils import FullyShardedDataParallelPlugin, save_fsdp_model, save_fsdp_optimizer

    join_the_ranks()
    accelerator, model = Accelerator(cpu=True), built()
    if fsdp:  # `prepare` shards only on a GPU, so this calls what `save_state` would
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=fsdp)
        optimizer = adamw(fully_shard(model).parameters())
        scheduler = schedule(optimizer)
    else:
        optimizer = adamw(model.parameters())
        # Accelerate steps a scheduler once for each rank.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / world() / 10)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for step, batch in enumerate(DATA, 1):
        accelerator.backward(loss_of(model, *own_share(batch)))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step == SAVED and fsdp:
            save_fsdp_model(plugin, accelerator, model, folder, **saving)
            save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, **saving)
        elif step == SAVED:
            accelerator.save_state(folder, **saving)
    return weights(getattr(model, "module", model))


@pytest.mark.parametrize(
    ("fsdp", "saving"),
    [(None, {}), (None, {"safe_serialization": False}), ("SHARDED_STATE_DICT", {}), ("FULL_STATE_DICT", {})],
)
def test_accelerate(two_ranks, tmp_path, fsdp, saving):
    expected = two_ranks.run(accelerate_run, tmp_path / "run", fsdp, **saving)[0]
    path = imported(named_by_fit(tmp_path / "run"), *([] if fsdp else [IN_ORDER]))
    assert_close([continued(path)], expected)
    assert_close(two_ranks.run(continued, path), expected)


def test_accelerate_with_two_models(tmp_path):
    from accelerate import Accelerator

    def step(models, optimizers, batch, backward):
        for model, optimizer in zip(models, optimizers, strict=True):
            backward(loss_of(model, *batch))
            optimizer.step(), optimizer.zero_grad()

    class Pair(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = torch.nn.ModuleList([built(7), built(8)]), False

        def training_step(self, batch):
            step(self.model, self.optimizers(), batch, self.manual_backward)

        def configure_optimizers(self):
            return [adamw(model.parameters()) for model in self.model]

    accelerator, models = Accelerator(cpu=True), torch.nn.ModuleList([built(0), built(1)])
    prepared = accelerator.prepare(*models, *(adamw(model.parameters()) for model in models))
    for number, batch in enumerate(DATA, 1):
        step(prepared[:2], prepared[2:], batch, accelerator.backward)
        if number == SAVED:
            accelerator.save_state(tmp_path / "run")
    path = imported(tmp_path / "run", "--prefix=model.0", "--prefix=model.1", "--order=optimizer")
    assert_close([continued(path, Pair, max_steps=2 * STEPS)], weights(models))


# transformers' Trainer

TOKENS = torch.randint(32, (12, 6), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def language_model(kind, seed):
    torch.manual_seed(0 if kind == "lora" else seed)  # an adapter's checkpoint has no base
    if kind == "experts":  # whose files name and split them otherwise than its modules do
        config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
        return transformers.MixtralForCausalLM(config)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True))
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear")) if kind == "lora" else model


def trainer_run(folder, kind, **options):
    from accelerate.state import AcceleratorState

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    AcceleratorState._reset_state(reset_partial_state=True)
    if world() > 1:
        join_the_ranks()
    settings = {"max_steps": STEPS, "save_steps": SAVED, "warmup_steps": 2, "learning_rate": 1e-2, "weight_decay": 0.1}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-5}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    model, arguments = language_model(kind, 0), transformers.TrainingArguments(folder, **settings | options)
    InOrder(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]).train()
    return gathered_weights(model)


def language_run(path, kind):
    class Module(Continued):
        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

    scheduler = partial(transformers.get_linear_schedule_with_warmup, num_warmup_steps=2, num_training_steps=STEPS)
    # Its groups come in the other order, and with other settings.
    module = Module(
        lambda parameters: torch.optim.AdamW([g for g in groups(parameters)[::-1] if g["params"]], lr=1e-2),
        scheduler,
        partial(language_model, kind, 1),
    )
    data = DataLoader(TOKENS, 2 // world(), sampler=DistributedSampler(TOKENS, world(), rank(), shuffle=False))
    trainer = make_trainer(max_steps=STEPS, max_epochs=None, accumulate_grad_batches=2, gradient_clip_val=1.0)
    trainer.fit(module, data, ckpt_path=path)
    return weights(module.model)


@pytest.mark.parametrize("kind", ["tied", "experts", "lora"])
def test_transformers_trainer(two_ranks, tmp_path, kind):
    expected = trainer_run(tmp_path, kind)
    path = imported(named_by_fit(tmp_path / f"checkpoint-{SAVED}"), IN_ORDER)
    assert_close([language_run(path, kind)], expected)
    assert_close(two_ranks.run(language_run, path, kind), expected)


# DeepSpeed


def deepspeed_run(folder, stage, dtype=None, own_adam=False, **zero):
    """The weights at the end; and at the save, each master with its moments, as DeepSpeed itself gathers them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    join_the_ranks()
    model = built()
    config = {"train_batch_size": 8, "gradient_clipping": 0.0, "zero_optimization": {"stage": stage, **zero}}
    config |= {dtype: {"enabled": True, **({"initial_scale_power": 6} if dtype == "fp16" else {})}} if dtype else {}
    if own_adam:
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-2, "betas": [0.8, 0.9]}}
    given = {"model_parameters": groups(model.parameters())} if own_adam else {"optimizer": adamw(model.parameters())}
    engine, *_ = deepspeed.initialize(model=model, config=config, lr_scheduler=schedule, **given)
    state = {}
    for step, batch in enumerate(DATA, 1):
        x, y = own_share(batch)
        engine.backward(loss_of(engine, x.to(model.head.weight.dtype), y))
        engine.step()
        if step == SAVED:
            engine.save_checkpoint(folder, client_state={"tokens": 3})
            if stage in (1, 2):  # by itself it can gather only the first group's state
                engine.optimizer._relink_hp_params_optimizer_state()
            for name, p in model.named_parameters():
                if p.requires_grad and stage and dtype:
                    moments = [safe_get_full_optimizer_state(p, field) for field in ("exp_avg", "exp_avg_sq")]
                    state[f"model.{name}"] = [each.clone() for each in (safe_get_full_fp32_param(p), *moments)]
    return gathered_weights(model), state


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (0, {}),
        (1, {}),
        (2, {"round_robin_gradients": True}),
        (2, {"own_adam": True}),
        (3, {}),
        (3, {"sub_group_size": 60, "stage3_param_persistence_threshold": 0}),
    ],
)
def test_deepspeed(two_ranks, tmp_path, stage, options):
    expected, _ = two_ranks.run(deepspeed_run, tmp_path / "run", stage, **options)[0]
    path = imported(named_by_fit(tmp_path / "run"), *([] if stage else [IN_ORDER]))
    assert_close([continued(path, partial(Continued, partial(adamw, kind=MasterAdamW)))], expected)
    assert_close(two_ranks.run(continued, path), expected)


def has_fp16():
    from deepspeed import get_accelerator

    return get_accelerator().is_fp16_supported()


def state_on_resuming(path, precision):
    """Each weight's exact value and its moments, before the first step."""
    from lightning_mixedprec.optim.masters import master_of
    from tests.training import whole

    found = {}

    class Looking(Continued):
        def on_train_start(self):
            found["scale"] = self.trainer.precision_plugin.loss_scale
            state = self.trainer.optimizers[0].state
            for name, p in self.named_parameters():
                if p.requires_grad:
                    values = master_of(p, state[p]), state[p]["exp_avg"], state[p]["exp_avg_sq"]
                    found[name] = list(map(whole, values))

    return continued(path, partial(Looking, partial(adamw, kind=MasterAdamW)), precision=precision), found


@pytest.mark.parametrize(("stage", "dtype"), [(0, "bf16"), (0, "fp16"), (1, "bf16"), (2, "fp16"), (3, "bf16")])
def test_deepspeeds_masters_and_moments_arrive_bit_for_bit(two_ranks, tmp_path, stage, dtype):
    if dtype == "fp16" and not two_ranks.run(has_fp16)[0]:
        pytest.skip("DeepSpeed refuses fp16 on this CPU")
    expected, state = two_ranks.run(deepspeed_run, tmp_path / "run", stage, dtype)[0]
    precision = {"bf16": "bf16-true", "fp16": "16-mixed"}[dtype]
    result, found = two_ranks.run(state_on_resuming, imported(tmp_path / "run"), precision)[0]
    assert found.pop("scale") == (64 if dtype == "fp16" else 1)
    assert all(not torch.equal(master, master.half().float()) for master, *_ in found.values())
    if stage:  # without ZeRO, DeepSpeed has no call that gathers them
        torch.testing.assert_close(found, state, rtol=0, atol=0)
    # The two round differently from here on.
    torch.testing.assert_close(result, expected, rtol=0, atol=5e-3, check_dtype=False)


def test_deepspeeds_loss_scale_and_the_entries_that_lightning_gives_it(two_ranks, tmp_path):
    """`DeepSpeedStrategy` needs a GPU, so this hands the engine what that would."""

    def run():
        import deepspeed
        from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

        join_the_ranks()
        trainer = make_trainer(strategy="ddp", max_epochs=1)
        trainer.fit(Continued(), loader(EPOCH))
        entries = trainer._checkpoint_connector.dump_checkpoint()
        del entries["state_dict"], entries["optimizer_states"]
        module = Continued()
        config = {"train_batch_size": 8, "gradient_clipping": 0.0, "zero_optimization": {"stage": 2}}
        optimizer = adamw(module.parameters())
        engine, *_ = deepspeed.initialize(model=module, config=config, optimizer=optimizer, lr_scheduler=schedule)
        module.forward = module.model.forward
        for step, batch in enumerate(EPOCH * 3, 1):
            engine.backward(loss_of(engine, *own_share(batch)))
            engine.step()
            if step == len(EPOCH):
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(engine.optimizer, "loss_scaler", DynamicLossScaler(32, 50, 1, 1, False))
                    patch.setattr(engine.optimizer, "dynamic_loss_scale", True)
                    engine.save_checkpoint(tmp_path / "run", "checkpoint", client_state=entries)
        return weights(module.model)

    expected = two_ranks.run(run)[0]
    path = imported(named_by_fit(tmp_path / "run"))
    assert_close(two_ranks.run(continued, path, max_steps=-1, max_epochs=3), expected)
    assert state_on_resuming(path, "16-mixed")[1]["scale"] == 32


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_files_of_two_saves_or_too_few_are_refused(two_ranks, tmp_path, capsys, stage):
    two_ranks.run(deepspeed_run, tmp_path / "run", stage)
    file = next((tmp_path / "run").glob("*/zero_pp_rank_1_*optim_states.pt"))
    content = torch.load(file, weights_only=False)
    inner = content["optimizer_state_dict"]
    if stage == 2:
        inner["single_partition_of_fp32_groups"][0] += 0.01
    else:
        inner["optimizer_state_dict"]["state"][0]["step"] += 1
    torch.save(content, file)
    assert main(["import", str(tmp_path / "run"), str(tmp_path / "out")]) == 1
    assert "of one save" in capsys.readouterr().err and not (tmp_path / "out").exists()
    file.unlink()
    assert main(["import", str(tmp_path / "run"), str(tmp_path / "out")]) == 1
    assert "of 1 rank(s) instead of 2" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "stage"), [("tied", 2), ("lora", 2), ("lora", 3)])
def test_transformers_trainer_over_deepspeed(two_ranks, tmp_path, kind, stage):
    def run():
        sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        config = {**sizes, "gradient_clipping": "auto", "zero_optimization": {"stage": stage}}
        # With no GPU, the Trainer gives both ranks the whole batch.
        return trainer_run(tmp_path, kind, deepspeed=config, use_cpu=False)

    expected = two_ranks.run(run)[0]
    two_ranks.close()  # Accelerate's state stays in the processes
    assert (tmp_path / f"checkpoint-{SAVED}/latest").is_file()
    assert_close(two_ranks.run(language_run, imported(tmp_path / f"checkpoint-{SAVED}"), kind), expected)


# torchtitan


def torchtitan_run(folder):
    """Its own optimizers, schedule and checkpointer, around our small model."""
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
    from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

    model, settings = fully_shard(built()), {"lr": 1e-2, "betas": (0.8, 0.9)}
    kinds = [AdamW.Config(pattern="bias", weight_decay=0.0, **settings), AdamW.Config(pattern=".", **settings)]
    optimizers = OptimizersContainer.Config(optimizers=kinds).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=0).build(optimizers=optimizers, training_steps=10)
    checkpointer = CheckpointManager.Config(interval=SAVED, keep_latest_k=0).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={"train_state": {"step": SAVED, "ntokens_seen": 1}},
        sd_adapter=None,
        base_folder=str(folder),
    )
    for step, batch in enumerate(DATA, 1):
        loss_of(model, *own_share(batch)).backward()
        optimizers.step(), schedulers.step(), optimizers.zero_grad()
        checkpointer.save(step)
    return weights(model)


def test_torchtitan(two_ranks, tmp_path):
    expected = two_ranks.run(torchtitan_run, tmp_path)[0]
    path = imported(named_by_fit(tmp_path / f"checkpoint/step-{SAVED}"))
    assert_close([continued(path)], expected)
    assert_close(two_ranks.run(continued, path), expected)
