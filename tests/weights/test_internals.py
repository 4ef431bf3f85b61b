"""A release of transformers or torchao that lacks an internal that we use stops the run before anything is built."""

from functools import reduce

import pytest
import torch

from lightning_mixedprec import from_pretrained

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("home", "target", "replacement", "named"),
    [
        ("modeling_utils", "PreTrainedModel._load_pretrained_model", None, "_load_pretrained_model"),
        (
            "modeling_utils",
            "PreTrainedModel._load_pretrained_model",
            lambda model, files, state_dict: None,
            r"\(model, state_dict, ",
        ),
        ("initialization", "zeros_", torch.zeros_like, "_is_hf_initialized"),
    ],
)
def test_from_pretrained_names_what_transformers_has_dropped(monkeypatch, tmp_path, home, target, replacement, named):
    *path, name = target.split(".")
    owner = reduce(getattr, path, pytest.importorskip(f"transformers.{home}"))
    if replacement is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(RuntimeError, match=f"has no .*{named}"):
        from_pretrained(tmp_path, "GPT2Model")


def test_fp8_names_what_torchao_has_dropped(monkeypatch):
    pytest.importorskip("torchao")
    from lightning_mixedprec.compat.torchao import make_matmul

    monkeypatch.delattr("torchao.float8.float8_linear.matmul_with_hp_or_float8_args")
    with pytest.raises(RuntimeError, match="torchao .* has no .*matmul_with_hp_or_float8_args"):
        make_matmul("tensorwise", emulate=True)
