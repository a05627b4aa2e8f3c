model_name_or_path: HuggingFaceTB/SmolLM2-135M
train_file: train.jsonl
eval_file: eval.jsonl
output_dir: adapter

use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.0
lora_target_modules: [q_proj, v_proj]

learning_rate: 2.0e-4
max_steps: 12
per_device_train_batch_size: 4
per_device_eval_batch_size: 32
eval_strategy: steps
eval_steps: 6
logging_steps: 6
save_strategy: "no"

# For a CPU. On a GPU, remove these two.
bf16: false
gradient_checkpointing: false

report_to: none
disable_tqdm: true
