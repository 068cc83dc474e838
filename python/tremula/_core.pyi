# Besides its functions, the module has each TRM_ constant of include/tremula under its own name.
from typing import Any

def __getattr__(name: str) -> Any: ...
