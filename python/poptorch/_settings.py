"""What a model's options ask of the core."""

from typing import Any

import popart
from popart import _options
from poptorch.enums import MeanReductionStrategy, ReductionType
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula._step import LossScaling, Recompute, Reduction
from tremula.torch.capture import Capture

_RECOMPUTE = [Recompute.LISTED, Recompute.SEGMENTS, Recompute.NORMS, *[Recompute.STAGES] * 2]
_NORM_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def session_options(options: Options) -> popart.SessionOptions:
    """`Options._Popart`, checked."""
    result = popart.SessionOptions()
    owned = {
        "accumulationFactor": options.Training.gradient_accumulation,
        "replicatedGraphCount": options.replication_factor,
        "globalReplicationFactor": options.replication_factor * options.Distributed.numProcesses,
        "accumulationAndReplicationReductionType": (
            options.Training.accumulation_and_replication_reduction_type
        ),
    }
    for key, value in options._Popart.options.items():
        if key in owned and int(value) != owned[key]:
            raise Error(f"_Popart.set cannot change {key}: use the method of poptorch.Options")
        if not key.startswith("patterns"):
            try:
                _options.set_path(result, key, value)
            except (AttributeError, TypeError, ValueError) as error:
                raise Error(f"_Popart.set({key!r}, {value!r}) is wrong: {error}") from None
    try:
        _options.check(result)
    except popart.popart_exception as error:
        raise Error(str(error)) from None
    return result


def disabled_passes(options: Options) -> list[str]:
    return [] if options._Popart.options.get("patterns", {}).get("InPlace", True) else ["reuse"]


def apply_to_graph(capture: Capture, options: Options) -> None:
    changed = [name for name in capture.updated if not name.endswith(_NORM_STATISTICS)]
    if changed and options.replication_factor > 1 and options.broadcast_buffers:
        raise Error(
            f"the model changes {changed[0]}, and replicas do not share such changes: "
            "call Options.broadcastBuffers(False) to let each keep its own"
        )
    if session_options(options).groupNormStridedChannelGrouping:
        for op in (op for graph in capture.module.graphs for op in graph.ops):
            if op.type == "GroupNormalization":
                op.set_attr("strided", 1)


def training_arguments(
    capture: Capture, options: Options, settings: popart.SessionOptions
) -> dict[str, Any]:
    """For `Step`."""
    training, scaling = options.Training, settings.automaticLossScalingSettings
    reduction = Reduction.MEAN
    if training.accumulation_and_replication_reduction_type == ReductionType.Sum:
        reduction = Reduction.SUM
    elif training.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running:
        reduction = Reduction.RUNNING_MEAN
    recompute = _RECOMPUTE[int(settings.autoRecomputation)]
    checkpoints = [op.outputs[0] for op in capture.module.main.ops if op.type == "Checkpoint"]
    if checkpoints and "autoRecomputation" not in options._Popart.options:
        recompute = Recompute.STAGES
    rule = scaling.binEdgeLocation, scaling.thresholdUpperCountProportion, scaling.updatePeriod
    return {
        "loss": capture.loss,
        "reduction": reduction,
        "automatic_loss_scaling": LossScaling(*rule) if scaling.enabled else None,
        "recompute": recompute,
        "checkpoints": checkpoints,
    }
