"""AdamW with exact fp32 updates for 16-bit weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from lightning_mixedprec.optim.conversion import Conversion
from lightning_mixedprec.optim.kept_batches import KeptBatches
from lightning_mixedprec.optim.kernels.batch import Rule
from lightning_mixedprec.optim.settings import check_weight_dtype, read_settings


class MasterAdamW(Optimizer):
    """`torch.optim.AdamW` that keeps an fp32 master for each 16-bit weight and updates it in one fused pass.

    Every argument but `params` may also be set for one parameter group, and may be a string from a config file.
    Those that accept only their default are there so that configs written for torch or Transformer Engine load.

    Args:
        params: Parameters or parameter groups, as in torch.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: As in `torch.optim.AdamW`.
        amsgrad: Only the default is accepted.
        master_weights: Keep fp32 masters. With `False`, bf16 weights are rounded stochastically instead.
            An fp32 parameter is its own master either way.
        store_param_remainders: Keep only the 16 bits that a bf16 weight lacks, rather than a whole fp32 copy.
        exp_avg_dtype: fp32, or bf16 with stochastic rounding. Arithmetic is fp32 in both cases.
        exp_avg_sq_dtype: The same for the second moment.
        adam_w_mode: Decoupled weight decay. With `False`, decay is added to the gradient, as in `torch.optim.Adam`.
        bias_correction: Correct the moments for starting at zero.
        maximize: Climb the gradient, as in torch.
        fused: `None` takes a fused kernel where there is one, `True` demands it, `False` uses tensor operations.
        foreach: Only the default is accepted.
        capturable: Only the default is accepted.
        differentiable: Only the default is accepted.
        master_weight_dtype: Only the default is accepted.
        use_decoupled_grad: Only the default is accepted.
    """

    # torch's GradScaler protocol: around a step, it sets `grad_scale` and `found_inf` on the optimizer.
    _step_supports_amp_scaling = True
    #: Gradients are multiplied by this as they are read, in fp32, and never written back.
    grad_factor: float = 1.0

    def __init__(
        self,
        params: ParamsT,
        lr: float | str | Tensor = 1e-3,
        betas: Sequence[float | str] | str = (0.9, 0.999),
        eps: float | str = 1e-8,
        weight_decay: float | str = 1e-2,
        amsgrad: bool | str = False,
        *,
        master_weights: bool | str = True,
        store_param_remainders: bool | str = True,
        exp_avg_dtype: str | torch.dtype = "float32",
        exp_avg_sq_dtype: str | torch.dtype = "float32",
        adam_w_mode: bool | str = True,
        bias_correction: bool | str = True,
        maximize: bool | str = False,
        fused: bool | str | None = None,
        foreach: bool | str | None = None,
        capturable: bool | str = False,
        differentiable: bool | str = False,
        master_weight_dtype: str | torch.dtype = "float32",
        use_decoupled_grad: bool | str = False,
    ) -> None:
        settings = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "master_weights": master_weights,
            "store_param_remainders": store_param_remainders,
            "exp_avg_dtype": exp_avg_dtype,
            "exp_avg_sq_dtype": exp_avg_sq_dtype,
            "adam_w_mode": adam_w_mode,
            "bias_correction": bias_correction,
            "maximize": maximize,
            "fused": fused,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "master_weight_dtype": master_weight_dtype,
            "use_decoupled_grad": use_decoupled_grad,
        }
        super().__init__(params, read_settings(settings))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(read_settings(param_group) if isinstance(param_group, dict) else param_group)
        group = self.param_groups.pop()
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError(
                "A parameter is listed twice in one group, so two threads could update it at once. "
                "List each parameter once, as `module.parameters()` does for tied weights."
            )
        for parameter in group["params"]:
            if parameter.requires_grad:
                check_weight_dtype(group, parameter.dtype)
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        step_with_kernels(self, self.param_groups)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our own state, torch Adam's or Transformer Engine's, with no bit lost.

        Load the model's weights first: a master in another format is converted together with its weight.
        """
        conversions: list[Conversion] = []

        # Torch's loader would cast the state to the weights' dtype, so the state goes round it. As hooks, these two
        # run after the caller's pre-hooks and before the caller's post-hooks.
        def take_state_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            conversions.append(Conversion(self, saved, {}))
            return {**conversions[0].state_dict, "state": {}}

        def put_state_in(_: Optimizer) -> None:
            conversions[0].install_state(copy=True)
            conversions[0].install_weights()

        with (
            self.register_load_state_dict_pre_hook(take_state_out),
            self.register_load_state_dict_post_hook(put_state_in, prepend=True),
        ):
            super().load_state_dict(state_dict)


@torch.no_grad()
def step_with_kernels(optimizer: Optimizer, groups: Sequence[dict[str, Any]]) -> None:
    """`groups` are the optimizer's, with `MasterAdamW`'s settings."""
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    # Everything that can be refused is refused before the first weight changes.
    work, position = [], 0
    # Not set in `__init__`, because a copy or a pickle of an optimizer has only its settings and state.
    kept = vars(optimizer).get("_kept", [])
    if len(kept) != len(groups):
        kept = vars(optimizer)["_kept"] = [KeptBatches() for _ in groups]
    for group, batches in zip(groups, kept, strict=True):
        rule = Rule.of(group, getattr(optimizer, "grad_factor", 1.0), grad_scale, found_inf)
        work += [(kernel, batch, rule) for kernel, batch in batches.for_step(optimizer, group, position)]
        position += len(group["params"])
    for kernel, batch, rule in work:
        kernel(batch, rule)
        batch.finish()
