"""Protected code uses no TF32, forward or backward, and other fp32 code does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_mixedprec import full_precision
from tests.device import CUDA
from tests.training import WIDTH, Task, batches, loader, make_trainer, sharded_trainer, whole

aten = torch.ops.aten
MULTIPLYING = (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward)
# Sizes by which a matmul is known as protected, and as not.
PROTECTED, OTHER = 24, 40


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


SPELLINGS = {
    "linear": F.linear,
    "einsum": lambda x, weight: torch.einsum("bi,oi->bo", x, weight),
    "tensordot": lambda x, weight: torch.tensordot(x, weight, ([1], [1])),
    "convolution": lambda x, weight: F.conv1d(x[..., None], weight[..., None])[..., 0],
    "function": Product.apply,
}


class Careful(nn.Linear):
    def __init__(self, spelling):
        super().__init__(WIDTH, PROTECTED, bias=False)
        self.spelling = spelling

    def forward(self, x):
        self.kept = F.linear(x.sin(), self.weight).square().mean()  # as a router's loss often is
        return SPELLINGS[self.spelling](x, self.weight)


class Block(nn.Module):
    def __init__(self, spelling, how):
        super().__init__()
        self.careful, self.other, self.how = Careful(spelling), nn.Linear(WIDTH, OTHER), how

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            other = F.linear(x.float(), self.other.weight.float())
        if self.how == "with":
            with full_precision():
                careful = self.careful(x)
        else:
            careful = (full_precision(self.careful.forward) if self.how == "decorator" else self.careful)(x)
        return x + other[:, :WIDTH] * careful[:, :WIDTH]


class Twice(Task):
    def __init__(self, spelling="linear", how="keep_fp32", penalty=False):
        super().__init__(lambda: nn.Sequential(Block(spelling, how), Block(spelling, how)))
        self.penalty = penalty

    def loss(self, x, y, index):
        loss = self.model(x.requires_grad_()).square().mean() + sum(block.careful.kept for block in self.model)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() if self.penalty else loss


class Switches(TorchDispatchMode):
    """Whether TF32 was allowed, for the matmuls of each size."""

    def __init__(self):
        super().__init__()
        self.allowed = {PROTECTED: set(), OTHER: set()}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        ours = func.namespace == "lightning_mixedprec"  # a compiled graph's matmul that switches by itself
        if func.overloadpacket in MULTIPLYING or ours:
            backend = torch.backends.cudnn.conv if "conv" in func.name() else torch.backends.cuda.matmul
            sizes = {size for value in (*args, result) if isinstance(value, torch.Tensor) for size in value.shape}
            for size in sizes & self.allowed.keys():
                self.allowed[size].add(backend.fp32_precision == "tf32" and not ours)
        return result


def allowed(module, precision="bf16-mixed", prepare=None, **strategy):
    torch.compiler.reset()
    if prepare:
        prepare(module)
    strategy |= {"keep_fp32": Careful} if module.model[0].how == "keep_fp32" else {}
    trainer = sharded_trainer(precision, strategy, plugin={"matmul_precision": "high"})
    torch.backends.cudnn.allow_tf32 = True
    try:
        with Switches() as switches:
            trainer.fit(module, loader(batches(2)))
        assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
    finally:
        torch.backends.cudnn.allow_tf32 = False
    return switches.allowed


RIGHT = {PROTECTED: {False}, OTHER: {True}}
COMPILED = {"backend": "aot_eager_decomp_partition", "fullgraph": True, "activation_memory_budget": 0}


@pytest.mark.parametrize("how", ["keep_fp32", "with", "decorator"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_tf32_is_off_for_protected_matmuls_and_on_for_others(alone, spelling, how):
    assert alone.run(lambda: allowed(Twice(spelling, how))) == [RIGHT]


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "32-true"},
        {"activation_checkpointing": True},
        {"reshard_after_forward": False},
        {"compile_blocks": COMPILED},
        {"compile_blocks": COMPILED, "activation_checkpointing": True},
        {"compile_blocks": {"backend": "eager"}},
    ],
    ids=str,
)
@pytest.mark.core
def test_that_holds_under_the_strategys_options(pool, options):
    assert pool.run(lambda: allowed(Twice("einsum"), **options)) == [RIGHT] * pool.size


@pytest.mark.parametrize(
    ("spelling", "how"), [("convolution", "with"), ("function", "decorator"), ("function", "keep_fp32")]
)
@pytest.mark.core
def test_that_holds_under_the_users_own_compile(alone, spelling, how):
    def compiled(module):
        module.model.compile(backend="aot_eager")

    assert alone.run(lambda: allowed(Twice(spelling, how), prepare=compiled, shard_single_device=False)) == [RIGHT]


def test_that_holds_in_a_second_derivative(alone):
    assert alone.run(lambda: allowed(Twice(penalty=True))) == [RIGHT]


def test_an_error_in_a_protected_backward_pass_leaves_the_settings_as_they_were():
    class Failing(Task):
        def loss(self, x, y, index):
            output = self.model(x)
            output.grad_fn.register_prehook(lambda _: 1 / 0)
            return output.sum()

    with pytest.raises(ZeroDivisionError):
        make_trainer("bf16-mixed", {"keep_fp32": "model.head"}).fit(Failing(), loader(batches(1)))
    assert torch.get_float32_matmul_precision() == "highest"
    torch.set_float32_matmul_precision("high")
    with full_precision():
        torch.ones(1).add(1)
    assert torch.get_float32_matmul_precision() == "high"
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("compile_blocks", [False, True])
def test_a_protected_layers_values_are_those_of_fp64(pool, compile_blocks):
    if CUDA and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("TF32 needs compute capability 8.0")

    class Alone(Task):
        def loss(self, x, y, index):
            return self.model(x).square().mean()

        def on_before_optimizer_step(self, optimizer):
            self.gradient = whole(self.model[0][0].weight.grad)

    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(2)))

    data = batches(1, 128, (256,))

    def gradient():
        strategy = {"keep_fp32": "model.*", "compile_blocks": compile_blocks and (CUDA or {"backend": "aot_eager"})}
        sharded_trainer("bf16-mixed", strategy).fit(module := Alone(build), loader(data))
        return module.gradient

    (exact := Alone(build).double()).loss(data[0][0].double(), None, 0).backward()
    expected = exact.model[0][0].weight.grad
    assert (pool.run(gradient)[0] - expected).norm() < 5e-6 * expected.norm()
