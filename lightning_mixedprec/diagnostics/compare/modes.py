"""The modes that are compared, and which of them a device has hardware for."""

from dataclasses import dataclass
from typing import Literal

import torch

Support = Literal["native", "emulated", "unavailable"]


@dataclass(frozen=True)
class Mode:
    name: str
    precision: str
    matmul_precision: str | None

    def support_on(self, device: torch.device) -> Support:
        """An emulated mode has the right numbers at a speed that means nothing."""
        if self.name == "fp32":
            return "native"
        if device.type == "cuda":
            native = torch.cuda.get_device_capability(device) >= ((7, 0) if self.name == "fp16" else (8, 0))
        else:
            features = torch.cpu.get_capabilities()
            flags = (f"avx512_{self.name}", f"amx_{self.name}", self.name, f"{self.name}_arith")
            native = self.name != "tf32" and any(features.get(flag) for flag in flags)
        return "native" if native else "unavailable" if self.name == "tf32" else "emulated"


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp32", "32-true", "highest"),
        Mode("tf32", "32-true", "high"),
        Mode("bf16", "bf16-mixed", None),
        Mode("fp16", "16-mixed", None),
    )
}
