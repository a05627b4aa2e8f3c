name: lightning
command: python train.py
metric: {name: val/acc, goal: maximize}
parameters:
  model: [mlp, cnn]
  model.dropout: {min: 0.0, max: 0.5}
  optimizer: [adamw, sgd]
  optimizer.lr: {min: 1e-3, max: 0.1, log: true}
  optimizer.momentum: {min: 0.5, max: 0.95, when: {optimizer: sgd}}
early_terminate: {type: asha, min_iter: 3}
run_cap: 8
seed: 0
