"""Run several commands in one process. The last line printed has each one's exit status and errors."""

import io
import json
import sys
from contextlib import redirect_stderr

from tp_engine.entrypoints.cli.main import main

if __name__ == "__main__":
    outcomes = {}
    for name, words in json.loads(sys.argv[1]).items():
        with redirect_stderr(io.StringIO()) as errors:
            status = main(words)
        outcomes[name] = status, errors.getvalue()
    print(f"\n{json.dumps(outcomes)}")
