"""Load a checkpoint, and print its accuracy on the held-out digits."""

import sys

import lightning as L
from digits import Classifier, loaders

model = Classifier.load_from_checkpoint(sys.argv[1])
trainer = L.Trainer(devices=1, logger=False, enable_progress_bar=False)
(scores,) = trainer.validate(model, loaders(batch_size=1)[1], verbose=False)
print(scores["val/acc"])
