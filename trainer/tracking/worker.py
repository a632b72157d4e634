"""The process that copies a run's records to one dashboard until the trainer finishes or dies."""

import importlib
import json
import math
import os
import pickle
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from filelock import FileLock, Timeout

from ...data.errors import how_to_install
from ..errors import RunError, describe
from .additions import branch_records, with_departed
from .late import LateRecords
from .mirror import FINISHED, MirrorSpec
from .record import LONG_LOG, Record, metrics_path, records_from
from .tracker import Bookmarking, LogPosition, OutOfOrder, Tracker, folder

_POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0
_BATCH_BYTES = 1 << 18


class Worker:
    def __init__(self) -> None:
        # stdin and stdout are pipes to the trainer. Keep private copies and point the originals at
        # the null device, so that a library that prints or prompts cannot disturb them.
        self._orders = os.fdopen(os.dup(0), "rb")
        self._messages = os.fdopen(os.dup(1), "wb", buffering=0)
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        self._spec: MirrorSpec = pickle.load(self._orders)
        self._ending = threading.Event()
        self._failed = False
        self._announced = False
        self._offset = 0  # of the first line that has not been read
        self._end = math.inf  # the log's size when the job ended; any more is the next job's

    def run(self) -> None:
        threading.Thread(target=self._await_the_end, daemon=True).start()
        try:
            if self._spec.task == "check":
                self._tracker_class().check(self._spec)
                return
            # Open the file before waiting for the lock. A run that starts again has a new file,
            # whose lines belong to that run's worker.
            with metrics_path(self._spec.run_dir).open("rb") as file, self._lock():
                self._mirror(file)
        except Timeout:
            self._say("problem", "another process is still mirroring this run")
        except Exception as error:
            self._say("problem", _describe(error))

    def _lock(self) -> FileLock:
        # The worker of an earlier, killed trainer may still be closing its connection.
        path = folder(self._spec) / f"{self._spec.dashboard}.lock"
        return FileLock(path, timeout=-1 if self._spec.task == "follow" else 5)

    def _tracker_class(self) -> type[Tracker]:
        name = self._spec.dashboard
        try:
            module = importlib.import_module(f".{name}", __package__)
        except ModuleNotFoundError as error:
            raise RunError(f"{error}; {how_to_install(name)}") from error
        tracker: type[Tracker] = getattr(module, f"{name.capitalize()}Tracker")
        return tracker

    def _mirror(self, file: BinaryIO) -> None:
        tracker_class, pause = self._tracker_class(), 1.0
        if self._spec.task == "sync":
            self._ending.wait()
            tracker_class.check(self._spec)
        while not self._ending.is_set():
            try:
                return self._send_all(tracker_class, file)
            except Exception as error:
                self._say("problem", _describe(error))
                self._ending.wait(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        self._send_all(tracker_class, file)

    def _send_all(self, tracker_class: type[Tracker], file: BinaryIO) -> None:
        while not self._send_on_one_connection(tracker_class, file):
            pass

    def _send_on_one_connection(self, tracker_class: type[Tracker], file: BinaryIO) -> bool:
        """Returns False if the tracker must be sent everything again, in order."""
        tracker = tracker_class(self._spec)
        if tracker.location and not self._announced:
            self._announced = True
            self._say("notice", tracker.location)
        start = tracker.start if isinstance(tracker, Bookmarking) else LogPosition()
        self._offset, sources = start.offset, set(start.sources)
        try:
            if not start.offset and (branches := branch_records(self._spec.run_dir)):
                tracker.send(branches)
            for records in with_departed(self._follow(file), sources):
                tracker.send(records)
                if isinstance(tracker, Bookmarking):
                    tracker.reached(LogPosition.at(file, self._offset, sorted(sources)))
        except OutOfOrder:
            tracker.close(failed=False)
            return False
        tracker.close(failed=self._failed)
        return True

    def _follow(self, file: BinaryIO) -> Iterator[list[Record]]:
        late = LateRecords(self._spec.run_dir)
        while True:
            last_look = self._ending.is_set()
            late.look()
            if last_look and self._is_far_behind():
                self._say("problem", "the job ended before its long log had been mirrored")
                return
            if records := self._next_batch(file):
                yield late.among(records)
            elif rest := late.rest():
                yield rest
            elif last_look:
                return
            else:
                self._ending.wait(_POLL_SECONDS)

    def _next_batch(self, file: BinaryIO) -> list[Record]:
        records, start = [], self._offset
        try:
            for _, record in records_from(file, start, self._end):
                records.append(record)
                self._offset = file.tell()
                if self._offset - start >= _BATCH_BYTES:
                    break
        except (RunError, OSError) as error:
            if not self._ending.is_set():
                raise
            # The next job may have rewritten the log's end. The tracker must still be closed.
            self._say("problem", _describe(error))
            self._end = self._offset
        return records

    def _is_far_behind(self) -> bool:
        """Returns whether it is still deep in a long log that earlier jobs wrote.

        A short job does not wait for those records to be read.
        """
        earlier = self._spec.earlier_bytes
        return earlier > LONG_LOG and earlier - self._offset > 4 * _BATCH_BYTES

    def _await_the_end(self) -> None:
        self._failed = self._orders.read(1) != FINISHED  # a killed trainer says nothing
        with suppress(OSError):
            self._end = metrics_path(self._spec.run_dir).stat().st_size
        self._ending.set()
        if self._spec.closing_seconds is not None:
            time.sleep(self._spec.closing_seconds + 1)  # a live trainer kills this process first
            os.killpg(0, signal.SIGKILL)

    def _say(self, kind: str, text: str) -> None:
        try:
            self._messages.write(json.dumps([kind, self._redacted(text)]).encode() + b"\n")
        except BrokenPipeError:
            self._failed = True

    def _redacted(self, text: str) -> str:
        mlflow = self._spec.config.mlflow
        if mlflow and mlflow.tracking_uri:
            text = text.replace(
                mlflow.tracking_uri.get_secret_value(), mlflow.model_dump()["tracking_uri"]
            )
        return re.sub(r"(?<=://)\S*@|\?\S+", "", text)


def _describe(error: Exception) -> str:
    return " ".join(describe(error).split()).rstrip(".") or type(error).__name__


if __name__ == "__main__":
    # A scheduler signals every process of a job. Keep going: the trainer has more records to write.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    Worker().run()
    os._exit(0)  # the libraries' exit handlers would wait for a dead service
