import numpy as np

from harness import random
from ops.operands import ints, whole
from ops.table import Case, Known

X, EMPTY, IMAGE = random(2, 3, 4), random(2, 0, 3), random(2, 8, 4, 6)
FAR = np.iinfo(np.int64).max


def padded(mode, *pads):
    """NumPy's pad, after cropping by the negative amounts."""
    pairs = list(zip(pads[:3], pads[3:], strict=True))
    kept = tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs)
    return Case(
        "Pad",
        [X, ints(*pads)],
        {"mode": mode},
        lambda x, _: np.pad(x[kept], np.maximum(pairs, 0), mode),
    )


def range_case(dtype, *limits):
    return Case("Range", [Known(x, dtype) for x in limits])


CASES = [
    *(Case("Reshape", [X, ints(*shape)]) for shape in [(4, -1), (0, 2, -1), (24,)]),
    Case("Reshape", [EMPTY, ints(0, 5)], {"allowzero": 1}),
    Case("Reshape", [random(1, 1), ints()]),
    *(Case("Flatten", [X], {"axis": axis}) for axis in (0, 1, -1, 3)),
    Case("Squeeze", [random(1, 3, 1)]),
    Case("Squeeze", [random(1, 3, 1), ints(-1)]),
    Case("Unsqueeze", [X, ints(-1, 1)], {}, lambda x, _: x[:, None, :, :, None]),
    *(Case("Transpose", [x]) for x in (X, EMPTY, X > 0)),
    Case("Transpose", [X], {"perm": [1, 2, 0]}),
    Case("Expand", [random(3, 1), ints(2, 1, 4)]),
    *(Case("Tile", [X, ints(*repeats)]) for repeats in [(2, 1, 3), (1, 0, 1)]),
    Case("Slice", [X, ints(1, -2), ints(FAR, 3)]),
    Case("Slice", [X, ints(FAR, 0), ints(-FAR - 1, 9), ints(-1, 1), ints(-3, 2)]),
    Case("Slice", [X, ints(-1), ints(-FAR), ints(2), ints(-FAR - 1)], {}, lambda x, *_: x[..., 3:]),
    Case("Slice", [X, ints(2), ints(1), ints(1)]),
    Case("Slice", [EMPTY, ints(-1), ints(-FAR), ints(1), ints(-1)]),
    Case("Subsample", [X], {"strides": [1, 2, 3]}, lambda x: x[:, ::2, ::3]),
    Case("Reverse", [X], {"dimensions": [0, -1]}, lambda x: x[::-1, :, ::-1]),
    Case("Reverse", [EMPTY], {"dimensions": [1]}, lambda x: x),
    Case("Split", [X, ints(1, 0, 3)], {"axis": -1}, outputs=3),
    Case("Split", [random(7, 2)], {"num_outputs": 3}, outputs=3),
    Case("Split", [random(20)], {}, lambda x: np.split(x, 10), outputs=10),
    Case("Concat", [X, random(2, 0, 4), random(2, 1, 4)], {"axis": -2}),
    *(
        Case(op, [IMAGE], {"blocksize": 2, "mode": mode})
        for op in ("DepthToSpace", "SpaceToDepth")
        for mode in ("DCR", "CRD")
    ),
    *(Case("Shape", [X], attrs) for attrs in [{}, {"start": -2}, {"start": 1, "end": 9}]),
    Case("Size", [X]),
    Case("Init", [], {"shape": [2, 3], "dtype": 6}, lambda: np.zeros((2, 3), np.int32)),
    Case("ConstantOfShape", [ints(2, 3)]),
    Case("ConstantOfShape", [ints(2), ints(FAR)], {}, lambda *_: np.full(2, FAR)),
    range_case(np.int32, 10, 3, -3),
    range_case(np.int64, 2**60, 2**60 + 3, 1),
    range_case(np.int64, 5, 1, 1),
    range_case(np.float32, 1, 2.1, 0.25),
    Case("EyeLike", [random(3, 4)], {"k": 1, "dtype": 6}),
    Case("EyeLike", [random(4, 3)], {"k": -2}),
    Case("Trilu", [X]),
    Case("Trilu", [X, np.array(-1)], {"upper": 0}),
    *(
        padded(mode, *pads)
        for mode in ("constant", "reflect", "edge", "wrap")
        for pads in [(0, 2, 1, 1, 0, 3), (5, 0, 9, 0, 7, 4), (0, -2, 2, 0, 2, -1)]
    ),
    Case("Pad", [X, ints(1, 2), np.array(1.5, np.float32), ints(-1)]),
    Case("Pad", [whole(0, 2), ints(1, 0, 1, 0), Known(7, np.int32)]),
    Case("CenterCropPad", [X, ints(5, 2, 1)]),
    Case("CenterCropPad", [X, ints(7)], {"axes": [-1]}),
    Case("Identity", [X]),
    Case("Checkpoint", [X, IMAGE], {}, lambda *operands: operands, 2),
    Case("Detach", [X], {}, lambda x: x, no_gradient="it stops the gradient"),
    Case("Assign", [X, whole(4)], {}, lambda x, y: np.broadcast_to(y, x.shape).astype(x.dtype)),
    Case(
        "AsStrided",
        [X],
        {"shape": [3, 2], "strides": [1, 2], "offset": 5},
        lambda x: x.ravel()[[[5, 7], [6, 8], [7, 9]]],
    ),
    Case(
        "PutStrided",
        [random(5), random(2)],
        {"shape": [2], "strides": [2], "offset": 1},
        lambda x, y: np.array([x[0], y[0], x[2], y[1], x[4]]),
    ),
]
