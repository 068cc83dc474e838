import numpy as np

from harness import random
from ops.table import Case, Known

MEL = [Known(6), Known(32), Known(8000), Known(50, np.float32), Known(4000, np.float32)]

CASES = [
    Case("DFT", [random(2, 7, 1)], atol=1e-5),
    Case("DFT", [random(1, 6, 2, 1), Known(8), Known(1)], {"onesided": 1}, atol=1e-5),
    Case("DFT", [random(2, 6, 2), Known(5)], {"inverse": 1}),
    Case("DFT", [random(1, 72, 2)], atol=1e-4),
    Case("DFT", [random(2, 4, 2)], {"inverse": 1, "onesided": 1}),
    Case("DFT", [random(2, 4, 2), Known(7)], {"inverse": 1, "onesided": 1}),
    Case("STFT", [random(2, 14, 1), Known(3), random(6)], atol=1e-5),
    Case("STFT", [random(1, 9, 2), Known(2), None, Known(4)], {"onesided": 0}, atol=1e-5),
    *(
        Case(op, [Known(9)], {"periodic": periodic})
        for op in ("HannWindow", "HammingWindow", "BlackmanWindow")
        for periodic in (0, 1)
    ),
    Case("MelWeightMatrix", MEL),
]
