"""Math that stays in fp32, and parts with dtypes of their own."""

from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_mixedprec import FreezeParameters, MasterAdamW, from_pretrained, full_precision
from tests.device import DEVICE
from tests.training import (
    Block,
    Net,
    Task,
    assert_same_training,
    batches,
    loader,
    make_trainer,
    plain_loop,
    weights,
    whole,
)
from tests.weights.zoo import FineTune, batches_for, build, with_lora


class Watch:
    """Keeps the first input and output of some modules."""

    def __init__(self, root, *paths):
        self.seen = {}
        for path in paths:
            root.get_submodule(path).register_forward_hook(lambda _, args, out, path=path: self.note(path, args, out))

    def note(self, path, args, output):
        output = output[0] if isinstance(output, tuple) else output
        self.seen.setdefault(path, (whole(args[0]), whole(output)))


# Beside 16 bits, a GPU's fp32 matmuls are TF32 by default.
NO_TF32 = {"init_scale": 128, "matmul_precision": "highest"}


def on_device(layer, given):
    return whole(layer.to(DEVICE)(given.to(DEVICE)))


def watched(make_module, data, *paths, plugin=NO_TF32, **options):
    module = make_module()
    module.configure_model()
    watch = Watch(module, *paths)
    make_trainer(plugin=plugin, **options).fit(module, loader(data))
    return watch.seen, weights(module)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("precision", "keep", "extra"),
    [
        ("bf16-mixed", "*.layers.1", {}),
        ("16-mixed", [Block], {"activation_checkpointing": True}),
        ("bf16-true", ["model.layers.1.*"], {"mp_policy": {"param_dtype": "bf16", "output_dtype": "bf16"}}),
    ],
)
def test_named_modules_are_stored_and_computed_in_fp32(ranks, size, precision, keep, extra):
    path, data = "model.layers.1.up", batches(1)
    results = ranks(
        size, watched, Task, data, path, "model.head", precision=precision, strategy={"keep_fp32": keep, **extra}
    )
    for seen, trained in results:
        given, output = seen[path]
        torch.testing.assert_close(output, on_device(Task().get_submodule(path), given.float()), rtol=1e-6, atol=1e-6)
        assert trained[f"{path}.weight"].dtype == torch.float32 and seen["model.head"][1].dtype.itemsize == 2
        assert not torch.equal(trained[f"{path}.weight"], Task().get_submodule(path).weight)


@pytest.mark.parametrize("size", [1, 2])
def test_a_router_computes_in_fp32_even_in_a_frozen_base(ranks, published, size):
    folder, path = published("mixtral"), "model.base_model.model.model.layers.0.mlp.gate"

    def make():
        return FineTune(lambda: with_lora(from_pretrained(folder, dtype="bf16")))

    for seen, _ in ranks(size, watched, make, batches_for("mixtral", 1), path, precision="bf16-mixed"):
        given, logits = seen[path]
        expected = F.linear(given.float(), build("mixtral").model.layers[0].mlp.gate.weight)
        torch.testing.assert_close(logits, expected.reshape(logits.shape), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("size", [1, 2])
def test_t5_in_fp16_keeps_wo_in_fp32_where_its_output_would_overflow(ranks, size):
    path = "model.encoder.block.0.layer.1.DenseReluDense.wo"

    def large():
        model = build("t5")
        model.get_submodule(path.removeprefix("model.")).weight.data *= 1e5
        return model

    def make():
        return FineTune(large, MasterAdamW)

    for seen, trained in ranks(size, watched, make, batches_for("t5", 1), path, "model.lm_head", precision="16-true"):
        assert seen[path][1].abs().max() > 65504 and seen[path][1].isfinite().all()
        assert seen["model.lm_head"][1].isfinite().all()
        assert {name for name, t in trained.items() if t.dtype == torch.float32} == {n for n in trained if ".wo." in n}


class LossChecking(FineTune):
    def training_step(self, batch, index):
        self.output = self.model(batch[0], labels=batch[1])
        return self.output.loss


@pytest.mark.parametrize("size", [1, 2])
def test_t5s_loss_is_fp32_under_a_bf16_policy(ranks, size):
    data = batches_for("t5", 1)

    def run():
        policy = {"param_dtype": "bf16", "output_dtype": "bf16"}
        make_trainer(None, {"mp_policy": policy}).fit(module := LossChecking(lambda: build("t5")), loader(data))
        return whole(module.output.loss), whole(module.output.logits)

    for share, (loss, logits) in enumerate(ranks(size, run)):
        expected = F.cross_entropy(logits.float().flatten(0, 1), data[0][1][share::size].flatten())
        assert logits.dtype == torch.bfloat16
        torch.testing.assert_close(loss, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "precision"),
    [(1, "bf16-true"), (1, "16-mixed"), (2, "32-true"), (2, "bf16-mixed"), (2, "16-true"), (2, "64-true")],
)
def test_the_rotary_table_keeps_its_bits_through_training_and_a_checkpoint(ranks, published, tmp_path, size, precision):
    folder, data = published("llama", torch.bfloat16), batches_for("llama", 1)

    def run():
        tables = []
        for path in (None, tmp_path / "run.ckpt"):
            module = FineTune(
                lambda: from_pretrained(folder), MasterAdamW if "64" not in precision else torch.optim.SGD
            )
            freeze = FreezeParameters(freeze_modules="model.model")
            trainer = make_trainer(precision, plugin={"init_scale": 128}, callbacks=[freeze])
            trainer.fit(module, loader(data), ckpt_path=path)
            if path is None:
                trainer.save_checkpoint(tmp_path / "run.ckpt")
            tables.append(whole(module.model.model.rotary_emb.inv_freq))
        return tables

    expected = build("llama").model.rotary_emb.inv_freq
    for table in chain(*ranks(size, run)):
        assert table.dtype.itemsize >= 4 and torch.equal(table.float(), expected)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.tensor([[1.0, 0.333]]))

    def forward(self, positions):
        return (positions[:, None] @ self.inv_freq).cos()


class NaiveNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt() * self.weight


class Homemade(Net):
    def __init__(self):
        super().__init__()
        self.rotary, self.norm = Rotary(), NaiveNorm()

    def forward(self, x):
        angles = self.rotary(torch.arange(4097.0, 4101.0, device=x.device)).flatten()
        return super().forward(self.norm(self.stem(x) * 1000) * angles)


@pytest.mark.parametrize("size", [1, 2])
def test_homemade_rotary_angles_and_norm_statistics_are_right_without_being_named(ranks, size):
    paths = "model.rotary", "model.norm"
    for seen, _ in ranks(
        size, watched, lambda: Task(Homemade), batches(1), *paths, precision="16-mixed", plugin={"init_scale": 128}
    ):
        assert torch.equal(seen["model.rotary"][1], on_device(Rotary(), seen["model.rotary"][0]))
        given, output = seen["model.norm"]
        assert (given * given).isinf().any()
        torch.testing.assert_close(output.float(), F.rms_norm(given.float(), (8,)), rtol=2e-3, atol=2e-3)


def test_rotary_angles_pass_through_no_matmul_that_tf32_could_round():
    positions = torch.arange(4090.0, 4100.0)
    make_trainer("bf16-mixed").fit(module := Task(Homemade), loader(batches(1)))
    with FlopCounterMode(display=False) as counter:
        angles = module.model.rotary(positions)
    assert counter.get_total_flops() == 0
    assert torch.equal(angles, Rotary()(positions))


class Careful(Task):
    @full_precision
    def similarity(self, features):
        return features @ features.T

    def loss(self, x, y, index):
        features = self.model.body(x)
        with full_precision():
            projected = self.model.head(features)
        self.seen = [whole(t) for t in (features, self.similarity(features), projected, self.model.head(features))]
        return F.mse_loss(projected, y) + self.similarity(features).mean() / 10


@pytest.mark.parametrize("size", [1, 2])
def test_full_precision_covers_a_function_and_a_block_of_code(ranks, size):
    data = batches(1)

    def run():
        make_trainer("bf16-mixed", plugin=NO_TF32).fit(module := Careful(), loader(data))
        return module.seen, weights(module)

    results = ranks(size, run)
    head = Task().model.head if size == 1 else Task().model.head.bfloat16().float()
    for (features, similarity, projected, ordinary), _ in results:
        assert features.dtype == ordinary.dtype == torch.bfloat16
        torch.testing.assert_close(similarity, features.float() @ features.float().T, rtol=1e-6, atol=1e-6)
        torch.testing.assert_close(projected, head(features.float()), rtol=1e-6, atol=1e-6)
    assert_same_training([result[1] for result in results], plain_loop(Careful, data, size=size), weights(Task()))


class Pipeline(Task):
    def __init__(self):
        super().__init__()
        self.vae = nn.Sequential(nn.Linear(8, 8), nn.GroupNorm(2, 8), nn.Linear(8, 8)).requires_grad_(False)
        self.text = nn.Sequential(Block(), Block(), nn.Linear(8, 8)).requires_grad_(False)

    def loss(self, x, y, index):
        return F.mse_loss(self.model(self.vae(x) + self.text(x)), y)


@pytest.mark.parametrize("size", [1, 2])
def test_each_part_of_a_pipeline_has_its_own_dtypes(ranks, size):
    data, parts = batches(3), {"vae": "float32", "text": {"storage_dtype": "fp16", "compute_dtype": "fp16"}}
    options = {"precision": "bf16-mixed", "strategy": {"parts": parts}}
    options["callbacks"] = [FreezeParameters(freeze_modules=["vae", "text"])]
    results = ranks(size, watched, Pipeline, data, "vae", "text", "model.head", **options)
    for seen, trained in results:
        stored = {(name.partition(".")[0], tensor.dtype) for name, tensor in trained.items()}
        assert stored == {("vae", torch.float32), ("text", torch.float16), ("model", torch.float32)}
        torch.testing.assert_close(seen["vae"][1], on_device(Pipeline().vae, seen["vae"][0]), rtol=1e-6, atol=1e-6)
        assert seen["model.head"][1].dtype == torch.bfloat16
    inner = ranks(size, watched, Pipeline, data, "text.0", **options)[0][0]["text.0"]
    torch.testing.assert_close(inner[1].float(), Pipeline().text[0](inner[0].float()), rtol=0, atol=2e-3)
    expected = {name: value for name, value in plain_loop(Pipeline, data).items() if name.startswith("model")}
    assert_same_training([result[1] for result in results], expected, weights(Pipeline()))


def test_writes_under_full_precision_reach_their_tensors():
    half, total = torch.zeros(2, 2, dtype=torch.bfloat16), torch.zeros(2, 2)
    with full_precision():
        half.unsqueeze(0).add_(1)
        half.flatten()[0] = 3
        total.addmm_(half, half)
        total.index_add_(0, torch.arange(2), half)
    assert half.tolist() == [[3, 1], [1, 1]] and total.tolist() == [[13, 5], [5, 3]]


def test_stacked_experts_multiply_in_16_bits_on_one_device():
    module, seen = FineTune(lambda: build("mixtral")), []
    module.configure_model()

    def note(tensor):
        if tensor.ndim == 3 and tensor.shape[0] == module.model.config.num_local_experts and 48 in tensor.shape:
            seen.append(tensor.dtype)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        make_trainer("bf16-mixed").fit(module, loader(batches_for("mixtral", 1)))
    assert set(seen) == {torch.bfloat16}
