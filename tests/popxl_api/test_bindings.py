"""What stands in for C++ custom ops. PyTorch and NumPy give the expected values."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch

import popxl
from harness import random
from popxl import fp8_utils, ops
from popxl.context import get_current_context
from popxl_api.running import assert_same, compute

STRIDED = "replicated_strided_collectives.replicated"


def call(kind, tensors, *args, **kwargs):
    """As a library calls its binding."""
    context = get_current_context()
    inputs = {index: x.id for index, x in enumerate(tensors)}
    settings = context._get_op_settings("op")
    op = kind.createOpInGraph(context.graph._pb_graph, inputs, {0: "y"}, *args, settings, **kwargs)
    context._op_created(op)
    return popxl.Tensor._from_pb_tensor(op.outTensor(0))


def addon(path):
    return sys.modules[f"popxl_addons.ops.{path}"]


def with_gradient(function):
    """The result, and the gradient of half its squared norm for the first operand."""

    def program(*tensors):
        graph = popxl.gir().create_graph(function, *tensors)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, *tensors)
        y = site.outputs[0]
        return y, ops.call(info.graph, y, inputs_dict=info.inputs_dict(site))[0]

    return program


def judged(function, x):
    x = torch.tensor(x, requires_grad=True)
    (y := function(x)).backward(y.detach())
    return y.detach().numpy(), x.grad.numpy()


def shards(x):
    return np.stack(np.split(x, 2, -1))


def everyone():
    return popxl.gir().replica_grouping()._pb_replica_grouping


def test_sharded_cross_entropy():
    kind = addon("cross_entropy_sharded_loss.crossentropysharded_binding").CrossEntropyShardedOp
    x, labels = 20 * random(5, 8), np.int32([0, 7, 3, 4, 1])
    program = with_gradient(
        lambda *xs: call(kind, xs, group=everyone(), availableMemoryProportion=0.4)
    )
    loss, gradient = compute(program, shards(x), np.stack([labels, labels - 4]), replicas=2)
    wanted = judged(
        lambda x: torch.nn.functional.cross_entropy(
            x, torch.tensor(labels).long(), reduction="none"
        ),
        x,
    )
    assert_same(loss, np.stack([wanted[0]] * 2), atol=1e-5)
    assert_same(gradient, shards(wanted[1]), atol=1e-4)


def test_distributed_layer_norm():
    kind = addon("layer_norm_distributed.layer_norm_distributed_binding").LayerNormDistributedOp
    x, weight, bias = random(3, 8), random(8, seed=1), random(8, seed=2)
    program = with_gradient(lambda *xs: call(kind, xs, 1e-5, everyone()))
    results = compute(program, *map(shards, (x, weight, bias)), replicas=2)
    wanted = judged(lambda x: torch.layer_norm(x, [8], torch.tensor(weight), torch.tensor(bias)), x)
    for actual, expected in zip(results, wanted, strict=True):
        assert_same(actual, shards(expected), atol=1e-5)


def test_rotary_embedding_turns_neighbouring_pairs():
    kind = addon("rotary_pos_embed.rotary_pos_embed_binding").RotaryPosEmbedOp
    x, angles = random(2, 3, 2, 6), random(1, 3, 2, seed=1)

    def turned(x):
        pairs = torch.view_as_complex(x[..., :4].unflatten(-1, (2, 2)))
        pairs = pairs * torch.exp(1j * torch.tensor(angles))[:, :, None]
        return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., 4:]], -1)

    results = compute(
        with_gradient(lambda *xs: call(kind, xs, 4)), x, np.sin(angles), np.cos(angles)
    )
    for actual, expected in zip(results, judged(turned, x), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True)])
def test_either_pass_of_an_all_reduce_can_be_left_out(flags):
    kind = addon(f"{STRIDED}_all_reduce_strided_binding").ReplicatedAllReduceStridedOp
    x = random(4, 3)
    y, gradient = compute(
        with_gradient(lambda x: call(kind, [x], "mean", 2, 2, *flags)), x, replicas=4
    )
    mean = np.tile((x[:2] + x[2:]) / 2, (2, 1))
    assert_same(y, x if flags[0] else mean)
    assert_same(gradient, mean)


def test_shards_that_do_not_divide_evenly_gather_to_their_whole():
    scatter = addon(f"{STRIDED}_reduce_scatter_strided_binding").ReplicatedReduceScatterStridedOp
    gather = addon(f"{STRIDED}_all_gather_strided_binding").ReplicatedAllGatherStridedOp
    x = random(2, 5)
    y = compute(
        lambda x: call(gather, [call(scatter, [x], "add", 1, 2, True)], 1, 2), x, replicas=2
    )
    assert_same(y, np.stack([x.sum(0)] * 2))


def test_groups_of_4_bit_codes():
    kind = addon(
        "group_quantize_decompress.group_quantize_decompress_binding"
    ).GroupQuantizeDecompressOp
    words, scale = np.uint16([[[0x1234], [0xF00A]]]), np.float16([[[1], [0.5]]])
    y = compute(lambda *xs: call(kind, xs), words, scale, -scale)
    assert y.tolist() == [[0, 1, 2, 3, 7, -0.5, -0.5, 4.5]]


def test_a_squared_norm_does_not_overflow_float16():
    kind = addon("grad_reduce_square_add.grad_reduce_square_add_binding").GradReduceSquareAddOp
    assert compute(lambda *xs: call(kind, xs), np.float16([300, 400]), np.float32(0.5)) == 125000


@pytest.mark.parametrize(("dtype", "span"), [(popxl.float8_143, 18), (popxl.float8_152, 33)])
def test_the_device_picks_the_hosts_float8_scale(dtype, span):
    module, x = addon("fp8_mse_scale.fp8_mse_scale_impl"), np.exp(9 * random(200))
    params = module.Fp8ScalingBiasParams(0, 0.0, span)
    scale = compute(lambda x: call(module.Fp8FindBestScaleOp, [x], params), x)
    assert scale == fp8_utils.host_fp8_mse_scale(x, dtype)[1]


def test_users_register_their_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "cube_binding", None)
    popxl.register_binding("cube_binding", CubeOp=lambda x, scale: scale * x * x * x)
    kind, x = importlib.import_module("cube_binding").CubeOp, random(4)
    y, gradient = compute(with_gradient(lambda x: call(kind, [x], 2.0)), x)
    assert_same(gradient, y * 6 * x**2)


@pytest.mark.parametrize(
    "imports", ["popxl, cppimport.import_hook", "cppimport.import_hook, popxl"]
)
def test_a_binding_of_a_known_name_elsewhere_is_refused_before_cppimport_builds_it(
    imports, tmp_path
):
    for name, text in {
        "cppimport/import_hook.py": """
import sys
class Hook:
    def find_spec(self, name, *rest):
        assert not name.endswith("binding"), "the compiler ran"
sys.meta_path.insert(0, Hook())""",
        "mine/rotary_pos_embed_binding.cpp": "// cppimport\n#include <popart/op.hpp>",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (tmp_path / "cppimport/__init__.py").touch()
    program = f"import {imports}; from mine import rotary_pos_embed_binding"
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert 'register_binding("mine.rotary_pos_embed_binding"' in ended.stderr
