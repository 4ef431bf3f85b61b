"""The audit's word on packed documents is held against the logits of the second document when it stands alone."""

import lightning as L
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_mixedprec import PrecisionAudit
from tests.training import make_trainer

IDS, PACKED = torch.arange(3, 11)[None], torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
DOCUMENTS = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1])
CALLS = {
    "default cache": {},
    "mask of ones": {"use_cache": False, "attention_mask": torch.ones_like(IDS)},
    "the fix": {"use_cache": False},
    "own mask": {"attention_mask": torch.where((DOCUMENTS[:, None] == DOCUMENTS).tril(), 0, -1e9)[None, None]},
    "left padding": {"attention_mask": DOCUMENTS[None], "position_ids": torch.tensor([[1, 1, 1, 0, 1, 2, 3, 4]])},
}


class Packed(L.LightningModule):
    def __init__(self, kind, attention):
        super().__init__()
        sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 16, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(kind, **sizes)
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    def training_step(self, batch, index):
        return self.model(**batch, labels=batch["input_ids"]).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("size", "kind", "attention"),
    [(2, "llama", "sdpa"), (1, "qwen3", "eager"), (1, "gpt2", "sdpa"), (1, "opt", "sdpa")],
)
def test_documents_that_see_each_other_are_reported(ranks, size, kind, attention):
    def reported(batch):
        audit = PrecisionAudit(steps=0, save_dir=None)
        trainer = make_trainer(callbacks=[audit], use_distributed_sampler=False)
        trainer.fit(Packed(kind, attention), DataLoader([batch], batch_size=None))
        return any("use_cache=False" in finding.fix for finding in audit.report.findings if finding.kind == "packing")

    model, found = Packed(kind, attention).model.eval(), {}
    for name, call in CALLS.items():
        batch = {"input_ids": IDS, "position_ids": PACKED, **call}
        if kind == "opt" and name == "own mask":
            continue
        leaks = not torch.allclose(model(**batch).logits[:, 3:], model(IDS[:, 3:]).logits, atol=1e-4)
        found[name] = leaks
        assert ranks(size, reported, batch) == [leaks] * size, name
    assert found["default cache"] and not found["left padding"]
