from lightning_mixedprec.planning.layout import whole
from tests.training import make_trainer


def trainer_on(device, precision="32-true", strategy=None, **options):
    return make_trainer(precision, {"shard_single_device": True, **(strategy or {})}, accelerator=device, **options)


def host_weights(module):
    return {name: whole(tensor).detach().to("cpu", copy=True) for name, tensor in module.state_dict().items()}
