"""Times scripts that run their own search against plain Python, and weighs their RAM."""

import contextlib
import subprocess
import sys
import threading
import time

import psutil

from benchmarks import harness

SPIN = """
import time
def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
"""
SET_UP = """
import optuna
spin(20)
optuna.create_study().optimize(lambda t: spin(2) or t.suggest_float("x", 0, 1), n_trials=16)
"""
#: The amounts of text and of training are chosen to take plain Python about 20 s and 2 s.
TRAINER = """
import random
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast
from transformers import Trainer, TrainingArguments

words = [f"w{number}" for number in range(2000)]
core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "w0"))
core.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0")
texts = [" ".join(random.choices(words, k=200)) for _ in range(100_000)]
data = Dataset.from_dict({"text": texts, "label": [len(text) % 2 for text in texts]})
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=32), batched=True)

sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
config = BertConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)
trainer = Trainer(
    model_init=lambda: BertForSequenceClassification(config),
    args=TrainingArguments("out", max_steps=160, save_strategy="no", disable_tqdm=True),
    train_dataset=data,
    eval_dataset=data.select(range(64)),
)
space = lambda trial: {"learning_rate": trial.suggest_float("rate", 1e-5, 1e-3, log=True)}
trainer.hyperparameter_search(space, n_trials=16, backend="optuna")
"""
ARRAYS = """
import numpy, optuna, time
arrays = [numpy.ones(25_000_000) for _ in range(10)]
def objective(trial):
    total = sum(array.sum() for array in arrays)
    time.sleep(3)
    return total * trial.suggest_float("x", 0, 1)
optuna.create_study().optimize(objective, n_trials=8)
"""
ROWS = [
    ("20 s of set-up, then 16 trials of 2 s, on two slots", SPIN + SET_UP, 2),
    ("a Trainer whose set-up tokenizes, on two slots", TRAINER, 2),
    ("2 GB of loaded arrays, 8 trials at once", ARRAYS, 8),
]


def measure(workspace: harness.Workspace, weighs: bool, *command: str) -> float:
    """Seconds, or else the peak of the PSS of all its processes, in MB."""
    peak, done = 0, threading.Event()

    def weigh() -> None:
        nonlocal peak
        while not done.wait(0.3):
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(x.memory_full_info().pss for x in workspace.processes()))

    scale = threading.Thread(target=weigh if weighs else None)
    scale.start()
    began = time.monotonic()
    try:
        workspace.run(*command)
    finally:
        done.set()
        scale.join()
    return peak / 1e6 if weighs else time.monotonic() - began


def compare(name: str, script: str, slots: int) -> list[str]:
    weighs, quiet = script is ARRAYS, {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with harness.daemon("--gpus=none", f"--cpus={slots}", env=quiet) as workspace:
        (workspace.folder / "search.py").write_text(script)
        ours = measure(workspace, weighs, "hpctl", "submit", "--wait", "--", "python", "search.py")
        workspace.run("hpd", "stop")
        plain = measure(workspace, weighs, "python", "search.py")
        workspace.run("hpd", "start", "--gpus=none")
    unit = "MB" if weighs else "s"
    return [name, f"{plain:,.0f} {unit}", f"{ours:,.0f} {unit}", f"{ours / plain:.2f}"]


def main() -> None:
    harness.compile_packages()
    subprocess.run([sys.executable, "-c", "from transformers import Trainer"], check=True)
    rows = [compare(*row) for row in ROWS]
    print(harness.markdown_table(["work", "plain Python", "hpd", "ratio"], rows))


if __name__ == "__main__":
    main()
