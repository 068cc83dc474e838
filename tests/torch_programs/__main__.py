"""Checks more seeds than the tests do: python -m torch_programs views 0 5000, in tests/."""

import argparse
import importlib
import sys
import traceback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["actions", "convolutions", "networks", "rows", "views"])
parser.add_argument("first", type=int)
parser.add_argument("count", type=int)
arguments = parser.parse_args()
check, failed = importlib.import_module(f"torch_programs.{arguments.kind}").check, []
for seed in range(arguments.first, arguments.first + arguments.count):
    try:
        check(seed)
    except Exception:
        failed.append(seed)
        traceback.print_exc(limit=-2)
print(f"{arguments.count - len(failed)} of {arguments.count} agree", *failed)
sys.exit(bool(failed))
