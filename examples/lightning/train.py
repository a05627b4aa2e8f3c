"""Train a digit classifier, keep its most accurate epoch, and return that accuracy."""

import hydra
import lightning as L
from digits import Classifier, loaders
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig, OmegaConf


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    L.seed_everything(cfg.seed)
    model = Classifier(OmegaConf.to_object(cfg.model), OmegaConf.to_object(cfg.optimizer))
    keep_best = ModelCheckpoint(monitor="val/acc", mode="max")
    L.Trainer(**cfg.trainer, callbacks=[keep_best]).fit(model, *loaders(cfg.batch_size))
    return keep_best.best_model_score.item()


if __name__ == "__main__":
    main()
