import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def snippets(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if snippets(name)])
def test_a_page_runs_from_top_to_bottom(name, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(snippets(name)))
    ended = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if section:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_guide_to_nans_shows_what_its_example_prints():
    command = [sys.executable, "examples/find_nan.py"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    report = printed.rpartition("loss")[2].partition("\n")[2].replace(f"{ROOT}/", "")
    assert "loss nan" in printed and "gradient of Sqrt" in report and "division by zero" in report
    assert report.partition("; operands")[0] in PAGES["debugging.md"].read_text()
