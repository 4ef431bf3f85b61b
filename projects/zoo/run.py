"""Verifies a tiny model of each language-model architecture in the installed transformers, on two CPU ranks.

    default     all three stages of `verify`
    memory      the fp32 stage under preset="memory"
    pretrained  `from_pretrained`, fit, `export` and transformers' reload give DDP's update and logits
    speed       all three stages under preset="speed", on a sample
    tensor, expert, context
                that kind of parallelism, with accumulation and clipping, against one plain process

A case `works`, is `refused` with a fix that works, is `loud` (any other error, a false alarm of a self-check included),
is `silent` (another result and no error), or is `skipped` (no tiny model trains under DDP). Under the last three
a case is `refused` where it stops before any update with an error that names the argument.
"""

import argparse
import json
import logging
import os
import random
import shutil
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path

import parallel
import torch
import transformers
from transformers.models.auto import modeling_auto

import lightning_mixedprec
from lightning_mixedprec.cli.config.target import Target
from lightning_mixedprec.cli.verify.differences import Update, in_full_precision
from lightning_mixedprec.cli.verify.ranks import Ranks, RunError
from lightning_mixedprec.cli.verify.settings import Settings
from lightning_mixedprec.cli.verify.stages import NoReferenceError, Stage, Verification
from lightning_mixedprec.cli.verify.tiny_model import TinyModel, TinyTask, new_model, tiny_model

MODES = ("default", "memory", "pretrained", "speed", *parallel.MODES)
KINDS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM", "image": "IMAGE_TEXT_TO_TEXT"}
STEPS, MOST_PARAMETERS = 2, 4_000_000
FP32 = Settings().in_full_precision()
# What a user would pass with --arg: these classes' default configs are not a model's, or too large when shrunk.
PINNED = {
    "bamba": {"attn_layer_indices": [1]},
    # On a text that is short for their blocks, these two build new layers in their first forward pass.
    "big_bird": {"block_size": 2, "num_random_blocks": 1},
    "bigbird_pegasus": {"block_size": 2, "num_random_blocks": 1},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": {"vocabulary_map": {"<image>": 5}},
    "codegen": {"n_head": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "glm4v_moe_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
    "glm4v_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "reformer": {
        "axial_pos_shape": [4, 4],
        "axial_pos_embds_dim": [16, 16],
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 4,
        "hidden_dropout_prob": 0.0,  # it seeds its dropout from the clock
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
}


@dataclass(frozen=True, kw_only=True)
class Loaded(TinyModel):
    folder: Path
    frozen: list

    def build(self):
        model = lightning_mixedprec.from_pretrained(self.folder)
        for name in self.frozen:  # transformers thaws them as it loads
            model.get_parameter(name).requires_grad_(False)
        return TinyTask(model, self.batches, self.rate)


def tiny_of(name):
    group, model_type = name.split("/")
    listed = getattr(modeling_auto, f"MODEL_FOR_{KINDS[group]}_MAPPING_NAMES")[model_type]
    kind = getattr(transformers, listed if isinstance(listed, str) else listed[0])
    config = (kind.config_class if group == "causal" else transformers.CONFIG_MAPPING[model_type])()
    if group == "causal" and hasattr(config, "is_decoder") and not config.is_encoder_decoder:
        config.is_decoder = True
    try:
        with torch.device("meta"):
            outline = kind(config)
    except Exception:  # the default config builds no model, so there are no kinds of layer to keep
        outline = kind.__new__(kind)
        torch.nn.Module.__init__(outline)
        outline.config = config
    return tiny_model(outline, PINNED, MOST_PARAMETERS)


def through_files(tiny, verification, ranks, settings):
    folder, stage = Path(ranks.folder, "files"), Stage("pretrained")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        (model := new_model(tiny.kind, tiny.config)).save_pretrained(folder / "start")
        torch.testing.assert_close(tiny.kind.from_pretrained(folder / "start").state_dict(), model.state_dict())
    except Exception as error:
        raise NoReferenceError("transformers does not load what it saved") from error
    ddp = verification.reference(FP32)
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    loaded = Loaded(
        **{field.name: getattr(tiny, field.name) for field in fields(tiny)}, folder=folder / "start", frozen=frozen
    )
    try:
        ours = Verification(Target(loaded), ranks, STEPS, str).train(settings, save=str(folder / "last.ckpt"))
        lightning_mixedprec.export(folder / "last.ckpt", folder / "out", progress=False)
        exported, loading = tiny.kind.from_pretrained(folder / "out", output_loading_info=True)
    except Exception as error:
        return Stage("pretrained", error=error.message if isinstance(error, RunError) else repr(error))
    assert not loading["missing_keys"], loading
    reloaded = {**ours.after_steps, **{f"model.{name}": p.detach() for name, p in exported.named_parameters()}}
    expected, found = Update(ddp.start, ddp.after_steps), Update(ddp.start, reloaded)
    if in_full_precision(expected, found, ddp.buffers, None):
        nudged = verification.reference(FP32, nudged=True)
        stage.differences = in_full_precision(expected, found, ddp.buffers, Update(nudged.start, nudged.after_steps))
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if f"model.{name}" in ours.after_steps and name in model.state_dict():
                tensor.copy_(ours.after_steps[f"model.{name}"])
        logits = []
        for each in (model, exported):
            torch.manual_seed(0)
            logits.append(each.eval()(**tiny.batches[0]).logits)
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4, equal_nan=True)
    return stage


def verdict_on(mode, tiny, verification, ranks):
    if mode in parallel.MODES:
        return parallel.verdict_on(mode, tiny, ranks)
    try:
        if mode == "pretrained":
            stages = [verification.explained(lambda s: through_files(tiny, verification, ranks, s), FP32)]
        elif mode == "memory":
            stages = [verification.explained(verification.against_ddp, FP32.with_strategy(preset="memory"))]
        else:
            stages = list(verification.stages(Settings(strategy={"preset": "speed"} if mode == "speed" else {})))
    except NoReferenceError as error:
        return "skipped", str(error)
    except AssertionError as error:
        return "silent", str(error)
    last = stages[-1]
    if last.passed:
        return "works", "; ".join(stage.summary for stage in stages)
    names_its_fix = last.error and last.fix and last.fix in last.error and "SelfCheckError" not in last.error
    return "refused" if names_its_fix else "loud" if last.error else "silent", str(last)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", help="model types, such as llama or seq2seq/bart")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--sample", type=int, help="how many architectures to draw (default: all)")
    parser.add_argument("--speed-sample", type=int, default=8, help="how many of them are compiled")
    parser.add_argument("--again", nargs="+", default=(), metavar="VERDICT", help="rerun those results, such as loud")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="a file of JSON lines; a second run goes on where it ends")
    arguments = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="critical")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    names = [
        f"{group}/{name}"
        for group, key in KINDS.items()
        for name in getattr(modeling_auto, f"MODEL_FOR_{key}_MAPPING_NAMES")
    ]
    names = sorted(name for name in names if not arguments.only or {name, name.split("/")[1]} & set(arguments.only))
    random.Random(arguments.seed).shuffle(names)  # so that any part of a run is a fair sample
    lines = arguments.results.read_text().splitlines() if arguments.results and arguments.results.exists() else []
    known = {(row["name"], row["mode"]): row["verdict"] for row in map(json.loads, lines)}
    known = {case: verdict for case, verdict in known.items() if verdict not in arguments.again}
    counts = {mode: Counter() for mode in arguments.modes}
    with Ranks(2, "cpu", 600, reuse=True) as ranks:
        for index, name in enumerate(names[: arguments.sample]):
            modes, tiny = [mode for mode in counts if mode != "speed" or index < arguments.speed_sample], None
            for mode in modes:
                if (name, mode) not in known:
                    began = time.monotonic()
                    try:
                        if tiny is None:
                            tiny = tiny_of(name)
                            verification = Verification(Target(tiny), ranks, STEPS, str)
                    except Exception as error:
                        tiny = error
                    failed = isinstance(tiny, Exception)
                    verdict, detail = ("skipped", str(tiny)) if failed else verdict_on(mode, tiny, verification, ranks)
                    known[name, mode] = verdict
                    if verdict not in ("works", "skipped") and "no weight is split" not in detail:
                        print(f"{verdict:8}{name} [{mode}] {detail}", flush=True)
                    if arguments.results:
                        row = {"name": name, "mode": mode, "verdict": verdict, "detail": detail}
                        row |= {
                            "model": None if failed else tiny.summary,
                            "seconds": round(time.monotonic() - began, 1),
                        }
                        with arguments.results.open("a") as file:
                            print(json.dumps(row), file=file)
                counts[mode][known[name, mode]] += 1
    for mode, count in counts.items():
        print(f"{mode}: {', '.join(f'{number} {verdict}' for verdict, number in count.most_common())}")
    total = sum(counts.values(), Counter())
    return 0 if total["works"] and not (total["loud"] or total["silent"]) else 1


if __name__ == "__main__":
    sys.exit(main())
