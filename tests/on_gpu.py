"""The command line on a GPU or the stand-in, killed before a step if asked.

python -m tests.on_gpu cuda|stand-in KILL_BEFORE_STEP train RECIPE
"""

import os
import signal
import sys
from contextlib import nullcontext

from heldout.trainer.cli import main
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.saving.events import before_step

if __name__ == "__main__":
    card, step = sys.argv.pop(1), int(sys.argv.pop(1))
    with (
        stand_in_gpu() if card == "stand-in" else nullcontext(),
        before_step(step, lambda _: os.kill(os.getpid(), signal.SIGKILL)),
    ):
        main()
