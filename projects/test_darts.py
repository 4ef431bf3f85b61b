"""darts builds its own Trainers, with a `CheckpointIO` plugin."""

import os

import pytest

from projects.common import TRAINER, daily_series, is_sharded, outcome


def program(strategy, name, options):
    from darts import TimeSeries, models

    import lightning_mixedprec.pytorch_lightning  # noqa: F401

    series = [TimeSeries.from_dataframe(frame, "ds", "y") for _, frame in daily_series().groupby("unique_id")]
    os.makedirs("model", exist_ok=True)  # the ranks would race to make it
    model = getattr(models, name)(
        input_chunk_length=8,
        output_chunk_length=4,
        n_epochs=3,
        batch_size=32,
        random_state=0,
        work_dir=".",
        model_name="model",
        save_checkpoints=True,
        pl_trainer_kwargs={**TRAINER, "strategy": strategy},
        **options,
    )
    model.fit([one[:48] for one in series], val_series=[one[40:] for one in series])
    fitted = model.model
    last = model.predict(4, series)
    best = type(model).load_from_checkpoint("model", ".", best=True)
    forecasts = [*last, *best.predict(4, series)]
    return outcome(is_sharded(fitted), best.model, [forecast.values() for forecast in forecasts])


@pytest.mark.parametrize(
    ("name", "options", "ddp"),
    [
        ("NBEATSModel", {"num_stacks": 2, "num_layers": 2, "layer_widths": 8}, "ddp_find_unused_parameters_true"),
        ("BlockRNNModel", {"model": "LSTM", "hidden_dim": 8}, "ddp"),
    ],
)
def test_darts(equals_ddp, name, options, ddp):
    equals_ddp(program, "mixedprec_fsdp2_full_checkpoints", name, options, ddp=ddp)
