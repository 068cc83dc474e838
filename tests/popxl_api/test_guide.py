import re
from pathlib import Path


def test_the_guide_runs_from_top_to_bottom():
    page = (Path(__file__).parents[2] / "docs/popxl.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["session"].ir.replication_factor == 4
