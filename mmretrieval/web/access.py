"""Who may use a server: this machine, whoever has the password, or everyone."""

import re
import secrets
import time
from base64 import b64decode
from collections import deque
from collections.abc import Sequence

from mmretrieval.errors import UserError
from mmretrieval.web import DEFAULT_HOST, PASSWORD_VARIABLE

GUESSES_A_MINUTE = 10

_LOOPBACK = re.compile(r"localhost|127(\.\d{1,3}){3}|::1|\[::1\]", re.IGNORECASE)
_HOST_NAME = re.compile(r"[a-z0-9.-]+|\[[0-9a-f:]+\]")


class Access:
    """`host` is the address to listen on. `public` lists the names under which everyone may read, and nobody write."""

    def __init__(self, host: str = DEFAULT_HOST, password: str | None = None, public: Sequence[str] = ()) -> None:
        self.host = host
        self.password = Password(password) if password else None
        self.public = [_without_port(name.strip()) for name in ([public] if isinstance(public, str) else public)]
        for name in self.public:
            if not _HOST_NAME.fullmatch(name):
                raise UserError(f"{name!r} is not a host name; give --public one such as photos.example.org.")
        if not (_LOOPBACK.fullmatch(host) or self.password or self.public):
            raise UserError(
                f"Listening on {host or 'every address'} would show your pictures to the network; "
                f"set a password in {PASSWORD_VARIABLE}, or publish them with --public HOST."
            )

    def answers_to(self, host_header: str) -> bool:
        """A web site can point its own name at this machine, but it cannot change the Host header that this sends."""
        if self.password and not self.public:
            return True  # A browser keeps a password for one name, so such a site has none to send.
        name = _without_port(host_header)
        return bool(_LOOPBACK.fullmatch(name)) or name in self.public


class Password:
    """HTTP basic authentication, with any user name. Only the server's event loop may use one."""

    def __init__(self, password: str) -> None:
        self._password = password.encode(errors="surrogateescape")
        self._wrong: deque[tuple[float, str, int]] = deque(maxlen=1_000)

    def has_guessed_too_often(self, client: str) -> bool:
        while self._wrong and self._wrong[0][0] < time.monotonic() - 60:
            self._wrong.popleft()
        # A browser that remembers an old password sends it for every thumbnail, but that is one guess.
        return len({guess for _, who, guess in self._wrong if who == client}) >= GUESSES_A_MINUTE

    def admits(self, client: str, authorization: str) -> bool:
        try:
            given = b64decode(authorization.partition(" ")[2]).partition(b":")[2]
        except ValueError:
            return False
        right = secrets.compare_digest(given, self._password)
        if given and not right:
            self._wrong.append((time.monotonic(), client, hash(given)))
        return right


def _without_port(host: str) -> str:
    return re.sub(r":\d+$", "", host.lower())
