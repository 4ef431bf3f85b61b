# Pattern A (bf16 storage with fp32 masters), with stochastically rounded bf16 moments. 10 bytes a parameter.
seed_everything: 0
model:
  class_path: examples.small_transformer.ByteModel
data:
  class_path: examples.small_transformer.PythonReference
optimizer:
  class_path: lightning_mixedprec.MasterAdamW
  init_args:
    lr: 3e-3
    exp_avg_dtype: bfloat16
    exp_avg_sq_dtype: bfloat16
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
  default_root_dir: runs/pattern_a_bf16_moments
