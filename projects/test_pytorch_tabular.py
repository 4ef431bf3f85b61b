"""pytorch-tabular reads its best checkpoint with `torch.load`, into the module that it trained, and calls that."""

import numpy as np
import pandas as pd
import pytest

from projects.common import TRAINER, is_sharded, outcome
from tests.ranks import rank


def program(strategy, name, options):
    from pytorch_tabular import TabularModel, models
    from pytorch_tabular.config import DataConfig, ExperimentRunManager, OptimizerConfig, TrainerConfig

    import lightning_mixedprec.pytorch_lightning  # noqa: F401

    generator = np.random.default_rng(0)
    table = pd.DataFrame({"a": generator.normal(size=96), "b": generator.normal(size=96), "kind": list("xyz") * 32})
    table["target"] = table.a - table.b + (table.kind == "x")
    # Ranks that start together would race for the file in which it numbers its runs.
    ExperimentRunManager.__init__.__defaults__ = (f".runs/{rank()}.yml",)
    model = TabularModel(
        data_config=DataConfig(target=["target"], continuous_cols=["a", "b"], categorical_cols=["kind"]),
        model_config=getattr(models, name)(task="regression", **options),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(
            batch_size=8, max_epochs=3, progress_bar="none", trainer_kwargs={**TRAINER, "strategy": strategy}
        ),
        verbose=False,
        suppress_lightning_logger=True,
    )
    model.fit(table[:64], table[64:])
    assert model.trainer.checkpoint_callback.best_model_path
    [scores] = model.evaluate(table[64:], verbose=False)
    predictions = [*model.predict(table[64:]).to_numpy().flat, scores["test_loss"]]
    return outcome(is_sharded(model.model), model.model, predictions)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CategoryEmbeddingModelConfig", {"layers": "8-8"}),
        ("FTTransformerConfig", {"input_embed_dim": 8, "num_heads": 2, "num_attn_blocks": 2}),
    ],
)
def test_pytorch_tabular(equals_ddp, name, options):
    equals_ddp(program, "mixedprec_fsdp2_full_checkpoints", name, options, ddp="ddp_find_unused_parameters_true")
