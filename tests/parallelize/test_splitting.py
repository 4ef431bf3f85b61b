"""Tensor, expert and context parallelism of unchanged models, alone and with the rest, against one process."""

import json
import re
from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_mixedprec import (
    GradientMonitor,
    MasterAdamW,
    NonFiniteTracer,
    PrecisionAudit,
    SpeedMonitor,
    TokenWeightedLoss,
    export,
    from_pretrained,
)
from lightning_mixedprec.cli import main
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.weights.file_tensors import InSafetensors
from tests.parallelize.models import Dealt, ExpertParallel, TensorParallel
from tests.parallelize.splitting import (
    CONTEXT,
    EXPERT,
    OWN_PLAN,
    TENSOR,
    Own,
    OwnBlock,
    Talk,
    always,
    assert_trains_as_one_process,
    batches_at_once,
    exhaustive,
    language_model,
    oracle,
    refusals,
    texts,
    train,
)
from tests.ranks import rank
from tests.training import (
    Logged,
    adamw,
    assert_close,
    assert_same_training,
    batches,
    make_trainer,
    plain_loop,
    weights,
)

PLAN = {"parallel_plan": OWN_PLAN}
RESIDENT = {"reshard_after_forward": False, "reduce_every": "step"}


def kinds(*usual):
    """The other kinds run under EXHAUSTIVE=1."""
    named = {"tensor": TENSOR, "expert": EXPERT, "context": CONTEXT}
    cases = [pytest.param(kind, id=name, marks=[] if kind in usual else exhaustive) for name, kind in named.items()]
    return pytest.mark.parametrize("kind", cases)


each_kind = kinds(TENSOR, EXPERT, CONTEXT)


@each_kind
@pytest.mark.core
@pytest.mark.parametrize("rest", always(1, [{"preset": "memory"}, {}, RESIDENT]), ids=["memory", "default", "resident"])
def test_a_transformers_model_trains_by_its_own_plans(ranks, kind, rest):
    assert_trains_as_one_process(ranks, partial(Talk, form="packed"), kind | rest)


@each_kind
@pytest.mark.core
def test_any_model_trains_by_a_plan_that_is_passed(ranks, kind):
    plan = {**OWN_PLAN, "embedding": "embedding_rowwise", "head": "colwise_gather_output"}
    assert_trains_as_one_process(ranks, Own, kind | {"parallel_plan": plan} | RESIDENT)


def test_a_module_may_carry_its_plans_and_gets_only_its_parts(ranks):
    class Planned(Own):
        tp_plan = {f"model.{name}": style for name, style in OWN_PLAN.items() if "experts" not in name}

        def on_train_end(self):
            held = sum(weight.to_local().nbytes for weight in self.parameters())
            assert self.model.layers[0].q.weight.to_local().shape == (4, 8)
            assert held == self.trainer.strategy.plan.budget().weights

    assert_trains_as_one_process(ranks, Planned, TENSOR)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, EXPERT | CONTEXT),
        pytest.param(4, TENSOR | EXPERT | CONTEXT, marks=pytest.mark.long),
        pytest.param(4, TENSOR, marks=exhaustive),
        pytest.param(4, {**CONTEXT, **EXPERT, "replicate_size": 2}, marks=exhaustive),
        pytest.param(4, {"context_parallel_size": 4, **EXPERT}, marks=exhaustive),
    ],
    ids=str,
)
def test_they_work_with_each_other(ranks, size, layout):
    assert_trains_as_one_process(ranks, Own, layout | PLAN | {"activation_checkpointing": True}, size=size)


@exhaustive
@each_kind
def test_the_speed_preset_compiles(ranks, kind):
    def run():
        from torch._dynamo.utils import counters

        torch.compiler.reset()
        counters.clear()
        strategy = kind | {"preset": "speed", "compile_blocks": {"backend": "aot_eager"}}
        return train(make, strategy, texts()), counters["stats"]["unique_graphs"]

    make = partial(Talk, "qwen3_moe" if kind is EXPERT else "qwen3", num_hidden_layers=1 if kind is EXPERT else 2)
    found, graphs = zip(*ranks(2, run), strict=True)
    assert_close(found, oracle(make, kind, texts()), 2e-6)
    assert min(graphs) > 0


@pytest.mark.long
def test_compiled_split_layers_take_batches_of_any_length(ranks):
    data = [batch for length in (12, 9, 14) for batch in texts(2, length=length)]

    def run(strategy):
        torch.compiler.reset()
        trainer = make_trainer(strategy=strategy, use_distributed_sampler=False)
        trainer.fit(module := Own(), DataLoader(data, batch_size=None))
        return weights(module)

    assert_close(ranks(2, run, TENSOR | PLAN | {"compile_blocks": {"backend": "aot_eager"}}), run({}), 2e-6)


@pytest.mark.parametrize(("size", "heads"), always(0, [(2, 1), (4, 2)]))
def test_ranks_share_a_key_head_where_there_are_too_few(ranks, size, heads):
    make = partial(Talk, "qwen3", num_key_value_heads=heads, form="packed")
    assert_trains_as_one_process(ranks, make, {"tensor_parallel_size": size}, size=size)


@kinds(TENSOR)
def test_lora_trains_on_split_layers(ranks, kind):
    lora = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
    assert_trains_as_one_process(
        ranks, partial(Talk, lora=lora, num_key_value_heads=1), kind | {"activation_checkpointing": True}
    )


@each_kind
@pytest.mark.parametrize("precision", always(1, ["16-mixed", "bf16-mixed"]))
def test_16_bits_follow_fp32_and_the_norm_is_the_whole_models(ranks, kind, precision):
    def run():
        plugin = {"init_scale": 256} if precision == "16-mixed" else None
        callbacks = [GradientMonitor(), logged := Logged()]
        found = train(Own, kind | PLAN, texts(), precision=precision, plugin=plugin, callbacks=callbacks)
        return found, logged.column("grad_norm")[-1]

    (found, norms), expected = zip(*ranks(2, run), strict=True), []
    assert_same_training(found, oracle(Own, kind, texts(), norms=expected), weights(Own()), share=0.2)
    assert norms == pytest.approx(expected * 2, rel=0.02)


# The Trainer's arguments, and how far from fp32 each may end.
OTHERS = {
    "offload": (lambda: {"strategy": {"cpu_offload": True, "prefetch": 2}}, 1e-3),
    "layers recomputed": (
        lambda: {"strategy": {"activation_checkpointing": ["Experts", "RMSNorm", "LayerNorm"]}},
        1e-3,
    ),
    "diagnostics": (lambda: {"precision": "bf16-mixed", "callbacks": [PrecisionAudit(), NonFiniteTracer()]}, 0.2),
    "an average": (lambda: {"callbacks": [L.pytorch.callbacks.WeightAveraging()]}, 1e-3),
    "protected": (
        lambda: {"precision": "bf16-mixed", "strategy": {"keep_fp32": ["*.q", "*.head_norm", "Experts"]}},
        0.2,
    ),
}


@each_kind
@pytest.mark.parametrize(
    "way",
    always(
        1,
        [
            {"memory_budget": "1GB"},
            {"activation_checkpointing": "tiled,offload"},
            {"activation_checkpointing": "selective"},
        ],
    ),
    ids=str,
)
def test_a_memory_budget_and_each_way_of_recomputing(ranks, kind, way):
    assert_trains_as_one_process(ranks, Talk, kind | way, texts(4))


@exhaustive
@each_kind
@pytest.mark.parametrize("other", OTHERS)
def test_other_features(ranks, tmp_path, kind, other):
    def run():
        options = OTHERS[other][0]()
        return train(Own, kind | PLAN | options.pop("strategy", {}), texts(), default_root_dir=tmp_path, **options)

    assert_same_training(ranks(2, run), oracle(Own, kind, texts()), weights(Own()), share=OTHERS[other][1])


@exhaustive
@each_kind
def test_16_bit_storage_with_masters(ranks, kind):
    make = partial(Own, optimizer=partial(MasterAdamW, lr=1e-2, eps=1e-2))
    found = ranks(2, train, make, kind | PLAN, texts(6), precision="16-true", plugin={"init_scale": 256})
    expected = oracle(partial(Own, optimizer=partial(adamw, eps=1e-2)), kind, texts(6))
    # The keys' bias has no gradient, so it moves by less than the rounding of its working copy.
    expected = {name: value for name, value in expected.items() if not name.endswith("k.bias")}
    assert_same_training(found, expected, weights(Own()), share=0.4)


@exhaustive
@each_kind
def test_fp8(ranks, kind):
    pytest.importorskip("torchao.float8")
    make = partial(Talk, "qwen3_moe" if kind is EXPERT else "llama", hidden_size=32, intermediate_size=32, head_dim=16)
    options = {"precision": "transformer-engine", "plugin": {"fp8_backend": "torchao"}}
    data = texts(length=32)
    assert_same_training(ranks(2, train, make, kind, data, **options), oracle(make, kind, data), weights(make()), 0.7)


@exhaustive
def test_a_quantized_base_takes_context_parallelism_and_refuses_tensor_parallelism(ranks, tmp_path):
    from peft import LoraConfig, get_peft_model

    language_model("llama", hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path)

    def build():
        return get_peft_model(from_pretrained(tmp_path, quantization="nf4"), LoraConfig(init_lora_weights=False))

    def adapters(strategy):
        return {n: w for n, w in train(partial(Talk, build=build), strategy, texts()).items() if "lora" in n}

    assert_close(ranks(2, adapters, CONTEXT), ranks(2, adapters, {})[0])
    assert all("it is quantized" in said for said in refusals(ranks, partial(Talk, build=build), TENSOR))


@kinds(EXPERT)
@pytest.mark.parametrize("count", [None, lambda batch: (batch[1][:, 1:] >= 0).sum()], ids=["seen", "given"])
def test_token_weights_give_the_gradient_of_one_batch(ranks, kind, count):
    data = texts()
    data[0][1][1::2] = -100  # the second rank has none
    data[1][1][0, 3:] = -100
    found = ranks(2, lambda: train(Own, kind | PLAN, data, callbacks=[TokenWeightedLoss(count)]))
    assert_close(found, plain_loop(Own, [tuple(map(torch.cat, zip(*data, strict=True)))], clip=0.5), 2e-6)


def test_a_rank_whose_stream_has_ended_still_trains_its_experts(ranks):
    data = texts(3)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter([tuple(column[rank() :: 2] for column in batch) for batch in data[: 3 - rank()]])

    class Ending(Own):
        def loss(self, tokens, labels, index):
            return super().loss(tokens, labels, index) * (index < 3 - self.share)

    def run():
        make_trainer(strategy=EXPERT | PLAN).fit(module := Own(), DataLoader(Stream(), batch_size=None))
        return weights(module)

    assert_close(ranks(2, run), plain_loop(Ending, data, size=2), 2e-6)


def test_a_rank_that_is_sent_no_token_stays_in_step(ranks):
    class Biased(OwnBlock):
        def __init__(self):
            super().__init__()
            self.router.bias.data[:2] += 20

    assert_trains_as_one_process(ranks, partial(Own, Biased), EXPERT | PLAN)


@pytest.mark.parametrize("rest", [{}, RESIDENT], ids=["default", "resident"])
def test_ranks_may_predict_different_numbers_of_batches_with_each_others_experts(ranks, rest):
    rows = texts(1, 5)[0][0]

    def run():
        found = make_trainer(strategy=EXPERT | PLAN | rest).predict(Own(), DataLoader(list(zip(rows, strict=True))))
        return torch.cat(found).cpu()

    for at, found in enumerate(ranks(2, run)):
        torch.testing.assert_close(found, Own().model(rows[at::2]))


@kinds(CONTEXT)
def test_validation_generation_and_a_second_layout(ranks, kind):
    data = texts()

    class Generating(Talk):
        def predict_step(self, batch, index):
            return self.model.generate(batch, max_new_tokens=3, min_new_tokens=3, use_cache=True).cpu()

    make = partial(Generating, output_router_logits=False)

    def run():
        module, options = make(), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
        module.val_dataloader = lambda: DataLoader(data, batch_size=None)
        make_trainer(strategy=kind, num_sanity_val_steps=1, **options).fit(module, Dealt(data))
        prompts = DataLoader([data[0][0]], batch_size=None)
        trainers = (make_trainer(strategy=layout, use_distributed_sampler=False) for layout in (kind, {}))
        return [trainer.predict(module, prompts)[0] for trainer in trainers], weights(module)

    trained = make()
    trained.load_state_dict(expected := oracle(make, kind, data))
    for generated, found in ranks(2, run):
        assert_close([found], expected, 2e-6)
        assert_close(generated, trained.eval().predict_step(data[0][0], 0), 0)


@pytest.mark.parametrize(
    ("size", "saved_on", "resumed_on"),
    [
        (2, TENSOR, EXPERT),
        pytest.param(2, EXPERT, CONTEXT, marks=exhaustive),
        pytest.param(2, CONTEXT | {"checkpoint_format": "full"}, TENSOR, marks=exhaustive),
        pytest.param(4, EXPERT, {"expert_parallel_size": 4}, marks=pytest.mark.long),
        pytest.param(4, {"expert_parallel_size": 4}, TENSOR | EXPERT, marks=exhaustive),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_on_another_layout(ranks, tmp_path, size, saved_on, resumed_on):
    data, path, make = texts(), tmp_path / "epoch.ckpt", partial(Own, optimizer=partial(adamw, eps=1e-3))
    ranks(size, train, make, saved_on | PLAN, data, save=path)
    found = ranks(size, train, make, resumed_on | PLAN, data, load=path, max_epochs=2)
    assert_close(found, plain_loop(make, data * 2, accumulate=2, clip=0.5))


@pytest.mark.parametrize("kind", always(1, [EXPERT, TENSOR]), ids=["expert", "tensor"])
def test_each_rank_reads_its_own_part_of_the_files_and_the_export_is_whole(ranks, tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    make, data = partial(Talk, output_router_logits=False), texts()
    make().model.save_pretrained(tmp_path / "start")

    def run():
        read, stock = {}, InSafetensors.read

        def noting(source, rows=None):
            read[source.key] = len(values := stock(source, rows))
            return values

        with Patch(InSafetensors, "read", noting):
            loaded = partial(Talk, build=partial(from_pretrained, tmp_path / "start"))
            return train(loaded, kind, data, save=tmp_path / "last.ckpt"), read

    found, reads = zip(*ranks(2, run), strict=True)
    assert_close(found, expected := oracle(make, kind, data), 2e-6)
    assert [read["model.layers.0.self_attn.q_proj.weight"] for read in reads] == [8, 8]
    if kind is EXPERT:
        assert [{key.split(".")[5] for key in read if ".experts." in key} for read in reads] == [{*"01"}, {*"23"}]
    export(tmp_path / "last.ckpt", tmp_path / "out", progress=False)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert_close([{f"model.{name}": value for name, value in exported.items()}], expected, 2e-6)


class Recording(L.pytorch.loggers.Logger):
    name, version = "recording", 0

    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_metrics(self, metrics, step=None):
        self.rows.setdefault(step, {}).update(metrics)

    def log_hyperparams(self, *args):
        pass


def test_each_experts_share_of_all_ranks_tokens_is_logged(ranks):
    data, module, chosen = texts(), Own(), []
    module.model.layers[1].experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    module.model(torch.cat([tokens for tokens, _ in data]))
    expected = chosen[0].flatten().bincount() / chosen[0].numel()

    def run():
        strategy = EXPERT | PLAN | {"activation_checkpointing": True}
        train(Own, strategy, data, logger=(logger := Recording()), log_every_n_steps=1)
        return logger.rows[0]

    row = ranks(2, run)[0]
    assert [row[f"expert_share/model.layers.1.experts/{at}"] for at in range(4)] == pytest.approx(expected.tolist())
    assert row["expert_share/max"] >= float(expected.max()) - 1e-6


@kinds()
def test_the_speed_monitor_counts_each_token_and_product_once(ranks, kind):
    def per_token(strategy):
        callbacks = [SpeedMonitor(), logged := Logged()]
        train(partial(Talk, "llama") if kind is not EXPERT else Talk, strategy, texts(), callbacks=callbacks)
        row = logged.rows[-1]
        return row["tflops"] / row["tokens_per_second"], row["tokens_per_second"] / row["samples_per_second"]

    (split, length), (plain, _) = (ranks(2, per_token, strategy)[0] for strategy in (kind, {}))
    assert length == pytest.approx(31)
    # The ranks that share a batch each run the head.
    head = 6 * 16 * 64 / 2 / 1e12 * (2 // batches_at_once(kind) - 1)
    assert split == pytest.approx(plain + head, rel=0.01)


@pytest.mark.parametrize(
    ("make", "strategy", "words"),
    [
        (Own, TENSOR, "tensor_parallel_size=2 .* no module has a tp_plan"),
        (Own, EXPERT, "expert_parallel_size=2 .* no module has an ep_plan"),
        (Own, TENSOR | {"parallel_plan": {"layer.*.q": "colwise"}}, r"names 'layer.\*.q', which is not there"),
        (Own, TENSOR | {"parallel_plan": {"norm": "colwise"}}, "model.layers.0.norm: it is a LayerNorm"),
        (Own, CONTEXT | {"blocks": []}, "context_parallel_size=2 splits the tokens inside blocks"),
        (partial(Talk, num_experts=3), EXPERT, "2 does not divide dimension 0"),
        (partial(Talk, lora={"target_parameters": ["experts.down_proj"]}), EXPERT, "experts: it has an adapter"),
        (TensorParallel, TENSOR | PLAN, "parallel_plan is for a module that splits nothing itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_split_is_refused_at_set_up(ranks, make, strategy, words):
    for said in refusals(ranks, make, strategy):
        assert re.search(words, said), said


def test_token_weights_are_refused_where_the_model_routes_tokens_itself(ranks):
    strategy, callbacks = {"device_mesh": {"dp": 1, "ep": 2}}, [TokenWeightedLoss(len)]
    for said in refusals(ranks, ExpertParallel, strategy, batches(1), callbacks=callbacks):
        assert "TokenWeightedLoss cannot weigh the gradients of experts" in said


def test_an_unknown_style_in_a_models_own_plan_is_refused_by_name(ranks):
    class Novel(Own):
        tp_plan = {"model.layers.*.q": "diagonal"}

    assert all("'model.layers.0.q' the style 'diagonal'" in said for said in refusals(ranks, Novel, TENSOR))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"parallel_plan": {"q": "diagonal"}}, "gives 'q' the style 'diagonal'"),
        ({"parallel_plan": ["q"]}, "must map names to styles"),
        ({"context_parallel_size": 3}, "context_parallel_size=3 does not divide the 4 ranks"),
        ({"expert_parallel_size": 4, **TENSOR}, "expert_parallel_size=4 does not divide the 4 ranks"),
        ({"expert_parallel_size": 0}, "1 or more"),
        ({"device_mesh": {"dp": 4}, **EXPERT}, "Leave out"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_any_process_starts(arguments, words):
    with pytest.raises(ValueError, match=words):
        make_trainer(strategy=arguments, devices=4)


@exhaustive
@pytest.mark.cpu_only
def test_plan_sends_tokens_to_all_experts_alike_where_the_router_would_not(tmp_path, capsys):
    config = language_model(hidden_size=256, moe_intermediate_size=256, output_router_logits=False).config
    config.architectures = ["Qwen3MoeForCausalLM"]
    config.save_pretrained(tmp_path)

    def peak(*arguments):
        assert main(["plan", str(tmp_path), "--ranks=4", "--batch-shape=1,4097", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)["forecast"]["peak"]

    assert peak("--strategy-arg=expert_parallel_size=2") == pytest.approx(peak(), rel=0.25)
