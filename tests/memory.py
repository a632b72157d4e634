"""Real limits on a process's memory."""

import re
import resource
from pathlib import Path


def data_bytes():
    """What Linux counts against RLIMIT_DATA."""
    return 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def limit_to(size):
    resource.setrlimit(resource.RLIMIT_DATA, (size, resource.RLIM_INFINITY))
