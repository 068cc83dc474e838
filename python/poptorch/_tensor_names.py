"""PopART's names for the tensors of a step, by which programs anchor them and save state."""

import collections

from tremula import _ir
from tremula._step import Method, Role
from tremula.torch.capture import Capture

_STATE = {Role.STATE1: "Accl1", Role.STATE2: "Accl2", Role.STATE3: "Accl3", Role.STEP_COUNT: "Step"}
GLOBAL_STATE = {
    Role.LOSS_SCALE_FACTOR: "lossScaleUpdateFactor",
    Role.LOSS_SCALE_PHASE: "lossScaleHistogram_counter",
}
Names = dict[str, tuple[_ir.Tensor | None, Role]]


def state_prefixes(method: Method) -> dict[Role, str]:
    return {Role.STATE1: "Accl"} if method == Method.SGD else _STATE


def tensor_names(capture: Capture, trained: list[str], method: Method | None) -> Names:
    """An op's results are "scope/Type:0" and so on; "/1", "/2" follow if that is taken."""
    values = {f"input/{i}" if i else "input": x for i, x in enumerate(capture.inputs)}
    values |= capture.variables
    uses = collections.Counter[str]()
    for op in capture.module.main.ops:
        for index, result in enumerate(op.outputs):
            name = f"{op.origin.name or op.type}:{index}"
            values[f"{name}/{uses[name]}" if uses[name] else name] = result
            uses[name] += 1
    names: Names = {name: (x, Role.VALUE) for name, x in values.items()}
    if method is None:
        return names
    floats = {name: x for name, x in values.items() if x.dtype.kind not in "biu"}
    names |= {f"Gradient___{name}": (x, Role.GRADIENT) for name, x in floats.items()}
    roles = {Role.UPDATED: "UpdatedVar", Role.ACCUMULATOR: "Accum"} | state_prefixes(method)
    for role, prefix in roles.items():
        names |= {f"{prefix}___{name}": (values[name], role) for name in trained}
    names |= {name: (None, role) for role, name in GLOBAL_STATE.items()}
    return names | {"finalLossScale": (None, Role.LOSS_SCALE)}
