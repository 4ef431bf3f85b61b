"""Releases in block-wise FP8 and in MXFP4, whose rows are widened as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.core.names import some
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.weights.file_tensors import FileTensor

_WIDENED = {"fp8": "block-wise FP8", "mxfp4": "MXFP4"}
# These stay quantized, as the frozen base of an adapter.
KEPT_QUANTIZED = ("bitsandbytes", "torchao")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BLOCK = 32


def fields_of(quantization: Any) -> dict[str, Any]:
    """Of a `quantization_config`, with its method as plain text."""
    fields = dict(quantization if isinstance(quantization, Mapping) else vars(quantization))
    is_bitsandbytes = fields.get("load_in_4bit") or fields.get("load_in_8bit")
    method = fields.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method")
    return {**fields, "quant_method": str(getattr(method, "value", method))}


def refuse_unless_kept(method: str) -> None:
    if method not in KEPT_QUANTIZED:
        raise SetupError(
            f"A model that is quantized with {method} cannot be trained here. transformers' releases in block-wise FP8"
            " and MXFP4 are widened as they are read, and a base in bitsandbytes or torchao stays frozen. Start from"
            ' the 16-bit release, with quantization="nf4" if it must be small.'
        )


@dataclass(frozen=True)
class Release:
    method: str
    block: tuple[int, ...] | None

    @classmethod
    def taken_from(cls, config: Any, given: Any) -> "Release | None":
        """Takes the quantization out of a transformers config, which then describes the widened model.

        None if there is none, or one that stays. `given` is the caller's own `quantization_config`.
        """
        parts = (config, config.get_text_config(decoder=True))
        holders = [part for part in parts if getattr(part, "quantization_config", None)]
        published = fields_of(holders[0].quantization_config) if holders else {}
        method, asked = published.get("quant_method"), fields_of(given) if given else None
        for part in parts if method is None else ():  # transformers 5.10 fails on one that is null
            vars(part).pop("quantization_config", None)
        if method not in _WIDENED:
            for fields in filter(None, (published, asked)):
                refuse_unless_kept(fields["quant_method"])
            return None
        if asked and not (asked["quant_method"] == method and asked.get("dequantize")):
            raise SetupError(f"A release in {_WIDENED[method]} is always widened. Leave quantization_config out.")
        for part in holders:
            vars(part).pop("quantization_config", None)
        if config.dtype is None or config.dtype.itemsize == 1:
            config.dtype = torch.bfloat16
        block = published.get("weight_block_size", (128, 128))
        return cls(method, tuple(block) if block else None)

    def __str__(self) -> str:
        return _WIDENED[self.method]

    def widen(self, sources: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
        """The tensors that the files would hold if they were not quantized."""
        plain = {key: source for key, source in sources.items() if not key.endswith(".activation_scale")}
        for key, source in sources.items():
            if self.method == "mxfp4" and key.endswith("_blocks") and source.dtype == torch.uint8:
                name = key.removesuffix("_blocks")
                plain[name] = _Mxfp4(name, plain.pop(key), _scales(plain, key, f"{name}_scales"))
            elif self.method == "fp8" and key in plain and _holds_fp8_codes(source.dtype):
                module = key.rpartition(".")[0]
                names = f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"
                scales = _scales(plain, key, *names)
                plain[key] = _Blockwise(key, source, scales, self.block)
        return plain


def _holds_fp8_codes(dtype: torch.dtype) -> bool:
    """Or 4-bit ones, two a byte. Scales that take one byte have no sign."""
    return dtype.itemsize == 1 and dtype.is_signed


def _scales(sources: dict[str, FileTensor], key: str, *names: str) -> FileTensor:
    for name in names:
        if name in sources:
            return sources.pop(name)
    raise SetupError(f"{key} is quantized, but the files have no {names[0]} for it. Download the release again.")


def refuse_unscaled(sources: Mapping[str, FileTensor], expected: Mapping[str, Any], release: Release | None) -> None:
    """Codes whose scales the model has no place for would pass for weights, or leave those at random."""
    coded = {
        key.rpartition(".")[0]
        for key, source in sources.items()
        if len(source.shape) > 1 and source.dtype != torch.bool
        if source.dtype.itemsize == 1 or source.dtype == torch.int32
    }
    # By their ends, since files may name a model's tensors with or without its prefix.
    known = {tuple(key.split(".")[-2:]) for key in expected}
    parts = (key.rpartition(".") for key in sources if tuple(key.split(".")[-2:]) not in known)
    if scales := [
        module + dot + name
        for module, dot, name in parts
        if name == "weight_scale_inv" or ("scale" in name and module in coded)
    ]:
        why = (
            f"they are not laid out as transformers' {release} is. Use the release for transformers, or a 16-bit one"
            if release
            else "the config has no quantization_config to say how they apply. Use the one they were published with"
        )
        raise SetupError(f"The files hold the scales of quantized weights ({some(scales, 1)}), but {why}.")


class _Blockwise(FileTensor):
    """FP8 codes, or two 4-bit ones a byte, with a scale for each block of the last two dimensions."""

    def __init__(self, key: str, codes: FileTensor, scales: FileTensor, block: tuple[int, ...] | None) -> None:
        self.codes, self.scales, self.dtype = codes, scales, torch.float32
        self.shape = torch.Size((*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.int8 else 1)))
        sizes, leading = self.shape[-2:], self.shape[:-2]
        is_one_each = scales.shape.numel() == leading.numel()
        self.grid = (1, 1) if is_one_each else tuple(scales.shape[-2:])
        fits = len(sizes) == len(self.grid) == 2 and (is_one_each or scales.shape[:-2] == leading)
        # The last block may be cut short, as in DeepSeek-V3's 576 rows, so the grid alone does not give the size.
        if fits and block and self.grid == tuple(-(-size // side) for size, side in zip(sizes, block, strict=True)):
            self.block = block
        elif fits and not any(size % count for size, count in zip(sizes, self.grid, strict=True)):
            self.block = tuple(size // count for size, count in zip(sizes, self.grid, strict=True))
        else:
            raise SetupError(
                f"{key} has shape {tuple(self.shape)} and scales of shape {tuple(scales.shape)}, which are not one for"
                f" each block of {block}. Use the config that it was published with."
            )

    def read(self, rows: slice | None = None) -> Tensor:
        rows = slice(None) if rows is None else rows
        codes, scales = self.codes.read(rows), _as_factors(self.scales.read()).reshape(*self.shape[:-2], *self.grid)
        values = _unpacked(codes) if codes.dtype == torch.int8 else codes.float()
        numbers = torch.arange(self.shape[-2], device="cpu")
        numbers, scales = (numbers[rows], scales) if len(self.shape) == 2 else (numbers, scales[rows])
        by_row = scales.index_select(-2, numbers // self.block[0])
        for column, part in enumerate(values.split(self.block[1], dim=-1)):
            part.mul_(by_row[..., column, None])
        return values


class _Mxfp4(FileTensor):
    """Experts as gpt-oss stores them: transposed, in blocks of 32 codes that share a power of two."""

    def __init__(self, key: str, blocks: FileTensor, scales: FileTensor) -> None:
        if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
            raise SetupError(
                f"{key} has blocks of shape {tuple(blocks.shape)} and scales of shape {tuple(scales.shape)}, which is"
                " not how transformers stores MXFP4 experts. Use the release for transformers."
            )
        experts, outputs, groups = scales.shape
        self.blocks, self.scales = blocks, scales
        # bf16 holds every such value exactly.
        self.shape, self.dtype = torch.Size((experts, groups * _MX_BLOCK, outputs)), torch.bfloat16

    def read(self, rows: slice | None = None) -> Tensor:
        blocks, scales = self.blocks.read(rows), self.scales.read(rows)
        result = torch.empty(len(blocks), *self.shape[1:], dtype=self.dtype, device="cpu")
        for expert, codes, exponents in zip(result, blocks, scales, strict=True):
            expert.copy_(_unpacked(codes).mul_(_as_factors(exponents)[..., None]).flatten(1).T)
        return result


def _unpacked(codes: Tensor) -> Tensor:
    """Two E2M1 values a byte, the low half first."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
    pairs = torch.stack((values.repeat(16), values.repeat_interleave(16)), dim=1)
    return pairs[codes.view(torch.uint8).int()].flatten(-2)


def _as_factors(scales: Tensor) -> Tensor:
    """A byte is an exponent."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
