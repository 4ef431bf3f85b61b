"""Measuring the forward and backward passes of a watched step."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.operations import Operation, bare_function, measuring, readable, spread
from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name
from lightning_mixedprec.core.names import lineage
from lightning_mixedprec.diagnostics.audit.measurements import FP16_FLUSH, FP16_LARGEST, NEAR_FP16_LIMIT, Measured, Span
from lightning_mixedprec.diagnostics.audit.packing import Packing
from lightning_mixedprec.diagnostics.replay.widening import in_fp32
from lightning_mixedprec.diagnostics.training import FULL_PRECISION_FILE
from lightning_mixedprec.diagnostics.watch.operations import (
    Author,
    Location,
    Watch,
    author,
    callers,
    named_tensors,
    source_line,
)
from lightning_mixedprec.planning import module_kinds as kinds

# Where the first of the two matrices stands among the arguments.
_MATMULS = {
    "mm": 0,
    "bmm": 0,
    "mv": 0,
    "addmm": 1,
    "baddbmm": 1,
    "addbmm": 1,
    "addmv": 1,
    "_scaled_mm": 0,
    "_grouped_mm": 0,
}
_ELEMENTWISE = frozenset({"add", "sub", "rsub", "mul", "div", "where", "cat", "addcmul", "maximum", "minimum", "lerp"})
# The gradients that these compute can be far smaller than those that they are given.
_SHRINKING = frozenset({"_to_copy", "mul", "div", "mm", "bmm", "convolution_backward", "native_layer_norm_backward"})
_SHRINKING |= {"_softmax_backward_data", "_log_softmax_backward_data", "sigmoid_backward", "mse_loss_backward"}


def promotes(operation: Operation) -> bool:
    return operation.name in _ELEMENTWISE


def can_shrink_gradients(operation: Operation) -> bool:
    return operation.name in _SHRINKING and not operation.written


def product_of(operation: Operation, result: Any) -> tuple[int, list[Tensor]] | None:
    """For a matmul, a convolution or fused attention: its FLOPs and its factors."""
    name, args = operation.name, operation.args
    if name in _MATMULS:
        first, second = args[_MATMULS[name] : _MATMULS[name] + 2]
        return 2 * first.numel() * (second.shape[-1] if second.ndim > 1 else 1), [first, second]
    if name == "convolution":
        image, weight, transposed = args[0], args[1], args[6]
        return 2 * (image if transposed else result).numel() * math.prod(weight.shape[1:]), [image, weight]
    if is_attention(operation):
        query, key, value = args[:3]
        return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]), [
            query,
            key,
            value,
        ]
    return None


def is_attention(operation: Operation) -> bool:
    return operation.name.startswith("_scaled_dot_product") and "backward" not in operation.name


def model_sizes(operation: Operation, factors: list[Tensor], weights: list[Tensor]) -> set[int]:
    """The sizes that the model fixes, as against batch sizes and sequence lengths."""
    if operation.name == "convolution":
        weight, groups = factors[1], operation.args[8]
        return {weight.shape[0] // groups, weight.shape[1]}
    if is_attention(operation):
        return {factor.shape[-1] for factor in factors}
    return {size for weight in weights for size in weight.shape[-2:]}


_MASK_FILL = 1e4
_CHUNK = 2**24
_LIBRARY_FUNCTIONS = ("torch", "lightning_mixedprec", "transformer_engine", "torchao", "bitsandbytes")


@dataclass
class _Provenance:
    """What is known of where a tensor's values came from."""

    data: bool = False
    weights: bool = False
    rotary: bool = False
    masked: bool = False
    large: bool = False
    promoted_at: str | None = None


class Survey(Watch):
    def __init__(self, root: LightningModule, in_fp32: set[str], autocasting: bool, compute: torch.dtype) -> None:
        """`in_fp32` holds the paths of the modules that are meant to compute in fp32."""
        super().__init__(root)
        self.measured: defaultdict[str, Measured] = defaultdict(Measured)
        self._rotary = {path for path, module in self.modules.items() if kinds.is_rotary(module)}
        self._in_fp32 = in_fp32 | self._rotary
        self._provenances: WeakKeyDictionary[torch.UntypedStorage, _Provenance] = WeakKeyDictionary()
        self._large = NEAR_FP16_LIMIT if compute == torch.float16 else FP16_LARGEST
        self._last_fp32_flops, self._in_fallback, self._autocasting = 0, False, autocasting
        self._packing = Packing()

    @override
    def on_call(self, path: str, args: Any, kwargs: dict[str, Any]) -> None:
        if self._packing.leaks_in(self.modules[path], args, kwargs):
            self.measured[path].note("packing", "leaks")

    @override
    def on_batch(self, batch: Any) -> None:
        self._packing = Packing()
        for tensor in _readable(list(named_tensors(batch, "batch").values())):
            self._provenance(tensor).data = True

    @override
    def on_node(self, node: Node, path: str) -> None:
        function, dtypes = bare_function(node) or (type(None), [])
        own = function.__module__.partition(".")[0] not in _LIBRARY_FUNCTIONS
        if own and self._autocasting and any(dtype in HALF_DTYPES for dtype in dtypes):
            self.measured[path].functions[function.__name__] += 1

    @override
    def on_operation(self, operation: Operation, location: Location) -> Any:
        result = operation.run()
        if location.recomputed or operation.is_collective or "empty" in operation.name:
            return result
        with measuring():
            if location.node is None:
                self._forward(operation, result, location.path)
            elif can_shrink_gradients(operation) and author() is not Author.RUNTIME:
                self._backward(operation, result, self.measured[location.path])
        return result

    def _provenance(self, tensor: Tensor) -> _Provenance:
        return self._provenances.setdefault(tensor.untyped_storage(), _Provenance())

    def _forward(self, operation: Operation, result: Any, path: str) -> None:
        for weight in _readable([operand for operand in operation.operands if isinstance(operand, nn.Parameter)]):
            self._provenances[weight.untyped_storage()] = _Provenance(weights=True)
        outputs = _readable(operation.written or spread(result))
        if operation.is_view or not outputs or operation.name.startswith(("_foreach", "split_with_sizes_copy")):
            return
        inputs = _readable(operation.operands)
        before, output = [self._provenance(tensor) for tensor in inputs], outputs[0]
        product = product_of(operation, result)
        after = _Provenance(
            data=bool(product and any(each.weights for each in before)) or any(each.data for each in before),
            weights=any(each.weights for each in before),
            rotary=path in self._rotary or any(each.rotary for each in before if not each.weights),
        )
        if product:
            self._count_product(operation, *product, path)
        elif operation.name == "_safe_softmax":  # only attention's fallback has it, between its two matmuls
            self.measured[path].fp32_flops -= self._last_fp32_flops
            self.measured[path].fallback_flops += self._last_fp32_flops
            self._in_fallback = True
        if output.is_floating_point() and output.itemsize > 1 and after.data:
            self._measure_range(operation, output, before, after, path)
            self._follow_promotion(operation, inputs, output, after, path)
        elif output.is_floating_point() and output.itemsize > 1 and (not after.weights or _fills(operation, before)):
            after.masked = output.min().item() <= -_MASK_FILL
        for tensor in outputs:
            self._provenances[tensor.untyped_storage()] = after

    def _count_product(self, operation: Operation, flops: int, factors: list[Tensor], path: str) -> None:
        measured, in_fallback = self.measured[path], self._in_fallback
        measured.flops += flops
        self._last_fp32_flops, self._in_fallback = 0, False
        if factors[0].itemsize <= 2:
            weights = [f for f in _readable(factors) if self._provenance(f).weights and not self._provenance(f).data]
            for size in model_sizes(operation, factors, weights):
                if size % 8 and size > 8:  # padding a handful of channels or classes gains nothing
                    measured.odd_sizes[size] += flops
        elif in_fallback and not self._is_meant_in_fp32(path):
            measured.fallback_flops += flops
        elif not self._is_meant_in_fp32(path):
            measured.fp32_flops += flops
            measured.note("fp32_matmul", source_line())
            measured.note("matmul_dtype", dtype_name(factors[0].dtype))
            self._last_fp32_flops = flops

    def _is_meant_in_fp32(self, path: str) -> bool:
        in_function = any(frame.f_code.co_filename == FULL_PRECISION_FILE for frame in callers())
        return in_function or not self._in_fp32.isdisjoint(lineage(path))

    def _measure_range(
        self, operation: Operation, output: Tensor, before: list[_Provenance], after: _Provenance, path: str
    ) -> None:
        fills = _fills(operation, before)
        after.masked = (fills or not after.weights) and output.min().item() <= -_MASK_FILL
        span, measured = _span(output.clamp(min=0) if after.masked else output), self.measured[path]
        if output.dtype == torch.float16 and not fills and output.max().item() == math.inf:
            span.high = FP16_LARGEST  # a division can hide an overflow from the loss
            measured.note("overflow", "inf")
        measured.activations += span
        if output.dtype in HALF_DTYPES:
            measured.narrow_activations += span
        measured.activation_bytes += 0 if operation.written else output.nbytes
        # A large fp32 value is safe until it is cast.
        after.large = span.high > self._large and (output.dtype in HALF_DTYPES or any(each.large for each in before))
        if after.large and not any(each.large for each in before):
            measured.first_large += span
            measured.note("headroom", source_line())

    def _follow_promotion(
        self, operation: Operation, inputs: list[Tensor], output: Tensor, after: _Provenance, path: str
    ) -> None:
        if output.dtype != torch.float32 or operation.written:
            return
        wide = [(t, self._provenance(t)) for t in inputs if t.dtype == torch.float32 and t.ndim]
        after.promoted_at = next((each.promoted_at for _, each in wide if each.promoted_at is not None), None)
        if after.promoted_at is None and promotes(operation) and wide:
            narrow = any(t.dtype in HALF_DTYPES and self._provenance(t).weights for t in inputs)
            # Not the fp32 residual stream of autocast, nor a target or a sample weight in the loss.
            strays = [
                not (each.weights or each.rotary)
                and (not each.data or (path != "" and t.numel() < output.numel()) or each.masked)
                for t, each in wide
            ]
            if narrow and all(strays) and not self._is_meant_in_fp32(path):
                after.promoted_at = path
                self.measured[path].note("promotion", source_line())
        if after.promoted_at is not None:
            self.measured[after.promoted_at].promoted_bytes += output.nbytes // 2

    def _backward(self, operation: Operation, result: Any, measured: Measured) -> None:
        outputs = [tensor for tensor in _readable(spread(result)) if tensor.is_floating_point() and tensor.itemsize > 1]
        if not outputs or (operation.name == "_to_copy" and outputs[0].itemsize > operation.args[0].itemsize):
            return
        if outputs[0].dtype == torch.float16:
            # A value that has been flushed looks like a true zero, so the kernel runs again in fp32.
            outputs = _readable(spread(in_fp32(operation.mapped(_local)).run()))
        for output in outputs:
            measured.gradients += _span(output)
            if self._reaches_16_bits(operation, result):
                for chunk in output.reshape(-1).split(_CHUNK):
                    nonzero = int(chunk.count_nonzero())
                    measured.gradient_values += nonzero
                    measured.flushed_values += nonzero - int((~(chunk.abs() <= FP16_FLUSH)).count_nonzero())

    def _reaches_16_bits(self, operation: Operation, result: Any) -> bool:
        """Without autocast everything is counted, to tell what fp16 would do."""
        return not self._autocasting or _readable(spread(result))[0].dtype in HALF_DTYPES


def _fills(operation: Operation, before: list[_Provenance]) -> bool:
    """Whether the result can hold a mask's fill value, also where that joins a learned bias."""
    return operation.name.startswith(("masked_fill", "where")) or any(each.masked for each in before)


def _readable(values: list[Any]) -> list[Tensor]:
    return [tensor for tensor in map(readable, values) if tensor is not None]


def _span(tensor: Tensor) -> Span:
    span = Span()
    for chunk in tensor.reshape(-1).split(_CHUNK):
        sizes = chunk.abs().nan_to_num_(0.0, 0.0)
        high = sizes.max().item()
        span += Span(sizes.masked_fill_(sizes == 0, math.inf).min().item(), high)
    return span


def _local(value: Any) -> Any:
    tensor = readable(value)
    return value if tensor is None else tensor
