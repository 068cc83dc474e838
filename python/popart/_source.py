"""A model given as bytes or as a path, as the core has read it."""

import json
import os
from typing import Any

from popart._errors import popart_exception, translated
from tremula import _onnx
from tremula._ir import Kind, Module
from tremula._types import Array

Path = str | os.PathLike[str]
Source = Path | bytes

# Files that this process was asked to keep weights in. A model may name them wherever they lie.
weight_files: set[str] = set()


class ModelSource:
    """It stays as it was, whatever becomes of its files."""

    def __init__(self, source: Source) -> None:
        with translated():
            if isinstance(source, bytes):
                own = [os.path.dirname(x) for x in weight_files if os.fsencode(x) in source]
                self.folder = os.path.commonpath(own) if own else os.getcwd()
                self.model = _onnx.Model(source, self.folder)
            elif isinstance(source, str | os.PathLike):
                self.folder = os.path.dirname(os.path.abspath(source))
                self.model = _onnx.Model(source)
            else:
                raise TypeError(
                    f"a model is a path or serialised bytes, not a {type(source).__name__}; "
                    "see Builder.getModelProto and ModelProto.SerializeToString"
                )
        self.initializers = {value.name: value for value in self.model.initializers}
        self._metadata = self.model.metadata

    def array(self, name: str) -> Array:
        with translated():
            data = self.model.add_initializer(Module().main, name, Kind.CONSTANT).data
        assert data is not None
        return data

    def note(self, key: str) -> Any:
        """A value of the model's metadata, or None."""
        try:
            return json.loads(self._metadata.get(key, "null"))
        except ValueError:
            raise popart_exception(f"the model's metadata '{key}' is damaged") from None
