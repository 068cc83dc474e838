"""Turns a call of a PyTorch model into a Tremula graph. PyTorch computes nothing on the way."""

from poptorch._capture.model import Capture, capture
from poptorch._capture.structure import flatten, unflatten
from poptorch._capture.tensors import numpy_dtype, torch_dtype
from poptorch._capture.tracer import active

__all__ = ["Capture", "active", "capture", "flatten", "numpy_dtype", "torch_dtype", "unflatten"]
