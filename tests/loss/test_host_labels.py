"""A run copies its batches' integers on the host only while a loss may want them."""

from functools import partial

import pytest
import torch

from lightning_mixedprec import linear_cross_entropy
from lightning_mixedprec.loss import host_labels
from lightning_mixedprec.loss.host_labels import KeepingLabels, most_counted
from tests.training import Task, batches, fit


def moved_labels():
    with KeepingLabels():
        return torch.tensor([1, -100, 2], device="cpu").to("meta")


class Probing(Task):
    def __init__(self, fused, found):
        super().__init__()
        self.fused, self.found = fused, found

    def loss(self, x, y, index):
        moved_labels()  # on a CPU the strategy moves nothing
        if self.fused and index == 0:
            linear_cross_entropy(x, x.detach(), x.new_zeros(len(x), dtype=torch.int64))
        return super().loss(x, y, index)

    def on_train_end(self):
        self.found += [most_counted(moved_labels(), -100) for _ in range(2)]


@pytest.mark.parametrize(("fused", "expected"), [(True, [2, 2]), (False, [None, 2])])
def test_copies_stop_in_a_run_with_no_fused_loss_until_one_asks(monkeypatch, fused, expected):
    monkeypatch.setattr(host_labels, "_PATIENCE", 3)
    fit(partial(Probing, fused, found := []), batches(4))
    assert found == expected
