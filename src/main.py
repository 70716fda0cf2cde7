"""The script entry point: `python src/main.py ARGS` is the same as `fieldmark ARGS`."""

import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    # Python puts this folder first, where `evaluate` or `models` would hide an installed package of that name.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    installed = find_spec("fieldmark")
    if installed is None or installed.origin is None:
        sys.exit(
            "Error: this Python has no fieldmark. Activate .venv (`make install` creates it), "
            "or run `pip install -r requirements.txt`."
        )
    if Path(installed.origin).resolve().parent != here:
        sys.exit(
            f"Error: this Python would run the fieldmark in {Path(installed.origin).parent}, not the one in "
            f"{here}. Give this checkout its own environment, or run `pip install -r requirements.txt` in it."
        )

    from fieldmark.cli import main

    main()
