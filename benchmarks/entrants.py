"""One entrant of `race.py`: a transformers model, trained by one loop, in a process of its own.

An entry is WORK:LOOP+OPTION+..., with the keys of `WORKS`, `LOOPS` and `OPTIONS`.
"""

import gc
import json
import os
import re
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from contenders import ADAMW
from llama import quiet_trainer
from machine import SIMULATED, be_quiet, play_eight_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from turns import spread

from lightning_mixedprec import FSDP2Strategy, GradientMonitor, MasterAdamW, MasterWeightGuard, MixedPrecisionPlugin
from lightning_mixedprec.core.dtypes import cpu_multiplies_bf16

WARM_UP, NEW_TOKENS = 5, 12
LLAMA = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
# Each work's config, its batch, and how many steps are timed.
WORKS = {
    "llama": (
        {**LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
        (4, 2048),
        15,
    ),
    "wide": (
        {**LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 6, "vocab_size": 32000},
        (4, 2048),
        15,
    ),
    "small": (
        {**LLAMA, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "vocab_size": 32000},
        (4, 512),
        15,
    ),
    "cpu": (
        {**LLAMA, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 32000}
        | {"num_attention_heads": 8, "num_key_value_heads": 2},
        (2, 512),
        15,
    ),
    "gpt2": ({"model_type": "gpt2", "num_hidden_layers": 12}, (8, 256), 40),
}
LOOPS = {
    "stock": "Lightning's own strategy for one device",
    "hand": "a hand-written fully_shard loop",
    "expert": "the same, with compiled blocks and a compiled head and loss",
    "ours": "FSDP2Strategy, sharded",
    "single": "FSDP2Strategy on one device, not sharded",
}
OPTIONS = {
    "link": "rank 0 of 8 over a played link; its losses mean nothing",
    "speed": 'preset="speed"',
    "memory": 'preset="memory"',
    "master": "bf16-true with MasterAdamW",
    "fp8": "torchao's FP8",
    "auto": 'fp8_min_width="auto"',
    "engine": "Transformer Engine's FP8",
    "infer": "also time evaluation and generation",
}
LIBRARIES = {"fp8": "torchao", "engine": "transformer_engine"}


@dataclass(frozen=True)
class Entry:
    work: str
    loop: str
    options: frozenset
    device: str
    tiny: bool

    @classmethod
    def parse(cls, text, device, tiny=False):
        work, _, rest = text.partition(":")
        loop, *options = rest.split("+")
        if work not in WORKS or loop not in LOOPS or not OPTIONS.keys() >= set(options):
            raise ValueError(f"{text!r} is not WORK:LOOP+OPTION of {list(WORKS)}, {list(LOOPS)} and {list(OPTIONS)}.")
        if loop not in ("ours", "single") and set(options) - {"link", "infer"}:
            raise ValueError(f"{text!r}: that loop takes only the options link and infer.")
        return cls(work, loop, frozenset(options), device, tiny or (device == "cpu" and work != "cpu"))

    @property
    def in_16_bits(self):
        return self.device == "cuda" or self.tiny or cpu_multiplies_bf16()

    def missing_library(self):
        needed = ["transformers", *(library for option, library in LIBRARIES.items() if option in self.options)]
        if self.device == "cuda" and (self.loop == "expert" or self.options & {"speed", "master"}):
            needed.append("triton")
        return next((library for library in needed if find_spec(library) is None), None)

    def model(self, layers=None):
        config = WORKS[self.work][0]
        if self.tiny:
            config = {**config, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024, "num_hidden_layers": 2}
            config |= {"num_attention_heads": 8}
        return self.build({**config, "num_hidden_layers": layers or config["num_hidden_layers"]})

    def build(self, config):
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32).train()

    def train(self, model, batches, clock):
        (by_hand if self.loop in ("hand", "expert") else by_trainer)(self, model, batches, clock)

    def batches(self, count):
        shape = (1, 16) if self.tiny else WORKS[self.work][1]
        return list(torch.randint(1024, (count, *shape), generator=torch.Generator().manual_seed(1)).to(self.device))


class Clock(L.Callback):
    """Marks the start of each step on the device's own timeline, so it never makes the host wait."""

    def __init__(self, device, profile_at=None):
        self.on_gpu, self.marks, self.loss, self.peak = device == "cuda", {}, None, 0
        self.profile_at, self.profiler = profile_at, None
        self.reserved, self.counts = 0, []

    def tick(self, stage):
        marks = self.marks.setdefault(stage, [])
        marks.append(torch.cuda.Event(enable_timing=True) if self.on_gpu else time.perf_counter())
        if self.on_gpu:
            marks[-1].record()
        if stage != "step":
            return
        if self.on_gpu:
            self.peak, self.reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            if len(marks) == 2:  # after set-up, but before CUDA graphs, whose replays allocate nothing
                torch.cuda.reset_peak_memory_stats()
        if SIMULATED:
            from simulated_gpu import counts

            self.counts.append(counts()._asdict())
        if len(marks) == self.profile_at:
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        elif len(marks) - 1 == self.profile_at:
            self.profiler.stop()

    def on_train_batch_start(self, *unused):
        self.tick("step")

    def on_validation_batch_start(self, *unused):
        self.tick("evaluation")

    def on_train_batch_end(self, trainer, module, outputs, *unused):
        self.loss = outputs["loss"]

    def milliseconds(self, stage, skip):
        if self.on_gpu:
            torch.cuda.synchronize()
        pairs = pairwise(self.marks[stage][skip : self.profile_at])
        return spread([a.elapsed_time(b) if self.on_gpu else 1000 * (b - a) for a, b in pairs])


def head_and_loss(hidden, weight, tokens):
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(F.linear(hidden, weight).float().flatten(0, 1), labels.flatten())


class Loss(torch.nn.Module):
    def __init__(self, model, own_head=None):
        super().__init__()
        self.model, self.own_head = model, own_head

    def forward(self, tokens, clock=None):
        if clock is not None:
            return self.generate(tokens, clock)
        if self.own_head is None:
            return self.model(tokens, labels=tokens, use_cache=False).loss
        hidden = self.model.base_model(tokens, use_cache=False).last_hidden_state
        return self.own_head(hidden, self.model.lm_head.weight, tokens)

    def generate(self, tokens, clock):
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        with self.model.register_forward_pre_hook(lambda *_: clock.tick("token")):
            return self.model.generate(tokens[:, :128], **lengths, pad_token_id=0, synced_gpus=False)


def by_hand(entry, model, batches, clock):
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    loss_of = Loss(model, torch.compile(head_and_loss) if entry.loop == "expert" else None)
    mesh = init_device_mesh(entry.device, (dist.get_world_size(),))
    compute = torch.bfloat16 if entry.in_16_bits else None
    for part in (*blocks, loss_of):
        if entry.loop == "expert" and part is not loss_of:
            part.compile()
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(compute, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    for tokens in batches:
        clock.tick("step")
        loss = loss_of(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.loss = loss.detach()
    if "infer" in entry.options:
        model.eval()
        with torch.no_grad():
            for tokens in batches[:10]:
                clock.tick("evaluation")
                loss_of(tokens)
            loss_of(batches[0], clock)


class Module(L.LightningModule):
    def __init__(self, entry, model, clock):
        super().__init__()
        self.entry, self.loss_of, self.clock = entry, Loss(model), clock

    def training_step(self, tokens, index):
        return self.loss_of(tokens)

    validation_step = training_step

    def predict_step(self, tokens, index):
        return self.loss_of(tokens, self.clock)

    def configure_optimizers(self):
        if "master" in self.entry.options:
            return MasterAdamW(self.parameters(), **ADAMW, fused=True)  # or its fallback could be timed unnoticed
        # Lightning's own plugin refuses to clip for a fused optimizer.
        return torch.optim.AdamW(self.parameters(), **ADAMW, fused=None if self.entry.loop == "stock" else True)


def by_trainer(entry, model, batches, clock):
    options, callbacks = entry.options, [clock]
    settings = {"precision": "bf16-true" if "master" in options else "bf16-mixed"}
    if not entry.in_16_bits:
        settings = {"precision": "32-true"}
    if options & {"fp8", "engine"}:
        backend, width = "torchao" if "fp8" in options else "transformer-engine", "auto" if "auto" in options else None
        settings = {"plugins": MixedPrecisionPlugin("transformer-engine", fp8_backend=backend, fp8_min_width=width)}
    if entry.loop != "stock":
        callbacks += [MasterWeightGuard(), GradientMonitor()]
        preset = next(iter(options & {"speed", "memory"}), None)
        settings["strategy"] = FSDP2Strategy(shard_single_device=entry.loop == "ours", preset=preset)
    trainer = quiet_trainer(
        accelerator=entry.device,
        devices=1,
        num_nodes=dist.get_world_size(),
        gradient_clip_val=1.0,
        callbacks=callbacks,
        **settings,
    )
    module = Module(entry, model, clock)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    if "infer" in options:
        trainer.validate(module, torch.utils.data.DataLoader(batches[:10], batch_size=None), verbose=False)
        trainer.predict(module, torch.utils.data.DataLoader(batches[:1], batch_size=None))


class Turns(Clock):
    """Hands the processor back to a `turns.Loop` between steps."""

    def __init__(self, probe):
        super().__init__("cpu")
        self.probe = probe

    def tick(self, stage):
        if self.loss is not None:
            self.probe.step_ended(self.loss)


def taking_turns(entry, probe, steps):
    entry.train(entry.model(), entry.batches(steps), Turns(probe))


def main(text, device, size="real", profile=""):
    """Says "ready", waits for a line, and then runs alone and prints its figures."""
    report, sys.stdout = sys.stdout, sys.stderr
    be_quiet()
    entry = Entry.parse(text, device, size == "tiny")
    if "link" in entry.options:
        play_eight_ranks(device)
    else:
        dist.init_process_group("nccl" if device == "cuda" else "gloo", rank=0, world_size=1, store=dist.HashStore())
    if (
        device == "cuda" and not SIMULATED
    ):  # one block fills the compilers' caches, side by side with the other entrants
        with_room(lambda: entry.train(entry.model(layers=1), entry.batches(2), Clock(device)), entry)
    print("ready", file=report, flush=True)
    sys.stdin.readline()

    steps = WARM_UP + (0 if SIMULATED else 3 if entry.tiny else WORKS[entry.work][2]) + 1
    clock = Clock(device, steps if profile else None)
    entry.train(entry.model(), entry.batches(steps + 1), clock)
    if SIMULATED:
        figures = {name: clock.counts[-1][name] - clock.counts[-2][name] for name in clock.counts[-1]}
    else:
        figures = {stage: clock.milliseconds(stage, WARM_UP if stage == "step" else 2) for stage in clock.marks}
        figures["loss"] = clock.loss.item()
    if profile:
        with open(profile, "w") as file:
            for key in ("self_device_time_total", "self_cpu_time_total"):
                print(clock.profiler.key_averages().table(key, row_limit=45, max_name_column_width=90), file=file)
    print(json.dumps({**figures, "peak": clock.peak, "reserved": clock.reserved}), file=report, flush=True)
    os._exit(0)  # at once: the next entrant is waiting


def with_room(warm_up, entry):
    """The entrants share the card while they warm up, so one may have to wait for another's memory."""
    if entry.loop != "expert" and not entry.options & {"speed", "memory", "engine"}:
        entry.model(layers=1)  # only the imports
    else:
        for attempts_left in reversed(range(20)):
            try:
                warm_up()
                break
            except Exception as error:  # cuBLAS and the compiler have their own words for it
                if not attempts_left or not re.search("out of memory|ALLOC_FAILED|OutOfMemory", repr(error), re.I):
                    raise
            free_memory()
            time.sleep(3)
    free_memory()


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
