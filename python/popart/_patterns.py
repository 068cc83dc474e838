"""PopART's graph rewrites, by name. Only InPlace has an effect: it lets results reuse buffers."""

from collections.abc import Iterable
from typing import Self

from popart._enums import PatternsLevel
from popart._errors import popart_exception

_MINIMAL = """
    AbsGradOp Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad ConvFlipWeightsGradOp ConvTranspose
    CosGradOp CoshOp DecomposeBinaryConstScalar DepthToSpaceOpPattern DivArg0GradOp DivArg1GradOp
    ExpGradOp Expm1GradOp FmodArg0GradOp GemmDecomposition LSTMOp Log1pGradOp LogGradOp LoopScanOut
    MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp NegativeOneScale OpToIdentity OpToReshape
    PackedDataBlock PowArg0GradOp PowArg1GradOp RandomNormalLikeOpPattern RandomUniformLikeOpPattern
    ReciprocalGradOp ScanToLoop SequenceExpander SinGradOp SpaceToDepthOpPattern SplitGradOpToConcat
    SplitOp SqrtGradOp SubtractArg1GradOp TanToSinOverCos UpsampleToResize ZerosLikeOpPattern
"""
_DEFAULT = f"""{_MINIMAL}
    ConvFlipWeightsDoubleFlip ExpandCast InPlace InitAccumulate NlllWithSoftMaxGradDirect
    NlllWithSoftmaxGradDirect PadSum PostNRepl PreUniRepl Slice2SliceSubsample SoftMaxGradDirect
    SoftmaxGradDirect SumToAdd ViewSimplifyPattern
"""
_ALL = f"""{_DEFAULT}
    AdamDecompose AdaptiveDecompose LambSerialisedWeight RemoveUnnecessaryLossGradCast SGD0Decompose
    SGD1Decompose SGD2Decompose SlicePattern SplitGather TiedGather TiedGatherAccumulate
    UpdateInplacePrioritiesForIpu
"""
_LEVELS = {
    level: frozenset(names.split())
    for level, names in zip(PatternsLevel, ("", _MINIMAL, _DEFAULT, _ALL), strict=True)
}


class Patterns:
    """Takes a level or a list of names. Each pattern is also an attribute."""

    _enabled: set[str]

    def __init__(
        self,
        level: PatternsLevel | Iterable[str] = PatternsLevel.Default,
        patterns: Iterable[str] | None = None,
    ) -> None:
        chosen = level if patterns is None else patterns
        vars(self)["_enabled"] = set()
        for name in _LEVELS[chosen] if isinstance(chosen, PatternsLevel) else chosen:
            self.enablePattern(name, True)

    def isPatternEnabled(self, name: str) -> bool:
        if name not in _LEVELS[PatternsLevel.All]:
            raise popart_exception(f"there is no pattern called '{name}'")
        return name in self._enabled

    def enablePattern(self, name: str, enable: bool) -> Self:
        if self.isPatternEnabled(name) != bool(enable):
            self._enabled.symmetric_difference_update({name})
        return self

    def enableRuntimeAsserts(self, enable: bool) -> Self:
        """No op needs a pattern here, so there is nothing to assert."""
        return self

    def __getattr__(self, name: str) -> bool:
        if name not in _LEVELS[PatternsLevel.All]:
            raise AttributeError(f"Patterns has no attribute '{name}'")
        return self.isPatternEnabled(name)

    def __setattr__(self, name: str, enable: bool) -> None:
        getattr(self, name)
        self.enablePattern(name, enable)

    def __repr__(self) -> str:
        return " ".join(sorted(self._enabled))
