"""The selectors that are offered for NeMo's switches are pasted back in, and must freeze what the switches name."""

import pytest
import yaml
from torch import nn

from lightning_mixedprec import FreezeParameters, make_plan
from tests.training import Net, Task, batches, loader, make_trainer


def multimodal(vision):
    inner = {name: nn.Sequential(nn.Linear(2, 2)) for name in (vision, "audio_tower", "multi_modal_projector")}
    inner["language_model"] = nn.ModuleDict({"embed_tokens": nn.Embedding(2, 2), "mlp": nn.Linear(2, 2)})
    return nn.ModuleDict({"vision_language_model": nn.ModuleDict(inner)})


@pytest.mark.cpu_only
@pytest.mark.parametrize("vision", ["vision_tower", "visual"])
@pytest.mark.parametrize(
    ("section", "frozen"),
    [
        (
            "{freeze_vision_tower: true, freeze_audio_tower: true, freeze_language_model: false}",
            {"VISION", "audio_tower"},
        ),
        ("{freeze_embeddings: true, Freeze_Vision_Tower: 'False'}", {"embed_tokens"}),
        ("{freeze_language_model: true, freeze_embeddings: true}", {"VISION", "embed_tokens", "mlp"}),
    ],
)
def test_the_offered_selectors_freeze_what_the_switches_mean(vision, section, frozen):
    with pytest.raises(ValueError, match="NeMo's switches") as caught:
        make_plan(multimodal(vision), freeze=yaml.safe_load(section))
    plan = make_plan(multimodal(vision), freeze=yaml.safe_load(str(caught.value).splitlines()[-1]))
    found = {row.name.replace(".0", "").split(".")[-2] for row in plan.rows if not row.trainable}
    assert found == {name.replace("VISION", vision) for name in frozen}


@pytest.mark.parametrize("as_keywords", [False, True])
def test_a_run_with_switches_stops_before_it_trains(as_keywords):
    def build():
        model = Net()
        model.visual = nn.Linear(2, 2)
        return model

    section = {"freeze_vision_tower": True, "freeze_audio_tower": True}
    callback = FreezeParameters(**section) if as_keywords else FreezeParameters(section)
    with pytest.raises(ValueError, match=r'(?s)nothing in this model.*freeze_modules: \["model.visual"\]'):
        make_trainer(callbacks=[callback]).fit(Task(build), loader(batches(1)))
    with pytest.raises(ValueError, match="no field 'freeze_module'"):
        FreezeParameters(freeze_module="model")
