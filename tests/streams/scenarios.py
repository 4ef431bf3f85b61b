"""Short runs that between them take the strategy through each of its uses of streams."""

import copy
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import MasterAdamW
from tests.fsdp import habits
from tests.loss.models import LanguageTask, texts
from tests.ranks import rank
from tests.training import WIDTH, Block, Net, Task, batches, loader, make_trainer

OFFLOAD = {"cpu_offload": True}
RESIDENT = {"reshard_after_forward": False}
# The fused kernel takes raw pointers, which the checker cannot follow.
master_adamw = partial(MasterAdamW, fused=False)


def train(make=Task, steps=2, **options):
    def run(folder):
        make_trainer(**options).fit(make(), loader(batches(steps)))

    return run


def with_preset(folder, **strategy):
    make_trainer("bf16-mixed", strategy, gradient_clip_val=0.1).fit(LanguageTask(), loader(texts(2, length=6)))


def without_exchange(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_mixedprec.strategy.fsdp2.exchanges_gradients", lambda *unused: False)
        train(steps=3, precision="bf16-mixed", gradient_clip_val=0.1)(folder)


def two_storage_dtypes(**strategy):
    strategy = {"keep_fp32": [nn.LayerNorm], **strategy}
    return train(partial(Task, optimizer=master_adamw), precision="bf16-true", strategy=strategy)


class Teacher(Task):
    """MoCo's order: the student, the momentum update, the teacher. Twice, so that an update also follows a call."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)

    def loss(self, x, y, index):
        query = self.model(x)
        with torch.no_grad():
            for _ in range(2):
                # Unlike `lerp_`, this leaves the shards' version counters as they were.
                torch._foreach_lerp_([*self.teacher.layers.parameters()], [*self.model.layers.parameters()], 0.5)
                key = self.teacher(x)
        return F.mse_loss(query, y + key)


class Clamping(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Repeating(Net):
    """A block that edits its own weight, and runs again at once."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Clamping(), Clamping()])

    def body(self, x):
        return self.layers[1](self.layers[0](self.layers[0](self.stem(x))))


class EditingAhead(Net):
    """Edits a block's shards in the middle of a pass."""

    def body(self, x):
        x = self.layers[0](self.stem(x))
        edit(self.layers[1])
        return self.layers[1](x)


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        for _ in range(2):
            self.manual_backward(self.loss(*batch, index))
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            optimizer.zero_grad()


class Penalty(Task):
    def loss(self, x, y, index):
        output = self.model(x := x.clone().requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.mse_loss(output, y) + slope.square().mean()


class Recovering(Task):
    """Its first backward pass fails between two blocks, with a gather and a reduction under way."""

    def __init__(self):
        super().__init__(partial(Net, 3))
        self.automatic_optimization = False

    def training_step(self, batch, index):
        (x, y), (first, second, third) = batch, self.model.layers
        hidden = 2 * second(first(self.model.stem(x)))
        if index == 0:
            hidden.register_hook(lambda gradient: {}["an error"])
        with suppress(KeyError):
            self.manual_backward(F.mse_loss(self.model.head(third(hidden)), y))
        self.optimizers().step()  # reads whatever was reduced before the error
        self.optimizers().zero_grad()


def edit(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(0.5)


class EditedInHooks(Task):
    def validation_step(self, batch, index):
        self.loss(*batch, index)  # logging would make the host wait

    def on_validation_batch_end(self, *args):
        edit(self)

    def on_before_backward(self, loss):
        edit(self)

    def on_train_batch_end(self, *args):
        edit(self)


def edits_in_hooks(folder, **strategy):
    trainer = make_trainer(strategy=strategy, accumulate_grad_batches=2)
    trainer.fit(EditedInHooks(), loader(batches(2)), loader(batches(2)))


def uneven_evaluation(folder, **strategy):
    module = Task()
    trainer = make_trainer(strategy=strategy, use_distributed_sampler=False)
    trainer.predict(module, DataLoader(batches(1 + 2 * rank()), batch_size=None))
    edit(module)


def direct_calls(folder, **strategy):
    module, x = Task(), torch.ones(2, WIDTH)
    make_trainer(strategy=strategy).fit(module, loader(batches(1)))
    with torch.no_grad():
        module.model(x)
    edit(module)
    module.model(x).sum().backward()
    edit(module)


def fit_after_an_error(folder):
    class Failing(Task):
        def loss(self, x, y, index):
            hidden = 2 * self.model.layers[0](self.model.stem(x))
            if self.trainer.max_epochs == 1:
                hidden.register_hook(lambda gradient: {}["an error"])
            return F.mse_loss(self.model.head(self.model.layers[1](hidden)), y)

    module = Failing()
    with pytest.raises(KeyError):
        make_trainer().fit(module, loader(batches(1)))
    module.zero_grad()
    make_trainer(max_epochs=2).fit(module, loader(batches(1)))


def weight_averaging(folder):
    class Quiet(Task):
        def validation_step(self, batch, index):
            self.loss(*batch, index)  # logging would make the host wait

    trainer = make_trainer(strategy=OFFLOAD, callbacks=[WeightAveraging()], val_check_interval=1)
    trainer.fit(Quiet(), loader(batches(2)), loader(batches(1)))


def saving(folder, **strategy):
    trainer = make_trainer(strategy=strategy)
    trainer.fit(Task(), loader(batches(1)))
    trainer.save_checkpoint(folder / "saved")
    make_trainer(strategy=strategy, max_epochs=2).fit(Task(), loader(batches(1)), ckpt_path=folder / "saved")


def saving_in_the_background(folder):
    callback = ModelCheckpoint(folder, every_n_train_steps=1)
    trainer = make_trainer(strategy={"async_save": True}, enable_checkpointing=True, callbacks=[callback])
    trainer.fit(Task(), loader(batches(2)))


deep = partial(Task, partial(Net, 3))
SCENARIOS = {
    "the update before the read": train(
        partial(Task, optimizer=partial(torch.optim.AdamW, fused=True)), steps=3, gradient_clip_val=0.1
    ),
    "16-bit exchange, with fp32 norms": train(precision="bf16-mixed", strategy={"keep_fp32": [nn.LayerNorm]}),
    "the reduce-scatter that NCCL gets": without_exchange,
    "clipping": train(steps=3, precision="bf16-mixed", gradient_clip_val=0.1),
    "the speed preset": partial(with_preset, preset="speed", compile_blocks=False),
    "the memory preset": partial(with_preset, preset="memory"),
    "resident": train(habits.Uneven, steps=4, strategy=RESIDENT, accumulate_grad_batches=2),
    "resident, offloaded": train(strategy=RESIDENT | OFFLOAD),
    "resident, with a teacher": train(Teacher, strategy=RESIDENT),
    "resident, with edits in hooks": partial(edits_in_hooks, **RESIDENT),
    "resident, with blocks that edit themselves": train(
        habits.EditsInForward, strategy=RESIDENT, precision="bf16-mixed"
    ),
    "resident recovery": train(Recovering, strategy=RESIDENT),
    "penalties": train(habits.Penalties),
    "side exits": train(habits.SideExits),
    "prefetch": train(deep, strategy={"prefetch": 2}),
    "replicas": train(strategy={"replicate_size": 2}, gradient_clip_val=0.1),
    "accumulation": train(steps=4, accumulate_grad_batches=2),
    "one reduction a step": train(steps=4, accumulate_grad_batches=2, strategy={"reduce_every": "step"}),
    "activation checkpointing": train(strategy={"activation_checkpointing": True}),
    "offloaded inputs": train(deep, steps=3, strategy={"activation_checkpointing": "offload"}),
    "a memory budget": train(deep, steps=4, precision="bf16-mixed", strategy={"memory_budget": "1GB"}),
    "two storage dtypes": two_storage_dtypes(),
    "two storage dtypes, offloaded": two_storage_dtypes(**OFFLOAD),
    "accumulation and clipping, offloaded": train(
        steps=4, strategy=OFFLOAD, accumulate_grad_batches=2, gradient_clip_val=0.1
    ),
    "uneven evaluation": uneven_evaluation,
    "uneven evaluation, offloaded": partial(uneven_evaluation, **OFFLOAD),
    "direct calls": direct_calls,
    "direct calls, offloaded": partial(direct_calls, **OFFLOAD),
    "edits in hooks": edits_in_hooks,
    "edits in hooks, offloaded": partial(edits_in_hooks, **OFFLOAD),
    "a teacher": train(Teacher),
    "a teacher, offloaded": train(Teacher, strategy=OFFLOAD),
    "a block that edits itself": train(partial(Task, Repeating)),
    "a block that edits itself, offloaded": train(partial(Task, Repeating), strategy=OFFLOAD),
    "a block that edits itself, recomputed": train(
        partial(Task, Repeating), strategy={"activation_checkpointing": True}
    ),
    "an edit between two blocks": train(partial(Task, EditingAhead)),
    "weight averaging, offloaded": weight_averaging,
    "manual optimization": train(Manual),
    "a gradient penalty": train(Penalty),
    "recovery": train(Recovering),
    "recovery, offloaded": train(Recovering, strategy=OFFLOAD),
    "a fit after an error": fit_after_an_error,
    "saving": saving,
    "saving in the background": saving_in_the_background,
    "saving, offloaded": partial(saving, **OFFLOAD),
}
# On two ranks these options would shard over all ranks or over none.
ON_FOUR_RANKS = {
    "resharding to pairs": train(strategy={"reshard_after_forward": 2}),
    "resharding to pairs, with edits": train(partial(Task, Repeating), strategy={"reshard_after_forward": 2}),
    "sharded replicas": train(strategy={"replicate_size": 2}, gradient_clip_val=0.1),
}
SCENARIOS |= ON_FOUR_RANKS
