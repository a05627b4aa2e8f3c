"""What the daemon and its trials both need to know about CUDA and `Trainer`."""

#: About what a CUDA context takes on a card, outside torch's allocator.
CONTEXT = 500 * 2**20
#: A Trainer works out its position in the data from these, so a change derails a resumed run.
POSITIONING = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_steps",
)
