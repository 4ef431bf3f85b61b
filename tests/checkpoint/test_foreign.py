"""Another trainer's folder is not called damaged, and the way to its weights works."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.training import Net, Task, batches, loader, make_trainer


def refusal(path):
    with pytest.raises(Exception) as caught:
        make_trainer().fit(Task(), loader(batches(1)), ckpt_path=path)
    assert "Restore it" not in str(caught.value)
    return str(caught.value)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_folder_of_torchs_own_format(tmp_path):
    weights = Net().state_dict()
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "run" / "pytorch_model_fsdp_0", no_dist=True)
    assert "holds some: pytorch_model_fsdp_0" in refusal(tmp_path / "run")
    assert "dcp_to_torch_save" in refusal(tmp_path / "run" / "pytorch_model_fsdp_0")
    dcp_to_torch_save(tmp_path / "run" / "pytorch_model_fsdp_0", tmp_path / "file")
    torch.testing.assert_close(torch.load(tmp_path / "file")["model"], dict(weights))


@pytest.mark.parametrize(("name", "says"), [("model.safetensors", "from_pretrained"), ("latest", "zero_to_fp32")])
def test_other_folders(tmp_path, name, says):
    (tmp_path / name).touch()
    assert says in refusal(tmp_path)
