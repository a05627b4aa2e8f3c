"""Real libraries' loaders get each trial's values, from scripts that know nothing of hpd."""

import pytest

RATES = [1e-5, 0.5]


def search(bench, script, command, config, name):
    keys = {"metric": "loss", "method": "grid", "parameters": {name: RATES}}
    return [x["value"] for x in bench.study(script, command=command, config=config, **keys)]


def test_omegaconf_interpolates_the_trials_value(offline):
    offline.write("c.yaml", "optim: {lr: 9, eps: 1e-8}\nrate: ${optim.lr}\n")
    script = """
    from omegaconf import OmegaConf
    config = OmegaConf.load("c.yaml")
    assert config.optim.eps == 1e-8
    print("loss:", config.rate)
    """
    assert search(offline, script, "python train.py", "c.yaml", "optim.lr") == RATES


def test_hydra_composes_the_copy_with_its_defaults(offline):
    offline.write("conf/config.yaml", "defaults:\n  - model: small\n  - _self_\nlr: 9\n")
    offline.write("conf/model/small.yaml", "width: 1\n")
    script = """
    import hydra

    @hydra.main(config_path="conf", config_name="config", version_base=None)
    def main(config):
        print("loss:", config.lr * config.model.width)

    main()
    """
    assert search(offline, script, "python train.py", "conf/config.yaml", "lr") == RATES


@pytest.mark.long
def test_hf_argument_parser_reads_json(offline):
    offline.write("args.json", '{\n\t"output_dir": "out",\n\t"report_to": "none"\n}')
    script = """
    import os, sys
    from transformers import HfArgumentParser, TrainingArguments
    assert len(sys.argv) == 2 and sys.argv[1].endswith(".json")
    (args,) = HfArgumentParser(TrainingArguments).parse_json_file(os.path.abspath(sys.argv[1]))
    print("loss:", args.learning_rate)
    """
    assert (
        search(offline, script, "python train.py args.json", "args.json", "learning_rate") == RATES
    )


@pytest.mark.long
@pytest.mark.parametrize("word", ["conf/config.yaml", "${config}"])
def test_lightning_cli_fits_with_the_copy_and_the_files_that_it_names(offline, word):
    offline.write("conf/config.yaml", "model: {lr: 9}\ntrainer: trainer.yaml\n")
    offline.write("conf/trainer.yaml", "max_steps: 1\nlogger: false\nenable_progress_bar: false\n")
    script = """
    import lightning, torch
    from lightning.pytorch.cli import LightningCLI

    class Model(lightning.LightningModule):
        def __init__(self, lr: float = 1.0):
            super().__init__()
            self.lr, self.layer = lr, torch.nn.Linear(1, 1)
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(2, 1))
        def training_step(self, batch):
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    print("loss:", LightningCLI(Model).trainer.optimizers[0].defaults["lr"])
    """
    command = f"python train.py fit --config {word}"
    assert search(offline, script, command, "conf/config.yaml", "model.lr") == RATES


@pytest.mark.long
def test_a_launchers_ranks_read_the_copy(offline):
    offline.write("c.json", '{"lr": 9}')
    script = """
    import json, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rate = torch.tensor(json.load(open(sys.argv[1]))["lr"], dtype=torch.float64)
    dist.all_reduce(rate)
    print("loss:", rate.item() / 2)
    """
    command = "python -m torch.distributed.run --nproc_per_node 2 train.py c.json"
    assert search(offline, script, command, "c.json", "lr") == RATES
