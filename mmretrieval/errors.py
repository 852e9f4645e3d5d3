"""The errors that a user can put right."""


class UserError(Exception):
    """A mistake in what was asked. The message is one sentence that names the cause and the fix."""


class UnreadableError(UserError):
    """One picture or sample cannot be read. A job over many of them skips it and goes on."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


def reason(error: BaseException) -> str:
    """A library's exception as a short clause that fits into one of our sentences."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200].rstrip(".: ")
