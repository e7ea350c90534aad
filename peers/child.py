"""A peer's process, which may hang, crash or print without end."""

import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ..analysis.judging.verdicts import Failed
from ..stopping import forget_child, uninterrupted, watch_child
from ..text import printable

_LAST_WORDS, _MOST_PRINTED = 2000, 2**30


class Crashed(Failed):
    """The peer died or hung, which is more than a refusal."""


class Child:
    """Its own children end with it, and only the end of what it prints is kept."""

    def __init__(self, command: Sequence[str], talks: bool = False) -> None:
        """If it `talks`, its stdin and stdout are pipes for requests and answers."""
        self._last_words, self._printed = b"", 0
        with ExitStack() as unless_started:
            with uninterrupted():  # Otherwise the process could start, and nobody know of it.
                self._start(command, talks)
                unless_started.callback(self.end)
            unless_started.pop_all()

    def _start(self, command: Sequence[str], talks: bool) -> None:
        log, writer = os.pipe()
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
                stdout=subprocess.PIPE if talks else writer,
                stderr=writer,
                start_new_session=True,
            )
        except OSError as error:
            os.close(log)
            raise Failed(f"it cannot be started: {error.strerror}") from None
        finally:
            os.close(writer)
        watch_child(self._kill)
        self._listener = threading.Thread(target=self._listen, args=[log], daemon=True)
        self._listener.start()

    def _listen(self, log: int) -> None:
        with open(log, "rb", buffering=0) as stream:
            while self._printed <= _MOST_PRINTED and (chunk := stream.read(2**16)):
                self._printed += len(chunk)
                self._last_words = (self._last_words + chunk[-_LAST_WORDS:])[-_LAST_WORDS:]
            if self._printed > _MOST_PRINTED:
                self._kill()

    def failure(self) -> Failed:
        """Why it ended."""
        status = self.process.wait()
        self._kill()  # Its children would keep the pipe open.
        self._listener.join(1)
        if self._printed > _MOST_PRINTED:
            return Crashed("it printed more than 1 GiB")
        last = self._last_words.decode(errors="replace").strip().splitlines()[-1:]
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        return (Crashed if status < 0 else Failed)(": ".join([f"it {how}", *map(printable, last)]))

    def _kill(self) -> None:
        with suppress(OSError):
            if os.name == "posix":
                os.killpg(self.process.pid, signal.SIGKILL)
            else:
                self.process.kill()

    def end(self) -> None:
        self._kill()
        forget_child(self._kill)
        with suppress(OSError), self.process:  # Closes the pipes, and waits.
            pass
