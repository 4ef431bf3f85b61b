"""pytorch-forecasting's tutorial: fit, `load_from_checkpoint` of the best, and `predict` with a Trainer of its own."""

import lightning as L
import pytest

from projects.common import TRAINER, daily_series, is_sharded, outcome


def program(strategy, name, options):
    import pytorch_forecasting

    L.seed_everything(0, verbose=False)
    frame = daily_series()
    training = pytorch_forecasting.TimeSeriesDataSet(
        frame[frame.day < 60],
        time_idx="day",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=8,
        max_prediction_length=4,
        time_varying_unknown_reals=["y"],
    )
    validation = type(training).from_dataset(training, frame, predict=True).to_dataloader(train=False, batch_size=2)
    kind = getattr(pytorch_forecasting, name)
    module = kind.from_dataset(training, learning_rate=1e-2, **options)
    checkpoint = L.pytorch.callbacks.ModelCheckpoint("checkpoints", monitor="val_loss")
    trainer = L.Trainer(
        strategy=strategy, max_epochs=3, gradient_clip_val=0.1, callbacks=checkpoint, logger=False, **TRAINER
    )
    trainer.fit(module, training.to_dataloader(train=True, batch_size=32), validation)
    best = kind.load_from_checkpoint(checkpoint.best_model_path, weights_only=False)
    return outcome(is_sharded(module), best, best.predict(validation, trainer_kwargs={"accelerator": "cpu"}))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        # The gradient of attention's key bias is only rounding error, which Adam would turn into steps.
        ("TemporalFusionTransformer", {"hidden_size": 8, "attention_head_size": 2, "optimizer": "sgd"}),
        ("NHiTS", {"hidden_size": 8}),
    ],
)
def test_pytorch_forecasting(equals_ddp, name, options):
    equals_ddp(program, "mixedprec_fsdp2", name, options, ddp="ddp_find_unused_parameters_true")
