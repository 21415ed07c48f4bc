"""The ways in which a stage gives up. None reaches the user: each leads to a slower path."""


class Unfusable(BaseException):
    """The step cannot be replayed faithfully; the message says why.

    It is no `Exception`, so that user code which catches those lets it through.
    """


class OverBudget(Unfusable):
    """Setting up would cost more than the ledger allows at present."""

    def __init__(self, reason: str = "tracing it costs more than it has saved so far") -> None:
        super().__init__(reason)


class Retry(BaseException):
    """A traced step was taken back because of what it showed. Another try may succeed."""


class NeedsHost(Exception):
    """The step cannot run on an accelerator alone; the message says why."""


class BackendError(Exception):
    """A back end that generates code has to be given up.

    Attributes:
        backend: Its name.
    """

    def __init__(self, message: str, backend: str) -> None:
        super().__init__(message)
        self.backend = backend


class CompileError(BackendError):
    """Its compiler is missing or does not work."""


class Miscompiled(BackendError):
    """Its code keeps disagreeing with torch, or cannot be launched."""


class KernelFault(Exception):
    """A generated kernel met a value that it cannot take, such as an index out of range."""
