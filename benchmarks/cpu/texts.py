"""Prose and code that ship with Python: some to measure quality on, and some other to calibrate on."""

import argparse
import fractions
import heapq
import inspect
import json.decoder
import shlex
import textwrap
from pydoc_data.topics import topics

PROSE = [topics[name] for name in ("objects", "execmodel", "import")]
CODE = [inspect.getsource(item) for item in (argparse.HelpFormatter, json.decoder, shlex)]
CALIBRATION = "\n\n".join(
    [topics[name] for name in ("formatstrings", "debugger", "string-methods")]
    + [inspect.getsource(module) for module in (fractions, heapq, textwrap)]
)
