from harness import random
from ops.table import Case

CASES = [
    *(Case(op, [random(3, 1, 5), random(4, 1, low=0.5)]) for op in ("Add", "Sub", "Mul", "Div")),
    *(Case(op, [random(3, 21)]) for op in ("Exp", "Relu")),
]
