# From this folder: DATA=/path/to/file.tsv hpctl submit study.yaml --wait
# To choose the columns or the model, add --text_column, --label_column or --model to the command.
name: spam
command: python train.py --data ${envvar:DATA} --output_dir ${trial_dir}
method: bayes
metric: {name: eval_accuracy, goal: maximize}
parameters:
  learning_rate: {min: 1.0e-5, max: 1.0e-3, log: true}
  per_device_train_batch_size: [16, 32, 64]
  weight_decay: {min: 0.0, max: 0.1}
run_cap: 8
max_concurrent: 2
seed: 0
