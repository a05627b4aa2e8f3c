"""Knows the settings that Transformers, TRL, Axolotl and LLaMA-Factory have without being told."""

from typing import Any, Literal

from msgspec import Struct

from hpctl.init.invocation import Invocation
from hpctl.init.options import parsed_classes
from hpctl.init.script import Script

_TRAINER = {
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3,
}
_TRL_RATES = {"sft": 2e-5, "reward": 1e-4, "dpo": 1e-6, "grpo": 1e-6, "kto": 1e-6, "rloo": 1e-6}
_TRL_LORA = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
# Its alpha is twice the rank unless it is set.
_LLAMA_FACTORY_LORA = {"lora_rank": 8, "lora_dropout": 0.0}


class Tool(Struct):
    """A program that takes a Trainer's settings."""

    name: Literal["transformers", "trl", "axolotl", "llamafactory"]
    defaults: dict[str, Any]
    has_lora_off: bool = False
    method: str = ""  # TRL's

    @property
    def is_rewarded(self) -> bool:
        """Whether it samples groups of answers, and scores them."""
        return self.method in ("grpo", "rloo")


def find_tool(invocation: Invocation, script: Script, settings: dict[str, Any]) -> Tool | None:
    trainer = dict(_TRAINER)
    if isinstance(steps := settings.get("max_steps"), int) and steps > 0:
        del trainer["num_train_epochs"]
    if invocation.tool == "axolotl":
        has_lora = bool(settings.get("adapter"))
        lora = {"lora_dropout": 0.0} if has_lora else {}
        return Tool("axolotl", {"weight_decay": 0.0, **lora}, not has_lora)
    if invocation.tool == "llamafactory":
        has_lora = settings.get("finetuning_type", "lora") == "lora"
        return Tool(
            "llamafactory", trainer | (_LLAMA_FACTORY_LORA if has_lora else {}), not has_lora
        )
    classes = parsed_classes(script)
    is_trl = invocation.tool == "trl"
    methods = [invocation.name, *invocation.given[:1]] if is_trl else []
    methods += [name.removesuffix("Config").lower() for name in classes]
    if method := next((x for x in methods if x in _TRL_RATES), ""):
        takes_lora = is_trl or "ModelConfig" in classes
        has_lora = takes_lora and bool(settings.get("use_peft"))
        trainer |= {"learning_rate": _TRL_RATES[method], **(_TRL_LORA if has_lora else {})}
        trainer |= {"beta": 0.1} if method == "dpo" else {}
        return Tool("trl", trainer, takes_lora and not has_lora, method)
    takes_all = any(name.endswith("TrainingArguments") for name in classes)
    return Tool("transformers", trainer) if takes_all else None


def evaluates(settings: dict[str, Any], tool: Tool | None) -> bool | None:
    """Whether the settings have a Trainer evaluate, or None if they don't say."""
    by_last_name = {name.rpartition(".")[2]: value for name, value in settings.items()}
    strategy = by_last_name.get("eval_strategy", by_last_name.get("evaluation_strategy"))
    if tool and tool.name == "axolotl":
        has_data = any(x.startswith("test_datasets") and settings[x] for x in settings)
        return (has_data or bool(settings.get("val_set_size"))) and strategy not in ("no", False)
    if tool and tool.name == "llamafactory" and settings.get("do_eval"):
        return True
    return None if strategy is None else strategy not in ("no", False)  # YAML reads no as false
