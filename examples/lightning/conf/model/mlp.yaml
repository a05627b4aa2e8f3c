_target_: digits.mlp
width: 64
dropout: 0.1
