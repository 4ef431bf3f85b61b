"""A few sharded steps on one device beside a plain loop. It needs only the project's own dependencies.

python benchmarks/smoke.py cuda
"""

import copy
import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from llama import SHAPES, Llama, Pretraining, quiet_trainer
from machine import be_quiet

from lightning_mixedprec import FSDP2Strategy


def main(device):
    be_quiet()
    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("nccl" if device == "cuda" else "gloo", rank=0, world_size=1, store=dist.HashStore())
    torch.manual_seed(0)
    start, make_optimizer = Llama(SHAPES["tiny"]), partial(torch.optim.SGD, lr=0.1)
    batches = list(torch.randint(SHAPES["tiny"].vocabulary, (3, 2, 17)))

    plain = copy.deepcopy(start).to(device)
    optimizer = make_optimizer(plain.parameters())
    for tokens in batches:
        plain(tokens.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for precision, limit in (("32-true", 1e-3), ("bf16-mixed", 0.1)):
        ours, strategy = copy.deepcopy(start), FSDP2Strategy(shard_single_device=True)
        trainer = quiet_trainer(accelerator=device, devices=1, strategy=strategy, precision=precision)
        trainer.fit(Pretraining(ours, make_optimizer), torch.utils.data.DataLoader(batches, batch_size=None))
        strategy.unshard_model()
        before, expected, found = (
            torch.nn.utils.parameters_to_vector(m.parameters()).cpu() for m in (start, plain, ours)
        )
        gap = ((found - expected).norm() / (expected - before).norm()).item()
        print(f"{precision}: the update is {gap:.1e} of its size away from the plain loop's.")
        if not gap < limit:
            sys.exit(f"That is over {limit}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
