"""Runs the command line as `python -m tp_engine.entrypoints.cli`."""

import sys

from tp_engine.entrypoints.cli.main import main

sys.exit(main())
