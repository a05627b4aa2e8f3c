"""Write train.jsonl and eval.jsonl: dates as people write them, each with its ISO 8601 form."""

import json
import random
from datetime import date, timedelta
from pathlib import Path

STYLES = ("%B %-d, %Y", "%-d %b %Y", "%a, %-d %B %Y", "%d.%m.%Y")
SIZES = {"train.jsonl": 256, "eval.jsonl": 32}

rng = random.Random(0)
offsets = iter(rng.sample(range(30_000), sum(SIZES.values())))  # no date is in both files
for name, size in SIZES.items():
    days = [date(1950, 1, 1) + timedelta(next(offsets)) for _ in range(size)]
    rows = [{"prompt": f"{x.strftime(rng.choice(STYLES))} is", "completion": f" {x}"} for x in days]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
