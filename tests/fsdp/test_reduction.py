"""16-bit gradients that are exchanged give the sums of a reduce-scatter in fp32, for half the bytes."""

import lightning as L
import pytest
from torch import nn

from benchmarks.counting import Collectives
from lightning_mixedprec import make_plan
from lightning_mixedprec.planning.presets import Preset, exchanges_gradients
from lightning_mixedprec.planning.settings import MeshShape
from tests.device import CUDA
from tests.fsdp import habits
from tests.training import Task, assert_close, batches, loader, make_trainer, weights

pytestmark = pytest.mark.core


def trained(make, exchanges, precision, strategy, accumulate):
    counted = Collectives()

    class Choosing(L.Callback):
        def on_train_start(self, trainer, module):
            for group in trainer.strategy._runtime.model.groups:
                assert group.reduction.exchanges != CUDA
                group.reduction.exchanges = exchanges
            counted.__enter__()

        def on_train_end(self, *unused):
            counted.__exit__(None, None, None)

    options = {"callbacks": [Choosing()], "accumulate_grad_batches": accumulate}
    trainer = make_trainer(precision, strategy, {"init_scale": 8}, **options)
    trainer.fit(module := make(), loader(batches(4, size=12)))
    return weights(module), counted.received["reduce_scatter"]


@pytest.mark.parametrize(
    ("size", "make", "precision", "strategy", "accumulate", "shares"),
    [
        (2, Task, "bf16-mixed", {}, 1, (0.5, 0.5)),
        (3, Task, "16-mixed", {}, 2, (0.5, 0.5)),
        (2, Task, "bf16-true", {}, 1, (0.5, 0.5)),
        (2, Task, "bf16-mixed", {"keep_fp32": [nn.LayerNorm]}, 1, (0.51, 0.55)),
        (2, habits.Uneven, "bf16-mixed", {"reshard_after_forward": False}, 1, (0.5, 0.5)),
        (2, habits.Uneven, "bf16-mixed", {"reshard_after_forward": False, "reduce_every": "step"}, 2, (1, 1)),
        (2, Task, "32-true", {}, 1, (1, 1)),
    ],
)
def test_the_weights_are_those_of_a_reduce_scatter(ranks, size, make, precision, strategy, accumulate, shares):
    ours, stock = (
        ranks(size, trained, make, exchanges, precision, strategy, accumulate) for exchanges in (True, False)
    )
    # Two terms have one sum, and more have one for each order.
    assert_close([found for found, _ in ours], stock[0][0], 0 if size == 2 else 1e-3)
    assert shares[0] <= round(ours[0][1] / stock[0][1], 3) <= shares[1]


@pytest.mark.parametrize(
    ("backend", "preset", "mesh", "exchanges"),
    [
        ("gloo", None, MeshShape(16), True),
        ("nccl", None, MeshShape(8), False),
        ("nccl", "speed", MeshShape(8, replicate=4), True),
        ("nccl", "speed", MeshShape(16), False),
        ("nccl", "speed", MeshShape(8, tensor=2), False),
    ],
)
def test_nccl_exchanges_only_for_speed_within_a_node(backend, preset, mesh, exchanges):
    assert exchanges_gradients(backend, Preset.parse(preset), 8, mesh) == exchanges


def test_the_plan_counts_half_the_bytes():
    model = nn.Linear(64, 64, device="meta")
    wide, narrow = (make_plan(model, "bf16-mixed", ranks=8, exchanges=on).budget().traffic for on in (False, True))
    assert 2 * narrow.reduce_scatter == wide.reduce_scatter and narrow.gather == wide.gather
