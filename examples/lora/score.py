"""Load an adapter, and print its loss on the completions in eval.jsonl: python score.py FOLDER"""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
losses = []
for row in map(json.loads, Path("eval.jsonl").read_text().splitlines()):
    start = len(tokenizer(row["prompt"]).input_ids)
    text = row["prompt"] + row["completion"] + tokenizer.eos_token
    tokens = torch.tensor(tokenizer(text).input_ids)
    with torch.no_grad():
        logits = model(input_ids=tokens[None]).logits[0, start - 1 : -1]
    losses += torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="none").tolist()
print(f"eval_loss: {sum(losses) / len(losses):.6f}")
