"""PopART's names for ops of the core's table, where the two differ."""

from tremula._ir import Op, op_types

_TYPES = {
    "AddInplace": "AddLhsInplace",
    "AssignInplace": "CopyVarUpdate",
    "NllWithSoftmaxGradient": "NlllWithSoftmaxGradDirect",
    "Repeat": "Loop",
    "ScaledAddInplace": "ScaledAddLhsInplace",
    "ScatterElements": "Scatter",
} | {
    f"{name}Inplace": name
    for name in ("Accumulate", "AccumulatorScale", "AdamVarUpdate", "SparseAccumulate")
}
_CLASSES = {
    "BatchNormalization": "BatchNormOp",
    "GroupNormalization": "GroupNormOp",
    "IsInf": "IsInf",
    "IsNaN": "IsNaN",
    "Neg": "NegateOp",
    "OneHot": "OnehotOp",
    "Sub": "SubtractOp",
}


def type_of(op: Op) -> str:
    name = op.type
    if name == "Mod" and op.attrs.get("fmod") == (1,):
        name = "Fmod"
    elif name == "Gelu" and op.attrs.get("approximate") != ("tanh",):
        name = "GeluErf"
    name += "Inplace" * op.in_place
    return _TYPES.get(name, name)


def class_name(op_type: str) -> str:
    return _CLASSES.get(op_type, f"{op_type}Op")


def all_types() -> set[str]:
    derived = "Fmod", "GeluErf", "IpuCopy", "IoTileCopy"
    names = (name + end for name in (*op_types(), *derived) for end in ("", "Inplace"))
    return {_TYPES.get(name, name) for name in names}
