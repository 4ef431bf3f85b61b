"""Starting ranks, and describing and measuring the machine that they run on."""

import ctypes
import gc
import logging
import os
import platform
import re
import subprocess
import sys
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's options
SIMULATED = "SIMULATED_GPU" in os.environ
LINK = 100e9  # bytes a second


def join_ranks(script, ranks, device_type):
    """Start `script` again under torchrun unless a launcher has done so, and return this rank's device."""
    if "LOCAL_RANK" not in os.environ:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks)), "MALLOC_ARENA_MAX": "1"}
        sys.exit(subprocess.call([sys.executable, *launcher, script, *sys.argv[1:]], env={**threads, **os.environ}))
    be_quiet()
    if device_type == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
    return device


def play_eight_ranks(device):
    """A collective copies this rank's data, and holds its stream for as long as the bytes would take over the link."""
    import torch.testing._internal.distributed.fake_pg

    dist.init_process_group("fake", rank=0, world_size=8, store=dist.HashStore())
    cycles_a_second = 1000 * torch.cuda.get_device_properties().clock_rate if device == "cuda" else 0

    def hold(whole):
        if cycles_a_second:
            torch.cuda._sleep(int(whole.nbytes * 7 / 8 / LINK * cycles_a_second))

    def gather(output_tensor, input_tensor, *unused, **options):
        output_tensor.view(8, -1).copy_(input_tensor.view(1, -1).clone())
        hold(output_tensor)

    def scatter(output, input, *unused, **options):
        output.copy_(input.view(8, -1)[0])
        hold(input)

    def all_reduce(tensor, op=dist.ReduceOp.SUM, *unused, **options):
        if op == dist.ReduceOp.SUM:
            tensor.mul_(8)

    dist.all_gather_into_tensor = dist.all_gather_single = gather
    dist.reduce_scatter_tensor = dist.reduce_scatter_single = scatter
    dist.all_reduce = all_reduce


def be_quiet():
    warnings.simplefilter("ignore")
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def hardware():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "cpu": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores",
        "gpus": f"{len(gpus)} x {gpus[0]}, CUDA {torch.version.cuda}" if gpus else "none",
        "torch": torch.__version__,
        "lightning": lightning.__version__,
        "load": round(os.getloadavg()[0], 2),
    }


def describe(machine):
    return "; ".join(f"{name}: {value}" for name, value in machine.items())


def keep_freed_memory():
    """As a GPU's allocator does. Otherwise page faults are much of a CPU step, and differ from thread to thread."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


class Memory:
    """This process's bytes on a device: torch's count on a GPU, the resident set on a CPU under Linux."""

    def __init__(self, device):
        self._on_gpu = device.type == "cuda"
        if not self._on_gpu:
            self._libc = ctypes.CDLL(None)
            self._libc.mallopt(_MMAP_THRESHOLD, 2**16)  # freed tensors go back to the system at once

    @staticmethod
    def works_on(device):
        return device.type == "cuda" or platform.libc_ver()[0] == "glibc"

    def restart(self, workspaces_too=False):
        """Forget the peak, and return the bytes in use. Only some contenders free cuBLAS's workspaces as they end."""
        gc.collect()
        if self._on_gpu:
            if workspaces_too:
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.reset_peak_memory_stats()
        else:
            self._libc.malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        return self.peak()

    def peak(self):
        if self._on_gpu:
            return torch.cuda.max_memory_allocated()
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def table(rows):
    """Markdown, from mappings with the same keys."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def verdict(ratio, limit):
    """A command fails if any of its verdicts ends in "MISSED"."""
    if limit is None:
        return f"{ratio:.2f}"
    return f"{ratio:.3f}, target {limit:.2f}, {'met' if round(ratio, 3) <= limit else 'MISSED'}"
