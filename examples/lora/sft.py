"""Fine-tune a language model with LoRA on pairs of texts: python sft.py --config sft.yaml"""

from dataclasses import dataclass

from datasets import Dataset
from transformers import set_seed
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config


@dataclass
class Data:
    train_file: str
    eval_file: str


def main() -> None:
    data, training, model = TrlParser((Data, SFTConfig, ModelConfig)).parse_args_and_config()
    set_seed(training.seed)  # the adapter's first weights are random
    trainer = SFTTrainer(
        model=model.model_name_or_path,
        args=training,
        train_dataset=Dataset.from_json(data.train_file),
        eval_dataset=Dataset.from_json(data.eval_file),
        peft_config=get_peft_config(model),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
