name: lora
command: python sft.py --config sft.yaml
config: sft.yaml
metric: {name: eval_loss, goal: minimize}
parameters:
  learning_rate: {min: 1.0e-4, max: 1.0e-2, log: true}
  lora_r: [4, 8, 16]
  lora_target_modules: [[q_proj, v_proj], [q_proj, k_proj, v_proj, o_proj]]
run_cap: 4
seed: 0
