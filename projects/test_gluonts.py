"""GluonTS reads its best checkpoint with `torch.load`, into the module that it trained, and calls that."""

import lightning as L
import pytest

from projects.common import TRAINER, daily_series, is_sharded, outcome
from tests.ranks import rank


def program(strategy, name, options):
    import gluonts.torch
    from gluonts.dataset.pandas import PandasDataset

    data = PandasDataset.from_long_dataframe(daily_series(), item_id="unique_id", timestamp="ds", target="y", freq="D")
    L.seed_everything(rank(), verbose=False)  # each rank samples its own windows
    estimator = getattr(gluonts.torch, name)(
        prediction_length=4,
        context_length=8,
        batch_size=4,
        num_batches_per_epoch=2,
        trainer_kwargs={**TRAINER, "strategy": strategy, "max_epochs": 3, "logger": False},
        **options,
    )
    trained = estimator.train_model(data, validation_data=data)
    assert trained.trainer.state.finished  # it carries on from the best checkpoint if `fit` raises
    L.seed_everything(0, verbose=False)
    forecasts = [forecast.mean for forecast in trained.predictor.predict(data)]
    return outcome(is_sharded(trained.trained_net), trained.trained_net, forecasts)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DeepAREstimator", {"freq": "D", "hidden_size": 8, "lags_seq": [1, 7]}),
        ("SimpleFeedForwardEstimator", {"hidden_dimensions": [8, 8]}),
    ],
)
def test_gluonts(equals_ddp, name, options):
    equals_ddp(program, "mixedprec_fsdp2_full_checkpoints", name, options, ddp="ddp_find_unused_parameters_true")
