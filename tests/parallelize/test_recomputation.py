"""`activation_checkpointing="selective"`, "tiled" and "offload", against a plain loop."""

import copy
import pickle
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import FSDP2Strategy
from lightning_mixedprec.errors import SetupError
from tests.loss.models import LanguageTask, texts
from tests.training import (
    WIDTH,
    Net,
    Task,
    assert_close,
    assert_same_training,
    batches,
    fit,
    loader,
    make_trainer,
    plain_loop,
    weights,
)

WAYS = ["selective", "tiled", "offload", "tiled,offload", ["selective", "offload"]]
TOKENS = 24
ELSEWHERE = []


class Mlp(nn.Module):
    rows = Counter()  # of its calls

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def middle(self, hidden):
        return hidden

    def forward(self, x):
        Mlp.rows[x.shape[:-1].numel()] += 1
        return self.down(self.middle(F.gelu(self.up(x))))


class Layer(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.attention, self.mlp = (
            nn.LayerNorm(WIDTH),
            nn.MultiheadAttention(WIDTH, 2, batch_first=True),
            mlp(),
        )

    def forward(self, hidden_states, context):
        x = hidden_states + self.attention(hidden_states, context, context, need_weights=False)[0].relu_()
        return x + self.mlp(self.norm(x))


class Transformer(Net):
    """Its blocks take their inputs by name, and share one."""

    def __init__(self, mlp=Mlp, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(Layer(mlp) for _ in range(depth))

    def forward(self, x):
        context = x = self.stem(x)
        for layer in self.layers:
            x = layer(hidden_states=x, context=context)
        extra = sum(getattr(layer.mlp, "penalty", 0) for layer in self.layers)
        return self.head(x).mean(1) + extra


def sequences(count):
    return batches(count, size=4, shape=(TOKENS, WIDTH))


@pytest.mark.core
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_each_way_trains_as_a_plain_loop(ranks, size, way):
    make, options = partial(Task, Transformer), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}

    def run():
        Mlp.rows.clear()
        return fit(make, sequences(6), strategy={"activation_checkpointing": way}, **options), set(Mlp.rows)

    results, rows = zip(*ranks(size, run), strict=True)
    assert_close(results, plain_loop(make, sequences(6), size=size, accumulate=2, clip=0.5))
    assert (4 * TOKENS // size not in rows[0]) == ("tiled" in way)


@pytest.mark.parametrize(
    ("way", "lora"), [("selective", {}), ("tiled,offload", {}), ("tiled,offload", {"target_modules": "all-linear"})]
)
def test_each_way_trains_a_llama_in_16_bits_as_no_recomputation_does(alone, way, lora):
    def run(way):
        strategy = {"activation_checkpointing": way, "fused_loss": True, "shard_single_device": True}
        return fit(partial(LanguageTask, **lora), texts(1, length=6), precision="bf16-mixed", strategy=strategy)

    assert_same_training(alone.run(run, way), alone.run(run, False)[0], weights(LanguageTask(**lora)), share=0.03)


class Mixing(Mlp):
    def middle(self, hidden):
        return hidden.cumsum(-2) / 8


class Centring(Mlp):
    def middle(self, hidden):
        return hidden - hidden.mean((0, 1))


class Scaling(Mlp):
    def middle(self, hidden):
        return hidden * hidden.shape[-2] / TOKENS


class Routing(Mlp):
    def middle(self, hidden):
        return hidden * F.one_hot(hidden.argmax(-1), hidden.shape[-1])


class Penalised(Mlp):
    def middle(self, hidden):
        self.last = hidden
        return hidden

    @property
    def penalty(self):
        return self.last.square().mean()


class Counting(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def middle(self, hidden):
        return hidden / self.calls.add_(1).clone()


class _MeanGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient + 10 / gradient.shape[:-1].numel() ** 2)


class Injecting(Mlp):
    def middle(self, hidden):
        return _MeanGradient.apply(hidden)


class Hooked(Mlp):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda module, args, output: output / output.abs().mean())


@pytest.mark.parametrize("mlp", [Mixing, Centring, Scaling, Routing, Penalised, Counting, Injecting, Hooked])
def test_a_module_that_does_not_treat_each_token_alone_runs_whole(mlp):
    make = partial(Task, partial(Transformer, mlp))
    result = fit(make, sequences(3), strategy={"activation_checkpointing": "tiled"})
    assert_close([result], plain_loop(make, sequences(3)))


class Distant(Mlp):
    def middle(self, hidden):
        return hidden + hidden.roll(16, -2) if hidden.shape[-2] > 16 else hidden


class Temporal(Mlp):
    def middle(self, hidden):
        return hidden.cumsum(-4)


class Warming(Mlp):
    share = 0.0

    def middle(self, hidden):
        return hidden + self.share * hidden.cumsum(-2)


class Shaped(Task):
    def __init__(self, mlp, shape):
        super().__init__(lambda: nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), mlp()) for _ in range(2))))
        self.shape = shape

    def loss(self, x, y, index):
        self.model[1][1].share = float(index > 2)
        return self.model(x.view(*self.shape, WIDTH)).square().mean()


@pytest.mark.parametrize(("mlp", "shape"), [(Distant, (4, 48)), (Temporal, (2, 4, 4, 6)), (Warming, (4, 48))])
def test_a_module_that_mixes_tokens_far_apart_or_later_runs_whole(mlp, shape):
    make, data = partial(Shaped, mlp, shape), batches(4, shape=(24, WIDTH))
    assert_close([fit(make, data, strategy={"activation_checkpointing": "tiled"})], plain_loop(make, data))


@pytest.mark.parametrize("way", ["selective", "tiled,offload"])
def test_a_block_under_torch_func_is_refused_with_the_fix(way):
    class Differentiating(Task):
        def loss(self, x, y, index):
            return torch.func.grad(lambda x: self.model(x).sum())(x).square().mean()

    with pytest.raises(RuntimeError, match="layers.0 runs under torch.func.*only other modules"):
        fit(Differentiating, batches(1), strategy={"activation_checkpointing": way})


class Leaking(Mlp):
    def middle(self, hidden):
        ELSEWHERE.append(hidden)
        return hidden


class Late(Mlp):
    step = 1

    def middle(self, hidden):
        if self.step > 2:
            self.last = hidden
        return hidden


class Switching(Task):
    def on_train_batch_end(self, *args):
        self.model.layers[1].mlp.step = self.global_step


class Drifting(Mlp):
    """Its state is out of reach, and changes only once the trial is over."""

    ticks = iter(range(10**6))

    def middle(self, hidden):
        return hidden * (1 + next(self.ticks) % 7 * (hidden.shape[-2] == TOKENS // 2))


@pytest.mark.parametrize(
    ("mlp", "message"),
    [(Leaking, "outside the model"), (Late, "begun to change its own state"), (Drifting, "in its second run")],
)
def test_what_tiles_would_get_wrong_stops_the_run(mlp, message):
    with pytest.raises(RuntimeError, match=f"layers.*{message}"):
        fit(partial(Switching, partial(Transformer, mlp)), sequences(5), strategy={"activation_checkpointing": "tiled"})
    ELSEWHERE.clear()


def test_tiles_sum_a_16_bit_weights_gradient_in_fp32(alone):
    """One tile has a large gradient, after which a 16-bit sum would take in none of the others."""

    class Summing(Task):
        def __init__(self):
            super().__init__(lambda: nn.Sequential(*(nn.Sequential(Mlp()) for _ in range(2))))

        def training_step(self, x):
            scale = torch.ones(len(x), 1, device=x.device) / 8
            scale[-8:] = 256 / 8
            return (self.model(x) * scale).sum()

        def on_after_backward(self):
            self.found = self.model[1][0].down.bias.grad.full_tensor().tolist()

    def run():
        strategy = {"activation_checkpointing": "tiled", "shard_single_device": True}
        make_trainer("bf16-mixed", strategy).fit(module := Summing(), DataLoader(torch.randn(64, WIDTH), 64))
        return module.found

    assert alone.run(run) == [[torch.tensor(256.0 + 7).bfloat16().item()] * WIDTH]


class Dropping(Mlp):
    def middle(self, hidden):
        return F.dropout(hidden, 0.5, self.training)


@pytest.mark.parametrize("way", ["selective", "offload"])
def test_dropout_draws_the_same_masks(way):
    def make():
        task = Task(partial(Transformer, Dropping))
        task.model.layers[1].attention.dropout = 0.5
        return task

    assert_close([fit(make, sequences(2), strategy={"activation_checkpointing": way})], fit(make, sequences(2)))


def test_selective_runs_no_matmul_twice():
    def matmuls(way):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            fit(partial(Task, lambda: Net(3)), batches(1), strategy={"activation_checkpointing": way})
        # A call that a mode answers is listed too, with nothing of the kernel's below it.
        calls = [event for event in profile.events() if event.name == "aten::addmm"]
        return sum(not any(child.name == "PythonDispatchMode" for child in call.cpu_children) for call in calls)

    assert matmuls("selective") == matmuls(False) < matmuls(True)


class Twice(Task):
    def loss(self, x, y, index):
        output = self.model(x := x.clone().requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, y) + slope.square().mean()


@pytest.mark.parametrize("way", WAYS[:4])
def test_a_gradient_penalty_goes_through_each_way(way):
    def make():
        task = Twice()
        for layer in task.model.layers:
            layer.up = nn.Sequential(Mlp(), layer.up)
        return task

    data = batches(3, size=32)
    assert_close([fit(make, data, strategy={"activation_checkpointing": way})], plain_loop(make, data))


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS[:4])
def test_each_way_works_with_compiled_blocks(way):
    make, strategy = partial(Task, Transformer), {"activation_checkpointing": way}
    strategy["compile_blocks"] = {"backend": "eager"}
    assert_close([fit(make, sequences(3), strategy=strategy)], plain_loop(make, sequences(3)))
    torch.compiler.reset()


def test_a_trained_module_is_copied_and_pickled_with_its_way():
    module = Task(Transformer)
    make_trainer(strategy={"activation_checkpointing": "tiled,offload"}).fit(module, loader(sequences(1)))
    x, found = sequences(1)[0][0], []
    for model in (module.model, copy.deepcopy(module.model), pickle.loads(pickle.dumps(module.model))):
        found.append(torch.autograd.grad(model(x).sum(), model.stem.weight))
    assert_close(found[1:], found[0])


def test_words_are_read_as_people_type_them_and_bad_pairs_are_refused():
    strategy = FSDP2Strategy(activation_checkpointing=" Tiled, OFFLOAD, model.layers.0")
    assert strategy.activation_checkpointing.entries == ("model.layers.0",)
    with pytest.raises(SetupError, match="Choose one"):
        FSDP2Strategy(activation_checkpointing=["tiled", "selective"])
    module = Task(lambda: torch.compile(Net(), backend="eager"))
    with pytest.raises(SetupError, match="compile_blocks=True in its place"):
        make_trainer(strategy={"activation_checkpointing": "tiled"}).fit(module, loader(batches(1)))
