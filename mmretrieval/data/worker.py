"""One worker process, from both ends.

It is a plain subprocess, because `multiprocessing` either forks or runs the user's script a second time, and because
its pools and loky's break as a whole when one worker dies. Only the three standard streams connect it, which every
system hands down: requests go in on the first, and results come back in a nameless file that is the second, so that
one read fetches a whole chunk's pixels. A line on the third says when they are there.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from io import FileIO
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, BinaryIO, cast

import numpy as np

from mmretrieval.data.parallel import attempt
from mmretrieval.errors import UserError, reason
from mmretrieval.files import module_path

log = logging.getLogger(__name__)

IDLE_SECONDS = 60
"""A worker ends after this long without a request, which gives its memory back."""

_DONE, _FAILED = b"\0done ", b"\0failed "
_ALIGNMENT = 64
_START = "import sys; sys.path[:] = sys.argv[1:]; from mmretrieval.data.worker import serve; serve()"


class WorkerDiedError(Exception):
    """The message is the last line that the worker printed, or else its exit status."""


def job_of(function: object) -> bytes:
    """A function with the surroundings that it expects, which may have changed since a worker started."""
    return pickle.dumps((module_path(), dict(os.environ), Path.cwd(), pickle.dumps(function)))


class Worker:
    """The parent's end. One thread at a time may use it."""

    def __init__(self) -> None:
        self._job: bytes | None = None
        self._tray = _nameless_file()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *module_path()],
            stdin=subprocess.PIPE,
            stdout=self._tray,
            stderr=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            # In a group of its own, or a Ctrl-C could reach it before it has begun to ignore them.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # The same on Windows.
        )
        self._requests, self._lines = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stderr)
        try:
            self._wait()
        except WorkerDiedError as error:
            raise UserError(f"Cannot start a process to read pictures ({error}); check the installation.") from error

    @property
    def alive(self) -> bool:
        """In a fork of the parent it is not, so two processes never share a worker."""
        return self._process.poll() is None

    def run(self, job: bytes, items: list[Any]) -> list[Any]:
        """Each item's result or `UnreadableError`. Any other error of the function is raised here."""
        request = pickle.dumps((None if job is self._job else job, pickle.dumps(items)))
        with suppress(OSError):  # It has died, which the wait finds out.
            self._requests.write(request)
            self._requests.flush()
        self._job = None
        results = _take(self._tray, *map(int, self._wait().split()))
        if isinstance(results, Exception):
            raise results
        self._job = job
        return results

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._lines, self._tray):
            with suppress(OSError):
                stream.close()

    def _wait(self) -> bytes:
        """The rest of the next line that says `_DONE`. Other lines are what decoders print about damaged files."""
        printed = ""
        for line in self._lines:
            if _DONE in line:
                return line.partition(_DONE)[2]
            printed = line.rpartition(_FAILED)[2].decode(errors="replace").strip()
            if _FAILED in line:
                raise OSError(f"A process that reads pictures cannot hand them over ({printed})")
            log.debug("%s", printed)
        status = self._process.wait()
        self.close()
        raise WorkerDiedError(printed or f"exit status {status}")


def serve() -> None:
    """The worker's end. A signal is for the parent, which may need more pictures before it can save and stop."""
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, signal.SIG_IGN)
    sys.modules.update(dict.fromkeys(("torch", "faiss")))  # type: ignore[arg-type]  # Importing them now fails.
    source, tray = os.fdopen(os.dup(0), "rb"), FileIO(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: SimpleQueue[tuple[bytes | None, bytes]] = SimpleQueue()
    threading.Thread(target=_listen, args=(source, requests), daemon=True).start()
    os.write(2, _DONE + b"\n")
    with suppress(Empty):
        _answer(requests, tray)
    os._exit(0)


def _listen(source: BinaryIO, requests: SimpleQueue[Any]) -> None:
    """The stream ends with the parent, however that dies. This thread notices even while a decoder is stuck."""
    try:
        while True:
            requests.put(pickle.load(source))
    finally:
        os._exit(0)


def _answer(requests: SimpleQueue[tuple[bytes | None, bytes]], tray: FileIO) -> None:
    while True:
        job, items = requests.get(timeout=IDLE_SECONDS)
        results: object
        try:
            if job:
                function = _adopt(job)
            results = [attempt(function, item) for item in pickle.loads(items)]
        except Exception as error:
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
            results = error
        try:
            os.write(2, _DONE + b"%d %d\n" % _put(tray, results))
        except Exception as error:  # No picture is to blame, so this must not look like a crash.
            os.write(2, _FAILED + reason(error).encode(errors="replace") + b"\n")


def _adopt(job: bytes) -> Any:
    sys.path[:], environment, folder, function = pickle.loads(job)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return pickle.loads(function)


def _put(tray: FileIO, value: object) -> tuple[int, int]:
    """Writes the memory of a value's arrays as it is, and then the rest. Returns where the rest starts and ends."""
    buffers: list[pickle.PickleBuffer] = []
    rest, spans, end = pickle.dumps(value, protocol=5, buffer_callback=buffers.append), [], 0

    def write(data: memoryview) -> tuple[int, int]:
        start = tray.seek(end + -end % _ALIGNMENT)
        while data:
            data = data[tray.write(data) :]
        return start, tray.tell()

    for buffer in buffers:
        spans.append(write(buffer.raw()))
        end = spans[-1][1]
    return write(memoryview(pickle.dumps((rest, spans))))


def _take(tray: FileIO, start: int, end: int) -> Any:
    """What `_put` wrote. Its arrays are views of one block, which is read without the interpreter's lock."""
    block = np.empty(end, dtype=np.uint8).data
    filled = tray.seek(0)
    while filled < end:
        filled += tray.readinto(block[filled:])
    rest, spans = pickle.loads(block[start:])
    return pickle.loads(rest, buffers=[block[first:last] for first, last in spans])


def _nameless_file() -> FileIO:
    """Neither kind outlives its users, or counts against /dev/shm, which Docker limits to 64 MB."""
    if sys.platform == "linux":
        return FileIO(os.memfd_create("mmretrieval"), "r+")
    return tempfile.TemporaryFile(buffering=0)
