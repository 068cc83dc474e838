"""The settings of optimizers. docs/training.md has the formulas, which the core applies."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from popart._enums import (
    AdamMode,
    AdaptiveMode,
    DataType,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from popart._errors import popart_exception
from popart.tensorinfo import numpy_type
from tremula import _step
from tremula._ir import Tensor
from tremula._step import Method

Values = Mapping[str, tuple[float, bool]]
_CORE_NAMES = {
    "learningRate": "learning_rate",
    "weightDecay": "weight_decay",
    "velocityScaling": "velocity_scaling",
    "eps": "epsilon",
    "maxWeightNorm": "max_weight_norm",
}
_ADAM_METHODS = {
    AdamMode.Adam: Method.ADAM,
    AdamMode.AdamNoBias: Method.ADAM_NO_BIAS,
    AdamMode.AdaMax: Method.ADAMAX,
    AdamMode.Lamb: Method.LAMB,
    AdamMode.LambNoBias: Method.LAMB_NO_BIAS,
}
_ADAPTIVE_METHODS = {
    AdaptiveMode.AdaGrad: Method.ADAGRAD,
    AdaptiveMode.RMSProp: Method.RMSPROP,
    AdaptiveMode.CenteredRMSProp: Method.CENTERED_RMSPROP,
    AdaptiveMode.AdaDelta: Method.ADADELTA,
}
_POSITIVE = ("lossScaling", "velocityScaling")
_FRACTIONS = ("alpha", "beta1", "beta2")


class _Pair(NamedTuple):
    value: float = 0.0
    is_constant: bool = True


class OptimizerValue(_Pair):
    def val(self) -> float:
        return self.value

    def isConst(self) -> bool:
        return self.is_constant


@dataclass
class OptimizerValueMap:
    default: OptimizerValue

    def getDefault(self) -> OptimizerValue:
        return self.default


@dataclass
class ClipNormSettings:
    weightIds: Sequence[str]
    maxNorm: float
    _clips_all = False

    @staticmethod
    def clipWeights(weightIds: Sequence[str], maxNorm: float) -> ClipNormSettings:
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> ClipNormSettings:
        settings = ClipNormSettings([], maxNorm)
        settings._clips_all = True
        return settings


def _read(given: Values, keys: Mapping[str, str]) -> dict[str, OptimizerValue]:
    """`keys` maps each key that may be given to the hyperparameter that it sets."""
    values = {}
    for key, pair in given.items():
        if key not in keys:
            raise popart_exception(f"{key!r} is not one of the settings {', '.join(keys)}")
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise popart_exception(f"'{key}' must be a pair (value, is constant), not {pair!r}")
        name, value = keys[key], float(pair[0])
        if not 0 <= value <= (1 if name in _FRACTIONS else float("inf")):
            raise popart_exception(f"'{key}' is out of range: {value}")
        if value == 0 and (name in _POSITIVE or (name == "learningRate" and pair[1])):
            raise popart_exception(f"'{key}' cannot be a zero that is used at every step")
        values[name] = OptimizerValue(value, bool(pair[1]))
    return values


def _default_of(name: str) -> Any:
    return lambda self: OptimizerValueMap(self._defaults[name])


class Optimizer:
    _UNSET: ClassVar[dict[str, float]]

    def __init__(
        self,
        values: Values,
        method: Method,
        types: Sequence[DataType],
        clippings: Iterable[ClipNormSettings] = (),
        **flags: bool,
    ) -> None:
        keys = {f"default{name[0].upper()}{name[1:]}": name for name in self._UNSET}
        keys = {"nesterov" if key == "defaultNesterov" else key: keys[key] for key in keys}
        keys["lossScaling"] = "lossScaling"
        self._defaults = {name: OptimizerValue(value) for name, value in self._UNSET.items()}
        self._defaults |= _read(values, keys)
        self._loss_scale = self._defaults.pop("lossScaling", OptimizerValue(1.0))
        self._specific: dict[str, dict[str, OptimizerValue]] = {}
        self._method, self._flags, self._clippings = method, flags, list(clippings)
        self._types = [
            None if kind in (None, DataType.UNDEFINED) else numpy_type(kind) for kind in types
        ]

    def insertSpecific(self, weight: str, values: Values) -> None:
        if weight in self._specific:
            raise popart_exception(f"weight '{weight}' has settings of its own already")
        self._specific[weight] = _read(values, {name: name for name in self._UNSET})

    def getLossScalingVal(self) -> float:
        return self._loss_scale.value

    learningRates = _default_of("learningRate")
    weightDecays = _default_of("weightDecay")

    def _state_kind(self) -> str:
        """Optimizers of one kind give their state the same meaning."""
        has_moments = self._method in _ADAM_METHODS.values() and self._method != Method.ADAMAX
        return (Method.ADAM if has_moments else self._method).name.lower()

    def _fixed(self) -> dict[str, Any]:
        """What an optimizer that replaces this one must share with it."""
        scale = self._loss_scale
        fixed = {
            "method": (self._method, self._flags),
            "state types": self._types,
            "norm clipping": self._clippings,
            "weights with settings of their own": sorted(self._specific),
            "lossScaling, which is constant in one of them": scale.is_constant and scale,
        }
        for weight, own in {"": {}, **self._specific}.items():
            for name, value in (self._defaults | own).items():
                key = f"{name}{weight and f' of {weight!r}'}, which is constant in one of them"
                fixed[key] = value.is_constant and value
        return fixed

    def _for_core(
        self, weights: Mapping[str, Tensor], replica_groups: Mapping[str, tuple[int, ...]]
    ) -> _step.Optimizer:
        for name in (x for clipping in self._clippings for x in clipping.weightIds):
            if name not in weights:
                raise popart_exception(f"'{name}' is to be clipped, but is not a trained weight")
        members: dict[tuple[str, tuple[int, ...]], list[Tensor]] = {}
        for name, tensor in weights.items():
            key = name if name in self._specific else "", replica_groups.get(name, ())
            members.setdefault(key, []).append(tensor)
        groups = []
        for (name, replicas), tensors in members.items():
            own = self._defaults | self._specific.get(name, {})
            own = {_CORE_NAMES.get(key, key): value for key, value in own.items()}
            constant = {key for key, value in own.items() if value.is_constant}
            groups.append(_step.Group(tensors, {k: own[k].value for k in own}, constant, replicas))
        clippings = [
            _step.Clipping(x.maxNorm, [weights[name] for name in x.weightIds])
            for x in self._clippings
            if x.weightIds or x._clips_all
        ]
        return _step.Optimizer(
            self._method,
            groups,
            self._loss_scale.value,
            clippings,
            accumulator_type=self._types[0],
            state_types=self._types[1:],
            **self._flags,
        )


class SGD(Optimizer):
    _UNSET: ClassVar = {"learningRate": 0.1, "velocityScaling": 1.0} | dict.fromkeys(
        ("weightDecay", "momentum", "dampening", "nesterov"), 0.0
    )

    def __init__(
        self,
        pyd: Values,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: str = "sgd",
    ) -> None:
        combined = SGDAccumulatorAndMomentum(accumulatorAndMomentum).name == "Combined"
        types = [DataType.UNDEFINED] if combined else [accumType, accl1Type]
        super().__init__(pyd, Method.SGD, types, clip_norm_settings, combined_velocity=combined)

    momentums, dampenings = _default_of("momentum"), _default_of("dampening")
    velocityScalings, nesterov = _default_of("velocityScaling"), _default_of("nesterov")


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay}
        values["lossScaling"] = loss_scaling
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    _UNSET: ClassVar = {"learningRate": 0.1, "weightDecay": 0.0, "beta1": 0.9, "beta2": 0.999}
    _UNSET |= {"eps": 1e-6, "maxWeightNorm": 10.0}

    def __init__(
        self,
        values: Values,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "adam",
    ) -> None:
        super().__init__(
            values,
            _ADAM_METHODS[AdamMode(mode)],
            (accum_type, accl1_type, accl2_type),
            clip_norm_settings,
            l2_decay=WeightDecayMode(weight_decay_mode) == WeightDecayMode.L2Regularization,
            scaled_state=scaled_optimizer_state,
        )

    beta1s, beta2s = _default_of("beta1"), _default_of("beta2")
    epss, maxWeightNorms = _default_of("eps"), _default_of("maxWeightNorm")


class Adaptive(Optimizer):
    _UNSET: ClassVar = {"learningRate": 0.01, "weightDecay": 0.0, "alpha": 0.99, "momentum": 0.0}
    _UNSET |= {"eps": 1e-6}

    def __init__(
        self,
        values: Values,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "adaptive",
    ) -> None:
        super().__init__(
            values,
            _ADAPTIVE_METHODS[AdaptiveMode(mode)],
            (accum_type, accl1_type, accl2_type, accl3_type),
            l2_decay=WeightDecayMode(weight_decay_mode) == WeightDecayMode.L2Regularization,
            tensorflow_rmsprop=rmsprop_tf_variant,
        )

    alphas, momentums, epss = _default_of("alpha"), _default_of("momentum"), _default_of("eps")
