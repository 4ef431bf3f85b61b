"""Ways of taking a sharded model elsewhere: each works, or says which call does."""

import inspect
import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.patch import MethodPatch, Patch, do_nothing, replace_inherited
from lightning_mixedprec.core.dtensors import laid_out_as, whole
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.fsdp.sharded_model import unsharded_class


def patch_module_methods(root: nn.Module, runtime: Runtime) -> ExitStack:
    """Returns what undoes it."""
    patches = ExitStack()
    _keep_class_name(root)
    for module in root.modules():
        # Not on the others, such as a loss among the hyperparameters, whose hooks are pickled into checkpoints.
        if list(module.parameters(recurse=False)):
            patches.enter_context(module.register_load_state_dict_pre_hook(_accept_whole_tensors))
            patches.enter_context(MethodPatch(module, "_apply", _keeping_attributes, module))
        if holds_shards(module):
            patches.enter_context(Patch(module, "__deepcopy__", refuse_copy))
            patches.enter_context(Patch(module, "__reduce_ex__", refuse_copy))
        if isinstance(module, nn.RNNBase):
            # On CUDA it would move the working copies out of the memory that the next gather fills.
            patches.enter_context(replace_inherited(module, nn.RNNBase, "flatten_parameters", do_nothing))
        if hasattr(type(module), "save_pretrained"):
            patches.enter_context(MethodPatch(module, "save_pretrained", _save_pretrained, module, runtime))
    vars(runtime)["__deepcopy__"] = vars(runtime)["__reduce_ex__"] = refuse_copy
    return patches


def _keep_class_name(root: nn.Module) -> None:
    """FSDP2 makes `Model` an `FSDPModel`, and libraries name their outputs and files after the module's class."""
    if FSDPModule in type(root).__bases__:
        Patch(type(root), "__name__", unsharded_class(root).__name__)  # for good: the class outlives the run


def _keeping_attributes(apply: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module.to` swaps each DTensor with a new one, attributes and all, even where nothing is converted."""
    attributes = [(parameter, dict(vars(parameter))) for parameter in module.parameters(recurse=False)]
    try:
        return apply(*args, **kwargs)
    finally:
        for parameter, before in attributes:
            vars(parameter).update({**before, **vars(parameter)})


def holds_shards(value: object) -> bool:
    return isinstance(value, nn.Module) and any(isinstance(parameter, DTensor) for parameter in value.parameters())


def reaches_shards(value: object) -> bool:
    """Whether pickling `value` would meet a sharded module, as a callback does through its `log` method."""
    search = _ShardSearch(io.BytesIO())
    with suppress(Exception):  # whoever pickles it in earnest reports that
        search.dump(value)
    return search.found


class _ShardSearch(pickle.Pickler):
    found = False

    def persistent_id(self, value: object) -> str | None:
        self.found = self.found or holds_shards(value)
        return "skipped" if self.found or isinstance(value, Tensor) else None


def refuse_copy(*unused: Any) -> NoReturn:
    raise RuntimeError(
        "A sharded module cannot be copied or pickled: this rank holds only a part of each weight.\n"
        "Make a teacher or EMA copy in __init__, as an attribute of the LightningModule, or use Lightning's "
        "EMAWeightAveraging. To save, call trainer.save_checkpoint(path). Between runs, "
        "trainer.strategy.unshard_model() on every rank makes the module an ordinary one again."
    )


def _accept_whole_tensors(module: nn.Module, state_dict: dict[str, Any], prefix: str, *unused: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state_dict.get(prefix + name)
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            state_dict[prefix + name] = laid_out_as(parameter, value)


@contextmanager
def _as_unsharded_class(module: nn.Module) -> Iterator[None]:
    sharded = type(module)
    module.__class__ = unsharded_class(module)
    try:
        yield
    finally:
        module.__class__ = sharded


def _save_pretrained(save: Callable[..., Any], module: Any, runtime: Runtime, /, *args: Any, **kwargs: Any) -> None:
    """Every rank calls it; rank 0 writes."""
    runtime.require_all_ranks("called save_pretrained on the sharded model")
    given = inspect.signature(save).bind(*args, **kwargs).arguments
    state = given.get("state_dict") or kwargs.get("state_dict") or module.state_dict(keep_vars=True)
    gathered: dict[int, Tensor] = {}
    for tensor in {id(value): value for value in state.values()}.values():
        value = whole(tensor).detach()
        if dist.get_rank() == 0:
            gathered[id(tensor)] = value.cpu()
    if dist.get_rank() == 0:
        weights = {name: gathered[id(value)] for name, value in state.items()}
        # diffusers takes no state dict, and writes down the class's name.
        with Patch(module, "state_dict", lambda *_, **__: dict(weights)), _as_unsharded_class(module):
            save(*args, **{**kwargs, "state_dict": weights})
    dist.barrier()
