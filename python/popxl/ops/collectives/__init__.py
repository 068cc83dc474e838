"""Ops that combine tensors across replicas, or across the IPUs of one replica."""

# ruff: noqa: F401

from popart import CommGroup, CommGroupType
from popxl.ops.collectives.collectives import (
    all_reduce,
    all_reduce_identical_grad_inputs,
    all_reduce_identical_inputs,
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replicated_slice,
)
