# Pattern A (bf16 storage with fp32 masters), by Transformer Engine's optimizer. It needs CUDA and the `te` extra.
seed_everything: 0
model:
  class_path: examples.small_transformer.ByteModel
data:
  class_path: examples.small_transformer.PythonReference
optimizer:
  class_path: transformer_engine.pytorch.optimizers.FusedAdam
  init_args:
    lr: 3e-3
    weight_decay: 0.01
    master_weights: true
    store_param_remainders: true
trainer:
  precision: bf16-true
  strategy:
    class_path: lightning_mixedprec.FSDP2Strategy
  callbacks:
    - class_path: lightning_mixedprec.MasterWeightGuard
    - class_path: lightning_mixedprec.GradientMonitor
  gradient_clip_val: 1.0
  max_steps: 60
  val_check_interval: 30
  log_every_n_steps: 10
  default_root_dir: runs/pattern_a_transformer_engine
