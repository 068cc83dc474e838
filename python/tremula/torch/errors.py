"""The exception of both PyTorch front ends."""


class Error(Exception):
    """Anything that goes wrong in tracing, compiling or running a model. Also `poptorch.Error`."""

    type = "poptorch_error"
    location = ""

    @property
    def message(self) -> str:
        return str(self)


class NotCompiled(Error):
    """A function could not be compiled, and so nothing of it has run."""

    def __init__(self, reason: str, culprit: object = None) -> None:
        super().__init__(reason)
        self.culprit = culprit  # The node of a graph, if that is known.
