"""Models that the user builds on the meta device."""

import pytest
import torch
import transformers as hf
from torch import nn

from lightning_mixedprec import MasterAdamW, from_pretrained
from lightning_mixedprec.optim.masters import master_of
from lightning_mixedprec.weights import meta_init
from tests.ranks import rank
from tests.training import assert_close, loader, make_trainer, plain_loop, weights, whole
from tests.weights.test_pretrained import assert_identical, filled, start, tensors
from tests.weights.zoo import VOCAB, ZOO, FineTune, batches_for, build, error_of, with_lora


def on_meta(make, seed=0):
    def build_it():
        with torch.device("meta"):
            model = make()
        torch.manual_seed(seed + rank())
        return model

    return build_it


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2))
        self.scale = nn.Parameter(torch.empty(()))
        self.register_buffer("positions", torch.empty(6, 1), persistent=False)
        self.register_buffer("mask", torch.empty(6, 6, dtype=torch.bool), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.scale.data.fill_(0.5)
        self.positions.copy_(torch.arange(6.0)[:, None] / 6)
        self.mask = torch.ones(6, 6, dtype=torch.bool).triu(1)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask)
        return self.head(x) * self.scale


class Modelling(FineTune):
    def on_train_start(self):
        self.first = weights(self)

    def loss(self, x, y, index):
        return nn.functional.cross_entropy(self.model(x).flatten(0, 1), y.flatten())


@pytest.mark.parametrize("size", [1, 2])
def test_a_tied_model_trains_from_its_initial_values_and_stays_tied(ranks, size):
    data = batches_for("llama", 3)

    def run():
        make_trainer().fit(module := Modelling(on_meta(Tied)), loader(data))
        assert module.model.head.weight is module.model.embed.weight
        return module.first, weights(module)

    def oracle():
        (module := Modelling(Tied)).configure_model()
        module.load_state_dict(results[0][0])
        return module

    results = ranks(size, run)
    assert_close([last for _, last in results], plain_loop(oracle, data))


def test_values_follow_the_seed_and_not_the_number_of_ranks(ranks):
    [alone] = ranks(1, filled, on_meta(Tied))
    assert_identical(ranks(2, filled, on_meta(Tied)), alone)
    assert_identical(ranks(2, filled, on_meta(Tied), strategy={"replicate_size": 2}), alone)
    assert not torch.equal(filled(on_meta(Tied, seed=5))["embed.weight"], alone["embed.weight"])
    rows = torch.cat([alone[f"layers.{index}.linear1.weight"] for index in range(2)])
    assert len(rows.unique(dim=0)) == len(rows)
    assert rows.abs().max() <= 8**-0.5 and rows.std().item() == pytest.approx(24**-0.5, rel=0.15)
    assert torch.equal(alone["mask"], Tied().mask) and torch.equal(alone["positions"], Tied().positions)


def test_an_initialiser_with_two_names_runs_once():
    class Plain(Tied):
        def reset_parameters(self):
            super().reset_parameters()
            self.scale.data.uniform_()

    class Aliased(Plain):
        _reset_parameters = Plain.reset_parameters

    assert_identical([filled(on_meta(Aliased))], filled(on_meta(Plain)))


@pytest.mark.parametrize("name", ZOO)
def test_transformers_models_get_their_own_initialisation(ranks, name):
    result, other = ranks(2, filled, on_meta(lambda: build(name)))
    assert_identical([other], result)
    model = build(name)
    for key, expected in tensors(model).items():
        if key in dict(model.named_buffers()) or expected.unique().numel() == 1:
            assert torch.equal(result[key], expected), key
        elif expected.numel() >= 100:
            assert result[key].std().item() == pytest.approx(expected.std().item(), rel=0.3), key


class Scaled(nn.Module):
    """Initialises its children from above."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))

    def init_weights(self):
        for index, layer in enumerate(self.layers):
            nn.init.uniform_(layer.weight, index, index + 1)
            layer.bias[:4] = 7


class Copying(Scaled):
    def init_weights(self):
        super().init_weights()
        self.layers[3].weight.add_(self.layers[0].weight)
        self.layers[2].weight.copy_(self.layers[1].weight * 2)


def in_small_passes(make):
    lent, run = [], meta_init.Initializers.run

    def noting(self, rows, known):
        lent.append(len(rows))
        return run(self, rows, known)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meta_init, "ELEMENTS_PER_PASS", 100)
        patch.setattr(meta_init.Initializers, "run", noting)
        return filled(on_meta(make)), lent


def test_a_parents_initialiser_runs_without_the_whole_model_in_memory(ranks):
    for result, lent in ranks(2, in_small_passes, Scaled):
        assert lent == [2, 2, 2, 2]
        for index in range(4):
            assert result[f"layers.{index}.weight"].floor().unique().tolist() == [index]
            assert (result[f"layers.{index}.bias"] == 7).tolist() == [True] * 4 + [False] * 4
        assert not torch.equal(result["layers.0.bias"], result["layers.1.bias"])


def test_an_initialiser_may_read_other_weights(ranks):
    for result, _ in ranks(2, in_small_passes, Copying):
        assert torch.equal(result["layers.2.weight"], result["layers.1.weight"] * 2)
        assert (result["layers.3.weight"] - result["layers.0.weight"]).floor().unique().tolist() == [3]


class Classifier(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(16, VOCAB, device="meta")

    def init_weights(self):
        for parameter in self.parameters():
            parameter.fill_(3)


class FromEmbeddings(Classifier):
    def init_weights(self):
        self.head.weight.copy_(self.backbone.get_input_embeddings().weight)
        self.backbone.lm_head.weight.zero_()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("kind", "deferred"), [(Classifier, False), (Classifier, True), (FromEmbeddings, True)])
def test_a_loaded_backbone_keeps_its_weights_beside_a_new_layer(ranks, published, size, kind, deferred):
    folder, backbone = published("llama"), tensors(build("llama"))
    head = torch.full((VOCAB, 16), 3.0) if kind is Classifier else backbone["model.embed_tokens.weight"]
    for result in ranks(size, filled, lambda: kind(from_pretrained(folder) if deferred else build("llama"))):
        assert_identical([{key: result[f"backbone.{key}"] for key in backbone}], backbone)
        assert torch.equal(result["head.weight"], head)


@pytest.mark.parametrize("loaded", [False, True])
def test_lora_built_on_the_meta_device_starts_as_the_identity(ranks, published, loaded):
    folder = published("llama")

    def make():
        if loaded:
            return with_lora(from_pretrained(folder))
        return with_lora(build("llama"), modules_to_save=["lm_head"])

    result, other = ranks(2, filled, on_meta(make))
    assert_identical([other], result)
    assert [bool(value.any()) for key, value in result.items() if "lora_" in key] == [True, False] * 4


def test_masters_start_from_fp32_initial_values(ranks):
    def masters():
        module, trainer = start(on_meta(Scaled), MasterAdamW, precision="bf16-true")
        return {n: whole(master_of(p, trainer.optimizers[0].state[p])) for n, p in module.model.named_parameters()}

    assert_identical(ranks(2, masters), filled(on_meta(Scaled)))


class Careless(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.gain, self.half_done = nn.Linear(2, 2), nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.register_buffer("steps", torch.arange(3), persistent=False)
        self.table = torch.ones(3)

    def reset_parameters(self):
        self.half_done.data[:2] = 1


@pytest.mark.parametrize("size", [1, 2])
def test_what_nothing_initialises_is_named_on_every_rank(ranks, size):
    for error in ranks(size, error_of, filled, on_meta(Careless)):
        assert "Nothing gives values to table," in error.replace("model.", "")
        assert "reset_parameters()" in error


@pytest.mark.parametrize("size", [1, 2])
def test_an_initialisation_that_only_the_constructor_does_is_kept(ranks, size):
    def make():
        model = nn.ModuleDict({"ours": Tied(), "theirs": with_lora(build("gpt2"), "gpt2"), "last": nn.Linear(2, 2)})
        nn.init.zeros_(model["last"].weight)
        return model

    found = ranks(size, filled, on_meta(make))[0]
    assert not found["last.weight"].any() and found["last.bias"].all()


def test_adapters_with_an_initialisation_of_their_own_are_refused():
    with pytest.raises(ValueError, match=r"(?s)Nothing gives values to .*lora_.*from_pretrained"):
        filled(on_meta(lambda: with_lora(build("llama"), use_dora=True)))


def test_a_tied_transformers_weight_is_initialised_as_the_embedding():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.ModernBertConfig(vocab_size=64, pad_token_id=0, **sizes)  # its head starts at half the spread
    result = filled(on_meta(lambda: hf.ModernBertForMaskedLM(config)))["model.embeddings.tok_embeddings.weight"]
    expected = hf.ModernBertForMaskedLM(config).get_input_embeddings().weight
    assert result.std().item() == pytest.approx(expected.std().item(), rel=0.2)
