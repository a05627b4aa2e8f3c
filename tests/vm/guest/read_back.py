"""Takes a JSON list of paths that `search.py` saved to, and prints what each holds, or null."""

import json
import sys
from pathlib import Path

from search import load

if __name__ == "__main__":
    print(json.dumps({path: load(Path(path)) for path in json.load(sys.stdin)}))
