"""Checks any number of random graphs: `cd tests && python -m random_graphs 20000`."""

import argparse
import sys
from collections import Counter

from tqdm import tqdm

from random_graphs import resizing
from random_graphs.check import check

parser = argparse.ArgumentParser(prog="random_graphs", description=__doc__)
parser.add_argument("count", type=int)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--batch", type=int, default=25, help="graphs in each compiled program")
parser.add_argument("--device", default="cpu", help="the back end beside the reference one")
parser.add_argument("--all-passes", action="store_true", help="leave out each pass in turn")
parser.add_argument("--shrink", action="store_true", help="cut each failing graph down")
parser.add_argument("--sizes", action="store_true", help="run each graph at several sizes")
options = parser.parse_args()

seeds, failures = range(options.first, options.first + options.count), 0
tally = Counter()
for start in tqdm(range(0, len(seeds), options.batch), unit="batch", mininterval=1):
    batch = seeds[start : start + options.batch]
    if options.sizes:
        reports = resizing.check(batch, options.device, tally)
    else:
        reports = check(batch, options.device, options.all_passes, options.shrink)
    for report in reports:
        failures += 1
        print(report, flush=True)
print(f"{failures} of {len(seeds)} graphs failed")
if tally:
    print(f"{tally['compiled']} of {tally['runs']} runs needed a variant")
sys.exit(failures > 0)
