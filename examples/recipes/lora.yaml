# fp32 LoRA adapters in frozen layers, which are stored in bf16 when sharded. It needs the `hf` extra.
seed_everything: 0
model:
  class_path: examples.small_transformer.ByteModel
  init_args:
    lora_rank: 4
data:
  class_path: examples.small_transformer.PythonReference
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 3e-3
    fused: true
trainer:
  precision: bf16-mixed
  strategy:
    class_path: lightning_mixedprec.FSDP2Strategy
    init_args:
      lora_dtype: float32
  callbacks:
    - class_path: lightning_mixedprec.MasterWeightGuard
    - class_path: lightning_mixedprec.GradientMonitor
  gradient_clip_val: 1.0
  max_steps: 60
  val_check_interval: 30
  log_every_n_steps: 10
  default_root_dir: runs/lora
