import re
from pathlib import Path


def test_the_guide_runs_from_top_to_bottom(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/popart.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert (tmp_path / "checkpoint.onnx").exists()
