"""Each runner makes a function of one batch, from a PyTorch model or from an ONNX file."""

import os
from collections.abc import Callable
from typing import Any

Step = Callable[..., Any]
LEARNING_RATE = 1e-4


def eager(model: Any, transform: Callable[[Any], Step] = lambda model: model) -> Step:
    import torch

    forward = transform(model.to(memory_format=torch.channels_last))
    if not model.training:
        return torch.no_grad()(forward)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step(*batch: Any) -> Any:
        optimizer.zero_grad()
        (loss := forward(*batch)).backward()
        optimizer.step()
        return loss.detach()

    return step


def inductor(model: Any) -> Step:
    import torch._inductor.config

    torch._inductor.config.freezing = not model.training
    return eager(model, torch.compile)


def through_poptorch(model: Any) -> Step:
    import poptorch

    if not model.training:
        return poptorch.inferenceModel(model)
    optimizer = poptorch.optim.AdamW(model.parameters(), LEARNING_RATE)
    return poptorch.trainingModel(model, optimizer=optimizer)


def onnxruntime(path: str) -> Step:
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def openvino(path: str) -> Step:
    from openvino import Core

    model = Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = model.create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def through_popart(path: str) -> Step:
    import popart

    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(path, popart.DataFlow(1, ["y"]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    prepared: dict[int, Any] = {}

    def step(x: Any) -> Any:
        session.run(
            prepared.get(id(x)) or prepared.setdefault(id(x), popart.PyStepIO({"x": x}, anchors))
        )
        return anchors["y"]

    return step


# A title, the package that it needs, whether it reads ONNX, and the runner. The first is the judge.
RUNNERS: dict[str, tuple[str, bool, Callable[[Any], Step]]] = {
    "PyTorch": ("torch", False, eager),
    "torch.compile": ("torch", False, inductor),
    "ONNX Runtime": ("onnxruntime", True, onnxruntime),
    "OpenVINO": ("openvino", True, openvino),
    "poptorch": ("poptorch", False, through_poptorch),
    "popart": ("popart", True, through_popart),
}
OURS = "poptorch", "popart"
