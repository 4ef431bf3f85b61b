seed_everything: 7
model:
  class_path: tests.cli.programs.Regression
  init_args:
    width: 32
    lr: 3e-4
    activation:
      class_path: torch.nn.PReLU
data:
  class_path: tests.cli.programs.Data
  init_args:
    size: 16
optimizer:
  class_path: lightning_mixedprec.MasterAdamW
  init_args:
    lr: 1e-2
    store_param_remainders: false
trainer:
  accelerator: cpu
  devices: 2
  num_nodes: 1
  precision: bf16-true
  accumulate_grad_batches: 2
  gradient_clip_val: null
  strategy:
    class_path: lightning_mixedprec.FSDP2Strategy
    init_args:
      keep_fp32: [model.2]
      storage_dtype: null
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    - class_path: lightning_mixedprec.FreezeParameters
      init_args:
        freeze_parameters:
          - model.0.bias
