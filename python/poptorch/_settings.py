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
# PopTorch's own keys that concern only an IPU, its compiler's files or its logs.
_WITHOUT_EFFECT = """
    auto_round_num_ipus compilationProgressTotal execution_mode ipu_id ipu_version log_dir
    max_repeat_logs model_name patterns patterns_level saveInitializersToFile
    separate_backward_phase serial_phases_execution sync_pattern tensors_liveness use_model
"""
# PopTorch hands over the members of a list as strings.
_LISTS_OF_NUMBERS = (
    "accumulateOuterFragmentSettings.excludedVirtualGraphs",
    "hardwareInstrumentations",
)


def _owned(options: Options) -> dict[str, Any]:
    """The keys for which `Options` has a method, with the values that it has set."""
    training, processes = options.Training, options.Distributed
    reduction = training.accumulation_and_replication_reduction_type
    same_names = """broadcast_buffers connection_type device_iterations input_cgt input_group_size
        output_mode output_return_period random_seed replication_factor"""
    return {
        key: getattr(options, key) if options.exists(key) else None for key in same_names.split()
    } | {
        "accumulationFactor": training.gradient_accumulation,
        "gradient_accumulation": training.gradient_accumulation,
        "accumulationAndReplicationReductionType": reduction,
        "accumulation_and_replication_reduction_type": reduction,
        "replicatedGraphCount": options.replication_factor,
        "globalReplicationFactor": options.replication_factor * processes.numProcesses,
        "num_distributed_processes": processes.numProcesses,
        "distributed_process_id": processes.processId,
    }


def session_options(options: Options) -> popart.SessionOptions:
    """`Options._Popart`, checked."""
    result, owned = popart.SessionOptions(), _owned(options)
    for key, value in options._Popart.options.items():
        try:
            if key in owned and int(value) != owned[key]:
                raise Error(f"_Popart.set cannot change {key}: use the method of poptorch.Options")
            if key == "enableExplicitIR":
                result.enableExplicitIR(value)
            elif key in _LISTS_OF_NUMBERS:
                _options.set_path(result, key, list(map(int, value)))
            elif key not in _WITHOUT_EFFECT.split() and (key not in owned or hasattr(result, key)):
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
