"""FAISS, kept in a process of its own.

Its OpenMP runtime and torch's crash in one process on macOS, and any caller may come to need torch. A damaged FAISS
file also cannot take a server down this way. A call costs about a tenth of a millisecond.
"""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from mmretrieval.errors import UserError, reason
from mmretrieval.files import module_path


class FaissError(UserError):
    """The process has died, or FAISS has refused something."""


class FaissProcess:
    """Calls the methods of `faiss_worker.Worker`, one at a time from any thread. The process ends with its parent."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._turn = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        """Returns at once, so that FAISS loads while the caller does something else."""
        with self._turn:
            if self._process is None or self._process.poll() is not None:  # A fork sees it as ended, and gets its own.
                threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self._threads))
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "mmretrieval.index.faiss_worker"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(module_path())},
                )
                self._stop = weakref.finalize(self, _stop, self._process)
            return self._process

    def call(self, method: str, *arguments: object) -> Any:
        with self._turn:
            process: Any = self.start()
            try:
                pickle.dump((method, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                result = pickle.load(process.stdout)
            except BaseException as error:  # After a Ctrl+C too, or the next call would get this one's answer.
                self.close()
                if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                    raise FaissError(
                        f"FAISS stopped with status {process.returncode}; check that there is enough free memory."
                    ) from error
                raise
        if isinstance(result, OSError):
            raise result
        if isinstance(result, Exception):
            raise FaissError(f"FAISS failed: {reason(result)}.") from result
        return result

    def close(self) -> None:
        with self._turn:
            if self._process:
                self._stop()


def _stop(process: Any) -> None:
    process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout):
        with suppress(OSError):
            pipe.close()
