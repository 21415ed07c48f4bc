"""The ways in which a stage gives up. None reaches the user: each leads to a slower path."""


class Unfusable(BaseException):
    """The step cannot be replayed faithfully; the message says why.

    It is no `Exception`, so that user code which catches those lets it through.
    """


class NeedsHost(Exception):
    """The step cannot run on an accelerator alone; the message says why."""


class CompileError(Exception):
    """A back end's compiler is missing or does not work."""


class Miscompiled(Exception):
    """Generated code keeps disagreeing with torch."""


class KernelFault(Exception):
    """A generated kernel met a value that it cannot take, such as an index out of range."""
