"""Spares the suite's thousands of tiny runs the fixed costs that are larger than their training.

Each pytest worker and the ranks' fork server take these shortcuts. A subprocess does not, so the
tests that start `heldout` or torchrun run the product with nothing changed.
"""

import gc
import os
from functools import partialmethod

import torchdata.nodes._populate_queue

from heldout.trainer.devices.cpu import Cpu
from heldout.trainer.report import page
from heldout.trainer.report.page import charting_library  # for the tests that open a report

__all__ = ["charting_library", "take"]


def take():
    os.fsync = os.fstat  # it matters only to a power cut; a closed file is still an error
    page.charting_library = str  # 5 MB in each run's report
    Cpu.peak_flops = partialmethod(Cpu.matmul_rate, size=64, repeats=2)  # only MFU depends on it
    # A run ends by waiting for its prefetch thread, which looks for the order only this often.
    torchdata.nodes._populate_queue.QUEUE_TIMEOUT = 0.01
    gc.set_threshold(20_000)
