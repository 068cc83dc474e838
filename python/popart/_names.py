"""Reserved names: of derived tensors, of node attributes, and of a model's metadata."""

IPU, STAGE, PHASE = "__ipu_number", "__pipeline_stage", "__execution_phase"
FILE, LINE = "__file", "__line"
RECOMPUTE = "__recompute_output_in_backward_pass"
SCALING_FACTOR, SCALING_PHASE = "lossScaleUpdateFactor", "lossScaleHistogram_counter"
CHECKPOINT_KEY = "tremula.checkpoint"
# Each is followed by a tensor's name.
BROADCAST_KEY, GROUPS_KEY = "tremula.broadcast.1/", "tremula.groups.1/"

_AS_NAMED = "Accl Accl1 Accl2 Accl3 Accum AdamUpdater Gradient LambR1Sq LambR2Sq RemoteArg Restored"
_OPTIMIZER_VALUES = """
    AdamBeta1 AdamBeta2 AdamEps DampeningScaleFactor1 LearningRate LossScaling MaxWeightNorm
    ScaledLearningRate0 ScaledLearningRate1 ScaledMomentum1 ScaledWeightDecay1 Step WeightDecay
    WeightDecayScaleFactor0
"""
# `popart.reservedGradientPrefix()` gives PREFIXES["Gradient"], and so on.
PREFIXES = {
    **{name: f"{name}___" for name in [*_AS_NAMED.split(), "Stashed", "Step", "UpdatedVar"]},
    **{
        reach + name: f"{name[0].lower()}{name[1:]}___{reach.lower()}___"
        for name in _OPTIMIZER_VALUES.split()
        for reach in ("Default", "Specific")
    },
    "AcclFinalOut": "AcclOutOfAcclUpdate___",
    "AcclToReduce": "AcclIntoReduce___",
    "AcclToUpdate": "AcclIntoUpdate___",
    "AutomaticLossScale": "AutomaticLossScaleProxy___",
    "FinalReducedGrad": "FinalReducedGradient___",
    "LossScaling": "lossScaling_",
    "RandomSeed": "randomSeed___",
    "SeedModifier": "randomSeedModifier___",
}
