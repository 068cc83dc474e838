"""PyTorch as the judge of a case."""

import numpy as np
import torch


def by_torch(function, *args, **kwargs):
    """An `expected` that calls `function` on the inputs, as tensors, and then on these."""

    def expected(*arrays):
        tensors = [None if x is None else torch.from_numpy(np.array(x)) for x in arrays]
        result = function(*tensors, *args, **kwargs)
        return [y.numpy() for y in (result if isinstance(result, tuple | list) else [result])]

    return expected
