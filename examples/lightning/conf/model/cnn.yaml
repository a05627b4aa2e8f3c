_target_: digits.cnn
width: 16
dropout: 0.1
