"""The monitor's counts against hand counts. Its clock is one that the tests move, so no time is judged."""

import logging
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, ThroughputMonitor
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_mixedprec import SpeedMonitor
from lightning_mixedprec.callbacks import speed_monitor
from lightning_mixedprec.callbacks.speed import clock
from lightning_mixedprec.core.flops import peak_flops
from tests.device import CUDA, SIMULATED
from tests.ranks import rank
from tests.training import Logged, Task, assert_close, batches, loader, make_trainer, weights

ROWS, LENGTH, WIDE, INNER, CLASSES, LAYERS = 2, 32, 32, 48, 96, 2
TOKENS = ROWS * LENGTH
TEXT = {
    "vocab_size": CLASSES,
    "hidden_size": WIDE,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}


class Ticking(L.Callback):
    """A batch takes one second."""

    now = 0.0

    def on_train_batch_start(self, *unused):
        Ticking.now += 1


def monitored(module, data, strategy=None, monitor=None, validation=None, callbacks=(), **options):
    """The values that are logged last."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "perf_counter", lambda: Ticking.now)
        callbacks = [Ticking(), monitor or SpeedMonitor(), logged := Logged(), *callbacks]
        trainer = make_trainer(strategy=strategy, callbacks=callbacks, log_every_n_steps=1, **options)
        trainer.fit(module, data if isinstance(data, DataLoader) else DataLoader(data, None), validation)
    return logged.rows[-1]


class Pretrained(Task):
    def __init__(self, family, auto="AutoModelForCausalLM", **sizes):
        import transformers

        config = transformers.AutoConfig.for_model(family, **sizes)
        super().__init__(partial(getattr(transformers, auto).from_config, config))

    def training_step(self, batch, index):
        return self.model(**batch).loss


def text(length=LENGTH, **more):
    tokens = torch.randint(3, CLASSES, (ROWS, length))
    return {"input_ids": tokens, "labels": tokens.index_fill(1, torch.arange(length // 2), -100), **more}


def llama_flops(length=LENGTH, mlp=3 * WIDE * INNER, rows=ROWS):
    weights = LAYERS * (3 * WIDE * WIDE + mlp) + WIDE * CLASSES
    return 6 * weights * rows * length + 12 * LAYERS * rows * length**2 * WIDE


def llama():
    return Pretrained("llama", **TEXT), text(), llama_flops()


def mixtral():
    module = Pretrained("mixtral", **TEXT, num_local_experts=8, num_experts_per_tok=2)
    return module, text(), llama_flops(mlp=2 * 3 * WIDE * INNER + 8 * WIDE)


def pictures():
    return {"pixel_values": torch.randn(ROWS, 3, 32, 32), "labels": torch.zeros(ROWS, dtype=torch.int64)}


def vit():
    module = Pretrained("vit", "AutoModelForImageClassification", **TEXT, image_size=32, patch_size=4)
    blocks = LAYERS * (6 * 65 * (4 * WIDE * WIDE + 2 * WIDE * INNER) + 12 * 65**2 * WIDE)
    return module, pictures(), ROWS * (blocks + 4 * 64 * 48 * WIDE + 6 * WIDE * 2)


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    module = Pretrained("resnet", "AutoModelForImageClassification", **sizes)
    stem = 16**2 * 8 * 3 * 49  # which has no gradient to pass on
    stages = 8**2 * 2 * 8 * 8 * 9 + 4**2 * 16 * (8 * 9 + 16 * 9 + 8)
    return module, pictures(), ROWS * (4 * stem + 6 * stages + 6 * 16 * 2)


@pytest.mark.parametrize(
    ("size", "make", "strategy"),
    [
        *((1, make, {}) for make in (llama, mixtral, vit, resnet)),
        (2, llama, {"preset": "memory"}),
        (2, mixtral, {"activation_checkpointing": True}),
        pytest.param(1, llama, {"compile_blocks": {"backend": "aot_eager"}, "activation_checkpointing": True}),
    ],
)
def test_flops_are_a_hand_count(ranks, size, make, strategy):
    def run():
        module, batch, expected = make()
        return monitored(module, [batch] * 4, strategy, use_distributed_sampler=False), expected

    for found, expected in ranks(size, run):
        assert found["tflops"] * 1e12 == pytest.approx(expected, rel=0.01)
        assert found["samples_per_second"] == ROWS * size
        assert found.get("tokens_per_second") == (TOKENS * size if make in (llama, mixtral) else None)
        assert "mfu" not in found


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_other_lengths_and_padding_count_as_they_are(attention):
    mask = torch.ones(ROWS, 2 * LENGTH, dtype=torch.int64)
    mask[1, 8:] = 0
    data = [text(), *[text(2 * LENGTH, attention_mask=mask)] * 3]
    module = Pretrained("llama", **TEXT, attn_implementation=attention)
    module.training_step = lambda batch, *unused: module.model(**batch[0]).loss
    found = monitored(module, [(batch, 0) for batch in data], monitor=SpeedMonitor(peak_tflops="1e-3"))
    expected = llama_flops(2 * LENGTH, rows=1) + llama_flops(8, rows=1)
    assert found["tokens_per_second"] == 2 * LENGTH + 8
    assert (found["tflops"] * 1e12, found["mfu"] * 1e9) == pytest.approx((expected, expected), rel=0.01)


class Fetching(Task):
    def training_step(self, dataloader_iter):
        return self.model(next(dataloader_iter)[0][0].to(self.device)).sum()


class IdleAtFirst(Task):
    def training_step(self, batch, index):
        return [None, self.model(batch[0]).sum()][index > 2]


class WithClosure(Task):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().step(lambda: self.manual_backward(self.model(batch[0]).sum()))


@pytest.mark.filterwarnings("ignore:.*dataloader_iter", "ignore:.*returned `None`")
def test_other_kinds_of_step_under_one_monitor():
    monitor = SpeedMonitor()
    for width, kind in enumerate((Fetching, IdleAtFirst, WithClosure), 1):
        found = monitored(kind(partial(nn.Linear, 8, width)), batches(6), monitor=monitor)
        assert found["tflops"] * 1e12 == pytest.approx(4 * 8 * 8 * width), kind


def test_a_recurrent_layer():
    class Recurring(Task):
        def loss(self, x, y, index):
            return self.model(x.requires_grad_())[0].sum()

    found = monitored(Recurring(partial(nn.LSTM, 8, 16, batch_first=True)), batches(4, shape=(40, 8)))
    assert found["tflops"] * 1e12 == pytest.approx(6 * 8 * 40 * 4 * 16 * (8 + 16), rel=0.03)


def test_a_thaw_is_counted_again():
    class Thawing(Task):
        def on_train_batch_start(self, batch, index):
            self.model[1].requires_grad_(index >= self.at)

    def flops(at):
        module = Thawing(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)))
        module.at = at
        return monitored(module, batches(8))["tflops"] * 1e12

    assert flops(3) - flops(99) == pytest.approx(2 * 8 * 8 * 8, rel=1e-3)


def test_the_slowest_loader_and_the_fullest_rank_are_logged(ranks):
    def slowly(batch):
        Ticking.now += 3 * rank()
        return batch

    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(speed_monitor, "_peak_memory", lambda device: 1000 * (1 + rank()))
            return monitored(Task(), DataLoader(batches(4), None, collate_fn=slowly), use_distributed_sampler=False)

    for found in ranks(2, run):
        assert (found["data_wait"], found["peak_memory"], found["samples_per_second"]) == (0.75, 2000, 4)


def test_tensor_parallel_ranks_count_their_batch_once(ranks):
    class Split(Task):
        def configure_model(self):
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(self.model.layers[0], self.device_mesh["tensor_parallel"], plan)

    def run():
        return monitored(Split(), batches(4), {"tensor_parallel_size": 2}, use_distributed_sampler=False)

    assert [found["samples_per_second"] for found in ranks(2, run)] == [8, 8]


def test_the_last_line_says_where_the_time_went(tmp_path, caplog):
    class Slow(Task):
        def validation_step(self, batch, index):
            Ticking.now += 5

        def on_save_checkpoint(self, checkpoint):
            Ticking.now += 7

    saving = {"callbacks": [ModelCheckpoint(tmp_path)], "enable_checkpointing": True}
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        found = monitored(Slow(), batches(8), validation=loader(batches(1)), **saving)
    assert (
        "8 batches took 20.0 s: 30% steps, 10% the first batches, 25% validation, 35% checkpoints. 8.0 samples/s"
        in (caplog.text)
    )
    assert found["peak_memory"] > 0


@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_changes_no_result_and_leaves_nothing_behind(ranks, accumulate):
    def run(callbacks):
        trainer = make_trainer(callbacks=callbacks, accumulate_grad_batches=accumulate, log_every_n_steps=2)
        trainer.fit(module := Task(), loader(batches(6)))
        assert not vars(trainer.profiler).keys() & {"start", "stop"} and "backward" not in vars(trainer.strategy)
        return weights(module)

    assert_close(ranks(2, run, [SpeedMonitor()]), ranks(2, run, [])[0], 1e-6)


def test_an_optimizers_matmuls_do_not_count_under_manual_optimization():
    class Manual(Task):
        def training_step(self, batch, index):
            self.manual_backward(F.mse_loss(self.model(batch[0]), batch[0]))
            self.optimizers().step()
            self.optimizers().zero_grad()

    module = Manual(lambda: nn.Linear(8, 8, bias=False), torch.optim.Muon)
    module.automatic_optimization = False
    assert monitored(module, batches(4))["tflops"] * 1e12 == pytest.approx(4 * 8 * 8 * 8)


@pytest.mark.parametrize("peak", [0, -1, "fast", float("nan")])
def test_a_bad_peak_is_refused(peak):
    with pytest.raises(Exception, match="peak_tflops"):
        SpeedMonitor(peak)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA L40S", 362e12),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_peak_goes_by_whole_words_of_the_name(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda")) == peak


@pytest.mark.skipif(not CUDA, reason="only GPUs have a known peak")
def test_lightnings_monitor_gets_the_peak_that_it_has_under_its_own_plugin():
    def peak(**options):
        monitor = ThroughputMonitor(lambda batch: len(batch[0]))
        make_trainer("bf16-mixed", callbacks=[monitor], **options).fit(Task(), loader(batches(1)))
        return monitor.available_flops, [each.available_flops for each in monitor._throughputs.values()]

    assert peak() == peak(strategy="auto")


@pytest.mark.skipif(not SIMULATED, reason="the simulated GPU counts waits")
def test_it_never_makes_the_host_wait():
    from simulated_gpu import counts

    def waits(*callbacks):
        seen, noting = [], L.Callback()
        noting.on_train_batch_start = lambda *unused: seen.append(counts().waits)
        data = DataLoader([text(attention_mask=torch.ones(ROWS, LENGTH, dtype=torch.int64))] * 8, None)
        make_trainer(callbacks=[noting, *callbacks], log_every_n_steps=1).fit(llama()[0], data)
        return seen[-1] - seen[3]

    assert waits(SpeedMonitor()) == waits()
