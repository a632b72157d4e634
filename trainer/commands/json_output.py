"""Keeps stdout for records, in the commands that take `--json`."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from ..tracking.record import Record


@contextmanager
def record_printer(as_json: bool) -> Iterator[Callable[[Sequence[Record]], None]]:
    """Yields a function that prints records on rank 0, one to a line, if `as_json` is set.

    All other output then goes to stderr, at the file descriptor too, as gloo and NCCL print from
    C++.
    """
    if not as_json:
        yield lambda records: None
        return
    stdout, original = sys.stdout, os.dup(1)

    def print_records(records: Sequence[Record]) -> None:
        if int(os.environ.get("RANK", 0)) == 0:
            os.dup2(original, 1)
            stdout.writelines(json.dumps(record) + "\n" for record in records)
            stdout.flush()
            os.dup2(2, 1)

    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield print_records
    finally:
        stdout.flush()
        os.dup2(original, 1)
        os.close(original)
