"""`python -m src.run` is `defcvr train`, and works in a checkout that is not installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent))
    from defcvr.cli.main import main

    main(["train", *sys.argv[1:]])
