"""torchao's NF4 quantizer, with less scratch memory."""

from torch import Tensor
from torchao.quantization import to_nf4 as stock_to_nf4
from torchao.quantization.quantize_.workflows.nf4 import nf4_tensor

from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.versions import require

# Each element of a chunk takes 128 bytes of scratch. A GPU needs large chunks, and a CPU is faster with small ones.
_CHUNK_ON_CPU = 2**14


def to_nf4(weight: Tensor, block_size: int, scaler_block_size: int) -> Tensor:
    require(nf4_tensor, "CHUNK_SIZE")
    with Patch(nf4_tensor, "CHUNK_SIZE", _CHUNK_ON_CPU if weight.is_cpu else nf4_tensor.CHUNK_SIZE):
        return stock_to_nf4(weight, block_size, scaler_block_size)
