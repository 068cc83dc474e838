"""The exception of both PyTorch front ends."""


class Error(Exception):
    """Anything that goes wrong in tracing, compiling or running a model. Also `poptorch.Error`."""

    type = "poptorch_error"
    location = ""

    @property
    def message(self) -> str:
        return str(self)
