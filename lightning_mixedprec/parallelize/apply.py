"""Set-up: from a configured model to a planned and placed one, on every entry point of the Trainer."""

from contextlib import ExitStack
from dataclasses import replace

from lightning_mixedprec.compat.bitsandbytes import quantize_on
from lightning_mixedprec.compat.launchers import report_device
from lightning_mixedprec.compat.lightning import LightningModule, rank_zero_info
from lightning_mixedprec.core.overrides import keep_overrides, remove_overrides
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.forward_hooks import install_forward_hooks
from lightning_mixedprec.fsdp.module_methods import patch_module_methods
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.parallelize.activation_checkpointing import (
    apply_activation_checkpointing,
    blocks_of,
    checkpoint_targets,
)
from lightning_mixedprec.parallelize.buffers import BufferSync, move_buffers, move_other_state
from lightning_mixedprec.parallelize.compile import apply_compile, recomputing_cheap_operations, share_compiled_code
from lightning_mixedprec.parallelize.expert_parallel import (
    install_expert_averaging,
    refuse_numbered_names,
    stack_local_experts,
)
from lightning_mixedprec.parallelize.fused_loss import apply_fused_loss
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.parallelize.rebind import redirect_references
from lightning_mixedprec.parallelize.recomputer import Recomputer
from lightning_mixedprec.parallelize.resident import is_resident, keep_layer_drop, resolve_resharding
from lightning_mixedprec.parallelize.shard import (
    Placed,
    apply_prefetch,
    blank_names,
    check_same_model,
    place_whole,
    prepare_quantized_layers,
    shard,
)
from lightning_mixedprec.parallelize.splitting import Splitting
from lightning_mixedprec.parallelize.user_layout import read_layout
from lightning_mixedprec.planning.fp8 import with_fp8
from lightning_mixedprec.planning.freeze import FreezeConfig, FreezeSource, apply_decisions, decide
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.recomputation import WHOLE, Recomputation
from lightning_mixedprec.precision.direct_calls import autocast_direct_calls, forget_direct_calls
from lightning_mixedprec.precision.fp8 import Fp8, open_backend
from lightning_mixedprec.precision.master_seeds import AppliedPlan
from lightning_mixedprec.precision.regions import install_regions
from lightning_mixedprec.precision.storage import report_raised, store_buffers
from lightning_mixedprec.weights.materialize import fill_blanks


def outline(root: LightningModule, options: ParallelOptions) -> Plan:
    """The plan in short, before anything is placed."""
    decisions = decide(root, _freeze_rules(root))
    apply_decisions(root, decisions)
    return Splitting(root, options).added_to(options.plan_for(root, decisions), options)[0]


def _freeze_rules(root: LightningModule) -> list[FreezeConfig]:
    return [callback.freeze_config for callback in root.trainer.callbacks if isinstance(callback, FreezeSource)]  # type: ignore[attr-defined]


def parallelize(root: LightningModule, options: ParallelOptions, rank_group: RankGroup) -> Parallelized:
    device, meshes, earlier = options.device, options.meshes, Parallelized.of(root)

    # What the module did to its own layout becomes options.
    rules = _freeze_rules(root)
    refuse_numbered_names(root, rules, meshes)
    layout = read_layout(root, meshes, is_ours=earlier is not None)
    options = options.completed_by(stack_local_experts(root, layout, meshes))
    options = options.completed_by_budget(root).completed_by_preset(root)
    options.check(root)

    # Freeze, which goes for all that is quantized.
    quantize_on(root, device, keep_there=meshes is None)
    decisions = decide(root, rules)
    apply_decisions(root, decisions)

    # Keep an earlier run's layout, or make the model whole again.
    if earlier is not None:
        if earlier.is_intact(options) and earlier.stores_as(options.plan_for(root, decisions)):
            if root.trainer.state.fn == "fit":
                earlier.keep_masters()
            earlier.attach()
            return earlier
        earlier.release()

    # Plan.
    splitting, asked = Splitting(root, options), options
    plan, options = splitting.added_to(options.plan_for(root, decisions), options)
    plan = options.user_layout.completed(plan)
    plan = replace(plan, preset=options.preset_report, exchanges=options.exchanges)
    fp8 = Fp8()
    if options.fp8:
        fp8 = open_backend(options.fp8, device)
        plan = with_fp8(plan, root, options.fp8.exclude, fp8.multiple, options.fp8.min_width)
    check_same_model(plan, rank_group)
    checkpointed = checkpoint_targets(root, plan, options.activation_checkpointing)

    # Wrap forward methods, innermost first.
    remove_overrides(root)
    forget_direct_calls(root)
    if options.fused_loss:
        plan = apply_fused_loss(root, plan)
    patches = ExitStack() if meshes is None else prepare_quantized_layers(root, device)
    fp8.install(root, plan)
    splitting.install_in_layers()
    install_expert_averaging(root, options.user_layout, meshes)
    install_regions(root, plan, device.type)
    watched = device.type == "cuda" and rank_group.size > 1
    compiles, how = None if splitting.compiles_layers else options.compile_blocks, options.recomputation
    if compiles is not None and how == Recomputation(selective=True):  # the compiler does that by itself
        compiles, checkpointed = recomputing_cheap_operations(compiles), []
    graphs = None if compiles is None else apply_compile(root, plan, compiles, watched)
    splitting.install_inside_recomputation(plan)
    if how == WHOLE:
        apply_activation_checkpointing(checkpointed, fp8.checkpoint)
    else:
        Recomputer(how, fp8.checkpoint).install(checkpointed)
    steered = None
    if options.left_to_budget is not None:
        steered = Recomputer(WHOLE if "activation_checkpointing" in options.left_to_budget else None, fp8.checkpoint)
        steered.install(blocks_of(root, plan))
    splitting.install_outside_recomputation(plan, watched)

    # Store every tensor in its storage dtype, and fill those that have no values yet.
    placed = Placed(blank=blank_names(root, rank_group))
    store_buffers(root, plan)
    move_buffers(root, device)
    if meshes is None:
        place_whole(root, plan, device, placed)
    else:
        resolved = resolve_resharding(plan, options, rank_group)
        resident = is_resident(plan, resolved)
        shard(root, plan, resolved, placed)
        keep_layer_drop(root)
        apply_prefetch(root, plan, options.prefetch)
    redirect_references(root)
    fill_blanks(root, plan, device, placed.blank, placed.seeds, rank_group, placed.writes)
    move_other_state(root, device)
    report_device(root, device)

    # Hook the calls into the model.
    applied = AppliedPlan(root, plan, placed.seeds)
    model = Parallelized(root, asked, rank_group, applied, fp8, patches=patches, steered=steered)
    if meshes is None:
        model.graphs = graphs
        model.direct_calls = autocast_direct_calls(root, plan)
    else:
        model.runtime = Runtime(root, plan, device, rank_group.group, resident)
        model.buffers = BufferSync(root, rank_group, device, model.runtime.buffers_resized)
        options.user_layout.finish(root)
        model.splitting = splitting.attach(model.runtime, plan, model.patches)
        for handle in install_forward_hooks(root, plan, model.runtime):
            model.patches.enter_context(handle)
        model.patches.enter_context(patch_module_methods(root, model.runtime))
    if options.compile_blocks is not None:
        share_compiled_code(root, plan)
    model.applied.overrides = keep_overrides(root)
    model.attach()

    # Carry over what an earlier layout held.
    model.restore_masters()

    report_raised(plan)
    rank_zero_info(plan.summary())
    return model
