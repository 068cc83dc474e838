import subprocess

import onnx
import pytest

import tremula
from export.libraries import Library, build


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Tests export to one place, so that the runtime is compiled once."""
    return tmp_path_factory.mktemp("exports") / "model"


@pytest.fixture(scope="session")
def exported(folder):
    """Gives the library of an ONNX model, or of a front end's."""

    def export(model):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, path := folder.parent / "model.onnx")
            subprocess.run(["tremula", "export", path, "-o", folder], check=True)
        else:
            tremula.export(model, folder)
        return Library(build(folder))

    return export
