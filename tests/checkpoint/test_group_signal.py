"""A real torchrun is sent SIGTERM, and passes it to each rank's whole process group, loader workers included."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.ranks import free_port

pytestmark = pytest.mark.cpu_only
SCRIPT = """
import sys, time, torch, lightning as L
from pathlib import Path
from lightning_mixedprec import FSDP2Strategy

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, x):
        Path("training").touch()
        time.sleep(0.02)
        return self.layer(x).square().mean()

    def validation_step(self, x):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

def rows(count):
    return torch.utils.data.DataLoader(torch.ones(count, 4), num_workers=2, persistent_workers=sys.argv[1] == "True")

saver = L.pytorch.callbacks.ModelCheckpoint(".", save_top_k=0)
quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
trainer = L.Trainer(strategy=FSDP2Strategy(), accelerator="cpu", devices=2, max_epochs=-1, callbacks=[saver], **quiet)
trainer.fit(Module(), rows(12), rows(2))
"""


def workers_in(folder):
    return [
        p
        for p in psutil.process_iter(["cwd", "status"])
        if p.info["cwd"] == str(folder) and p.info["status"] != "zombie"
    ]


@pytest.mark.parametrize("seed", range(30 if os.environ.get("EXHAUSTIVE") else 1))
@pytest.mark.long
def test_the_run_is_saved_and_no_worker_is_left(tmp_path, seed):
    (tmp_path / "train.py").write_text(SCRIPT)
    place = ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "torch.distributed.run", *place, "train.py", str(seed % 2 == 0)]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=log) as agent,
    ):
        while agent.poll() is None and not (tmp_path / "training").exists():
            time.sleep(0.05)
        time.sleep(random.Random(seed).uniform(0, 1))  # in a step, in a validation, or while workers start
        agent.send_signal(signal.SIGTERM)
    said = (tmp_path / "log").read_text()
    assert (tmp_path / "last-sigterm.ckpt" / ".metadata").exists() and "is killed by signal" not in said, said
    assert not workers_in(tmp_path)
