# From this folder: hpctl submit study.yaml --wait
name: digits
command: python train.py --output_dir ${trial_dir}
method: bayes
metric: {name: eval_accuracy, goal: maximize}
parameters:
  learning_rate: {min: 3.0e-4, max: 3.0e-2, log: true}
  weight_decay: {min: 0.0, max: 0.3}
  hidden_size: [16, 32, 64]
  per_device_train_batch_size: [32, 64]
run_cap: 12
seed: 0
