"""Train a small vision transformer on scikit-learn's 8x8 digits. Needs no download and no GPU."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import (
    EvalPrediction,
    Trainer,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
    logging,
    set_seed,
)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", required=True, help="where the checkpoint goes")
    parser.add_argument("--learning_rate", type=float, default=5e-3)
    parser.add_argument("--weight_decay", type=float, default=0.01)
    parser.add_argument("--hidden_size", type=int, default=32, help="a multiple of 4")
    parser.add_argument("--per_device_train_batch_size", type=int, default=64)
    parser.add_argument("--num_train_epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def accuracy(result: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def main() -> None:
    args = parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # checkpoints under a second apart draw a warning about mtimes
    set_seed(args.seed)

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    rows = [
        {"pixel_values": image, "labels": int(label)}
        for image, label in zip(images, digits.target, strict=True)
    ]
    # The split ignores --seed, so that every run is scored on the same images.
    train, held_out = train_test_split(rows, test_size=0.2, stratify=digits.target, random_state=0)

    config = ViTConfig(
        image_size=8,
        patch_size=4,
        num_channels=1,
        hidden_size=args.hidden_size,
        intermediate_size=2 * args.hidden_size,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,  # the default, 0.02, suits far wider models
        num_labels=10,
    )
    Trainer(
        model=ViTForImageClassification(config),
        args=TrainingArguments(
            output_dir=args.output_dir,
            learning_rate=args.learning_rate,
            weight_decay=args.weight_decay,
            per_device_train_batch_size=args.per_device_train_batch_size,
            per_device_eval_batch_size=512,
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
        compute_metrics=accuracy,
    ).train()


if __name__ == "__main__":
    main()
