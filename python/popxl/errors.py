"""PopXL's own exception. The rest are Python's and `popart`'s."""


class UndefinedValue(Exception):
    """The value asked for, such as the IPU of a tensor that no op uses, is not decided yet."""
