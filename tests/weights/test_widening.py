"""Releases in block-wise FP8 and MXFP4, against transformers' own dequantization."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lightning_mixedprec import export, from_pretrained
from lightning_mixedprec.cli import main
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.weights import widening
from lightning_mixedprec.weights.file_tensors import InMemory
from lightning_mixedprec.weights.lazy_tensor import is_deferred
from tests.training import Task, assert_close, batches, loader, make_trainer, plain_loop, weights

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2}
BLOCK = (8, 16)


def codes_and_scales(shape, block=BLOCK):
    grid = [-(-size // side) for size, side in zip(shape[-2:], block, strict=True)]
    return torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(*shape[:-2], *grid) / 30 + 0.01


def deepseek(folder):
    config = transformers.DeepseekV3Config(
        **SIZES,
        moe_intermediate_size=16,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        kv_lora_rank=16,
        q_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=8,
    )
    transformers.DeepseekV3ForCausalLM(config).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if "proj" in key]:
        tensors[key], tensors[f"{key}_scale_inv"] = codes_and_scales(tensors[key].shape)
    return tensors, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}


def gpt_oss(folder):
    config = transformers.GptOssConfig(**SIZES, num_local_experts=3, head_dim=8)
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(118, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return tensors, {"quant_method": "mxfp4"}


def published(folder, make, edit=dict, **fields):
    torch.manual_seed(0)
    tensors, quantization = make(folder)
    save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})
    config = {**json.loads((folder / "config.json").read_text()), "quantization_config": quantization, **fields}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def dequantizing(make):
    return (transformers.Mxfp4Config if make is gpt_oss else transformers.FineGrainedFP8Config)(dequantize=True)


def by_transformers(folder, make, dtype=torch.float32):
    options = {"quantization_config": dequantizing(make), "dtype": dtype, "use_kernels": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return model.float() if dtype == torch.float32 else model  # some releases widen to bf16 whatever the dtype


class Language(Task):
    def loss(self, x, y, index):
        tokens = (x.abs() * 9).long() % 32
        return self.model(tokens, use_cache=False).logits.square().mean()


def train(build, path, **options):
    """The weights, and the largest share of a quantized tensor's rows that this rank widened at once."""
    shares = [0]

    def noting(read):
        return lambda self, rows=None: (shares.append(len(part := read(self, rows)) / self.shape[0]), part)[1]

    with pytest.MonkeyPatch.context() as patch:
        for kind in (widening._Blockwise, widening._Mxfp4):
            patch.setattr(kind, "read", noting(kind.read))
        (trainer := make_trainer(**options)).fit(module := Language(build), loader(batches(2)))
    trainer.save_checkpoint(path)
    return weights(module), sum(shares) / max(1, len(shares) - 1)


@pytest.mark.parametrize("make", [deepseek, gpt_oss])
def test_each_rank_widens_its_rows_and_the_export_opens(ranks, tmp_path, make):
    folder = published(tmp_path / "release", make)
    model = from_pretrained(folder, quantization_config=dequantizing(make))
    assert all(map(is_deferred, model.parameters()))
    torch.testing.assert_close(weights(model), weights(by_transformers(folder, make, torch.bfloat16)), rtol=0, atol=0)

    results, shares = zip(*ranks(2, train, partial(from_pretrained, folder), tmp_path / "run"), strict=True)
    assert_close(results, plain_loop(partial(Language, partial(by_transformers, folder, make)), batches(2), size=2))
    # An expert of DeepSeek's is a tensor of its own, which one rank reads.
    assert all(0 < share < 0.8 for share in shares)

    out = export(tmp_path / "run", tmp_path / "out", progress=False)
    opened = transformers.AutoModelForCausalLM.from_pretrained(out, use_kernels=False)
    assert opened.dtype == torch.bfloat16 and not hasattr(opened.config, "quantization_config")
    for name, value in opened.state_dict().items():
        assert torch.equal(value, results[0][f"model.{name}"].to(value.dtype)), name


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_adapter_merges_into_the_release_that_its_checkpoint_left_out(tmp_path, precision):
    peft = pytest.importorskip("peft")
    folder = published(tmp_path / "release", deepseek)

    def adapted():
        return peft.get_peft_model(from_pretrained(folder), peft.LoraConfig(r=2, target_modules=["o_proj"]))

    trained, _ = train(adapted, tmp_path / "run", precision=precision, strategy={"save_trainable_only": True})
    merged = weights(from_pretrained(export(tmp_path / "run", tmp_path / "out", "fp32", merge=True, progress=False)))
    layer = "model.layers.1.self_attn.o_proj"
    a, b = (trained[f"model.base_model.model.{layer}.lora_{side}.default.weight"] for side in "AB")
    base = trained[f"model.base_model.model.{layer}.base_layer.weight"]
    assert b.any()
    torch.testing.assert_close(merged[f"{layer}.weight"], base.float() + 4 * b @ a, rtol=2**-8, atol=1e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(12, 24), (20, 40), (3, 12, 24)])
def test_a_last_block_that_is_cut_short_keeps_the_published_size(shape):
    """As DeepSeek-V3's are. transformers takes the size from the grid, so it is given whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scales = codes_and_scales(shape)
    padded = torch.zeros(*shape[:-2], scales.shape[-2] * BLOCK[0], scales.shape[-1] * BLOCK[1])
    padded[..., : shape[-2], : shape[-1]] = codes.float()
    expected = Fp8Dequantize(None)._dequantize_one(padded, scales)[..., : shape[-2], : shape[-1]]
    sources = {"a.weight": InMemory(codes), "a.weight_scale_inv": InMemory(scales)}
    (source,) = widening.Release("fp8", BLOCK).widen(sources).values()
    for rows in (slice(None), slice(1, 2), slice(2, 11), slice(3, 3)):
        assert torch.equal(source.read(rows), expected[rows])


@pytest.mark.cpu_only
def test_four_bit_codes_and_exponents_in_an_fp8_release():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = torch.randint(-128, 128, (4, 32), dtype=torch.int8)
    scales = torch.randint(120, 130, (4, 2), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    sources = {"a.weight": InMemory(codes), "a.scale": InMemory(scales)}
    (source,) = widening.Release("fp8", (128, 128)).widen(sources).values()
    assert torch.equal(source.read(), Fp8Dequantize(None)._dequantize_one(codes, scales).float())


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized with gptq"),
        ({"quantization_config": {"quant_method": "something new"}}, "quantized with something new"),
        ({"quantization_config": None}, "has no quantization_config"),
        ({"edit": lambda tensors: {k: v for k, v in tensors.items() if "o_proj.weight_" not in k}}, "files have no"),
        ({"edit": lambda tensors: {k: v[:3] if "_inv" in k else v for k, v in tensors.items()}}, "for each block"),
    ],
)
def test_what_cannot_be_widened_is_refused_by_name(tmp_path, options, says):
    with pytest.raises(SetupError, match=says):
        from_pretrained(published(tmp_path, deepseek, **options))


def renaming(old, new):
    return lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("make", "options", "says"),
    [
        (deepseek, {"edit": renaming("weight_scale_inv", "scale"), "quantization_config": None}, "has no quantiz"),
        (gpt_oss, {"quantization_config": None}, "has no quantiz"),
        (gpt_oss, {"edit": renaming("_proj_blocks", "_proj_codes")}, "not laid out as transformers' MXFP4"),
    ],
)
def test_codes_never_pass_for_weights_or_leave_them_at_random(tmp_path, make, options, says):
    with pytest.raises(SetupError, match=says):
        from_pretrained(published(tmp_path, make, **options))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e4m3fnuz, "a.scale"), (torch.float8_e5m2, "a.weight_scale")])
def test_any_kind_of_fp8_code_is_scaled(dtype, name):
    codes = torch.randn(4, 4).to(dtype)
    sources = {"a.weight": InMemory(codes), name: InMemory(torch.tensor(0.25))}
    (source,) = widening.Release("fp8", None).widen(sources).values()
    assert torch.equal(source.read(), codes.float() / 4)


@pytest.mark.cpu_only
def test_an_auto_map_never_costs_the_saved_head(tmp_path, capsys):
    config = transformers.LlamaConfig(**SIZES)
    for auto in ("AutoModel", "AutoModelForSequenceClassification", "AutoModelForVision2Seq"):
        config.auto_map = {auto: "own.LlamaForCausalLM"}
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
        assert type(from_pretrained(tmp_path)) is transformers.LlamaForCausalLM
    assert main(["plan", str(tmp_path)]) == 0 and "lm_head" in capsys.readouterr().out
    config.architectures, config.auto_map = ["LlamaForReward"], {"AutoModel": "own.LlamaForReward"}
    config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="as LlamaModel, with no head"):
        from_pretrained(tmp_path)
    assert main(["plan", str(tmp_path)]) == 1 and "with no head" in capsys.readouterr().err


@pytest.mark.cpu_only
def test_plan_says_that_it_assumes_widening(tmp_path, capsys, caplog):
    published(tmp_path, gpt_oss)
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        assert main(["plan", str(tmp_path), "--json"]) == 0
    assert "quantized, in MXFP4" in caplog.text and "widens it to bf16" in caplog.text
    planned = capsys.readouterr().out
    assert main(["plan", str(tmp_path), "--json", "--arg=quantization_config=null"]) == 0
    assert planned == capsys.readouterr().out
    assert main(["plan", str(tmp_path), "--arg=quantization_config={quant_method: awq}"]) == 1
    assert "quantized with awq" in capsys.readouterr().err
