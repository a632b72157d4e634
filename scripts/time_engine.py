"""The `heldout` command, printing when each step's forward starts and its optimizer ends."""

import time

from heldout.trainer.cli import main
from heldout.trainer.engine.engine import Engine

accumulate, update = Engine.accumulate, Engine.update


def timed_accumulate(engine, *args):
    engine.started = time.perf_counter()
    return accumulate(engine, *args)


def timed_update(engine, *args):
    norm = update(engine, *args)
    engine.mesh.device.synchronize()
    print("engine", engine.started, time.perf_counter(), flush=True)
    return norm


Engine.accumulate, Engine.update = timed_accumulate, timed_update
main()
