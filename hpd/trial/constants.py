"""Facts that several parts of hpd share: of CUDA, `Trainer`, signals, data splits and series."""

#: About what a CUDA context takes on a card, outside torch's allocator.
CONTEXT = 500 * 2**20
#: A Trainer works out its position in the data from these, so a change derails a resumed run.
POSITIONING = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_steps",
)
#: Where hpd saves a Lightning fit in its trial's folder, and Lightning's file in each checkpoint.
LIGHTNING_FOLDER, LIGHTNING_FILE = "lightning-resume", "last.ckpt"
#: Signals for dumping Python stacks, which little else uses. The second goes to ranks that may be
#: healthy, so it is SIGURG, which is ignored even when it comes as the interpreter is exiting.
ALL_STACKS, OWN_STACK = 53, 23

#: Patterns for the words that name a split of the data, and for how the held-out ones begin.
TRAIN, VAL, TEST = r"train(?:ing)?", r"val(?:id(?:ation)?)?|dev", r"test(?:ing)?"
HELD_OUT_STEMS = r"val|dev|test"

#: A series' claim to a metric's name, by where it comes from. The highest is the metric, and two
#: that are equal cannot be told apart. Journals and the database hold these numbers.
CLAIMS = {
    "summary": 100,  # the script's own figure, after its folds
    "reported": 90,  # by hpd.report, or by a trainer on its own validation set
    "logged": 80,  # to Weights & Biases
    "other": 70,  # by a trainer, on another data set
    # From here on they are printed with this label, or are logged to TensorBoard, MLflow or Keras.
    # A printed value that is not the logged one is the script's considered figure, and goes first.
    "val": 60,
    "logged val": 52,
    "best val": 50,
    "": 40,
    "test": 40,
    "logged test": 39,
    "logged plain": 32,
    "logged other": 31,  # while a trainer evaluates another data set
    "best": 30,
    "best test": 30,
    "logged train": 21,
    "train": 20,
    "best train": 20,
    "baseline": 10,  # before the first step of training
    "other baseline": 5,
}
#: Those of the values that come from these loggers.
LOGGED = frozenset(claim for kind, claim in CLAIMS.items() if kind.startswith("logged "))
#: The most that a word of its own, as in `balanced accuracy`, takes off a printed value's claim.
QUALIFIED = 5


def base_name(objective: str) -> str:
    """What is reported for an objective that names one series, as `loss [fold 2]` does."""
    return objective.rpartition(" [")[0] or objective if objective.endswith("]") else objective
