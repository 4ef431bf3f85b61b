"""neuralforecast builds its own Trainers, predicts on one device, and saves from rank 0 alone."""

import pytest
import torch.distributed as dist

from projects.common import TRAINER, daily_series, is_sharded, outcome

MODELS = {"NHITS": {"mlp_units": 3 * [[8, 8]]}, "LSTM": {"encoder_hidden_size": 8, "decoder_hidden_size": 8}}
DDP = "ddp_find_unused_parameters_true"


def fit(strategy, name, callback):
    from neuralforecast import NeuralForecast, models

    import lightning_mixedprec.pytorch_lightning  # noqa: F401

    model = getattr(models, name)(
        h=4,
        input_size=8,
        max_steps=6,
        val_check_steps=2,
        batch_size=2,
        windows_batch_size=8,
        strategy=strategy,
        enable_checkpointing=True,
        callbacks=[callback],
        logger=False,
        **TRAINER,
        **MODELS[name],
    )
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(daily_series().drop(columns="day"), val_size=4)
    return forecaster


def best_and_predict(strategy, name):
    from pytorch_lightning.callbacks import ModelCheckpoint

    forecaster = fit(strategy, name, ModelCheckpoint("checkpoints", monitor="ptl/val_loss"))
    [fitted] = forecaster.models
    sharded = is_sharded(fitted)
    best = type(fitted).load_from_checkpoint(fitted.trainer_kwargs["callbacks"][0].best_model_path, weights_only=False)
    fitted.trainer_kwargs["use_distributed_sampler"] = False  # `predict` expects every series on every rank
    on_all_ranks = forecaster.predict()[name]
    fitted.trainer_kwargs.update(strategy="auto", devices=1)  # what it does by itself where there are several GPUs
    return outcome(sharded, best, [on_all_ranks, forecaster.predict()[name]])


def save_and_load(strategy):
    from neuralforecast import NeuralForecast
    from pytorch_lightning.callbacks import LambdaCallback

    sharded = []

    def unshard(trainer, module):
        sharded.append(is_sharded(module))
        if strategy != DDP:
            trainer.strategy.unshard_model()

    fit(strategy, "NHITS", LambdaCallback(on_fit_end=unshard)).save("saved")
    dist.barrier()
    loaded = NeuralForecast.load("saved")
    loaded.models[0].trainer_kwargs.update(accelerator="cpu", strategy="auto", devices=1)
    return outcome(sharded[0], loaded.models[0], loaded.predict()["NHITS"])


@pytest.mark.parametrize("name", MODELS)
def test_best_checkpoint_and_predict(equals_ddp, name):
    equals_ddp(best_and_predict, "mixedprec_fsdp2", name, ddp=DDP)


def test_its_own_save_after_unsharding(equals_ddp):
    equals_ddp(save_and_load, "mixedprec_fsdp2", ddp=DDP)
