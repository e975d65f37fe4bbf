"""The examples, and every block of Python in the manual, do what they say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_digits(tmp_path):
    command = [sys.executable, ROOT / "examples" / "digits.py", "--folder", tmp_path]
    output = subprocess.check_output(command, text=True)
    rows = re.findall(r"^(\w+): ([\d.]+)% .* ([\d,]+) bytes", output, re.MULTILINE)
    assert [dtype for dtype, _, _ in rows] == ["float32", "bfloat16"]
    assert all(float(accuracy) >= 97 for _, accuracy, _ in rows)
    full, small = (int(size.replace(",", "")) for _, _, size in rows)
    assert small / full == pytest.approx(0.5, abs=0.01)


def test_custom_visitor():
    command = [sys.executable, ROOT / "examples" / "custom_visitor.py"]
    output = subprocess.check_output(command, text=True)
    rows = re.findall(r"^layers\.(\S+): 0% zeros before, (\d+)% after", output, re.MULTILINE)
    assert rows == [
        ("0.weight", "75"),
        ("0.bias", "0"),
        ("1.weight", "75"),
        ("1.bias", "0"),
        ("2.bias", "0"),
    ]
    assert "tied to layers.2.weight" in output


def python_in(page):
    return "".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda x: x.name)
def test_pages(page, tmp_path):
    subprocess.run([sys.executable, "-W", "error", "-c", python_in(page)], cwd=tmp_path, check=True)
