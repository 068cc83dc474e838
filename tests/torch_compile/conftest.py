import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def left(caplog):
    """Gives the names of the ops that have been left to PyTorch."""
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "tremula")

    def names():
        notes = [x.partition(" runs in PyTorch") for x in caplog.messages]
        return [before.split()[-1] for before, found, _ in notes if found]

    return names
