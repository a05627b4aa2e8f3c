defaults:
  - model: mlp
  - optimizer: adamw
  - _self_

seed: 0
batch_size: 64
trainer:
  max_epochs: 10
  default_root_dir: ${hydra:runtime.output_dir}
  log_every_n_steps: 10
  enable_progress_bar: false
  enable_model_summary: false
