"""One of two processes that train under DistributedDataParallel: `replica.py RANK STORE`."""

import copy
import sys

import torch
from torch import nn

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, 600))
twin = copy.deepcopy(model)
shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
compiled = torch.compile(shared, backend="tremula")
for rows in (5, 6, 7):
    x = torch.randn(2, rows, 8)
    compiled(x[rank]).square().sum().backward()
    (twin(x).square().sum() / 2).backward()
gradients = [[x.grad for x in each.parameters()] for each in (model, twin)]
torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
torch.distributed.destroy_process_group()
