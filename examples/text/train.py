"""Fine-tune a pretrained text classifier on a TSV or CSV file of labelled texts."""

import argparse

import torch
from sklearn.model_selection import train_test_split
from table import read_examples
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    Trainer,
    TrainingArguments,
    logging,
    set_seed,
)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a TSV or CSV file")
    parser.add_argument("--text_column", help="a name or a number from 1 (default: detected)")
    parser.add_argument("--label_column", help="a name or a number from 1 (default: detected)")
    parser.add_argument("--output_dir", required=True, help="where the checkpoint goes")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--max_length", type=int, default=64, help="tokens kept of each text")
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--weight_decay", type=float, default=0.01)
    parser.add_argument("--per_device_train_batch_size", type=int, default=32)
    parser.add_argument("--num_train_epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def accuracy(result: EvalPrediction) -> dict[str, float]:
    # Encoder-decoder models return more than their logits.
    logits = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
    return {"accuracy": float((logits.argmax(-1) == result.label_ids).mean())}


def main() -> None:
    args = parse_args()
    examples = read_examples(args.data, args.text_column, args.label_column)
    label2id = {label: i for i, label in enumerate(sorted(set(examples.values())))}
    set_seed(args.seed)

    logging.disable_progress_bar()
    logging.set_verbosity_error()  # loading warns that the classifier is new, which is intended
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model,
        label2id=label2id,
        id2label={i: label for label, i in label2id.items()},
        ignore_mismatched_sizes=True,
    )
    logging.set_verbosity_warning()

    rows = [
        {**tokenizer(text, truncation=True, max_length=args.max_length), "labels": label2id[label]}
        for text, label in examples.items()
    ]
    # The split ignores --seed, so that every run is scored on the same texts.
    train, held_out = train_test_split(
        rows,
        test_size=max(len(rows) // 5, len(label2id)),
        stratify=list(examples.values()),
        random_state=0,
    )
    Trainer(
        model=model,
        args=TrainingArguments(
            output_dir=args.output_dir,
            learning_rate=args.learning_rate,
            weight_decay=args.weight_decay,
            per_device_train_batch_size=args.per_device_train_batch_size,
            per_device_eval_batch_size=64,
            num_train_epochs=args.num_train_epochs,
            seed=args.seed,
            eval_strategy="epoch",
            logging_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            dataloader_pin_memory=torch.cuda.is_available(),
            report_to="none",
            disable_tqdm=True,
        ),
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        compute_metrics=accuracy,
    ).train()


if __name__ == "__main__":
    main()
