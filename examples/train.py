"""Run a YAML recipe with LightningCLI, from the top of the repository.

python -m examples.train fit --config examples/recipes/pattern_b.yaml
"""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(save_config_kwargs={"overwrite": True})
