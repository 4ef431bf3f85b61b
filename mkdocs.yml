site_name: lightning-mixedprec
site_dir: build/site
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorial: tutorial.md
  - concepts.md
  - Guides:
      - guides/precision.md
      - guides/finetune.md
      - guides/chat.md
      - guides/optimizers.md
      - guides/speed.md
      - guides/checkpoints.md
      - guides/hooks.md
      - guides/cluster.md
      - guides/parallelism.md
      - guides/troubleshooting.md
      - guides/libraries.md
      - guides/migrate.md
  - Reference:
      - API: reference/api.md
      - reference/commands.md
      - reference/precision.md
      - reference/fp8.md
      - reference/module.md
      - reference/weights.md
      - reference/optimizers.md
      - reference/speed.md
      - reference/checkpoints.md
      - reference/checkpoint-format.md
      - reference/distributed.md
      - reference/diagnostics.md
  - Project:
      - results.md
      - architecture.md
      - simulated-gpu.md
