"""Moved to core/kernels/graphs.py."""

import sys

from tomlm.core.kernels import graphs

sys.modules[__name__] = graphs
