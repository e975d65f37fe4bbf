"""The examples and the manual's code do what they say. CONTRIBUTING.md explains the blocks."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from textwrap import dedent

import pytest

import nnkit as nn

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOT_RUN = re.findall(
    r"^\| `(.+?)` \|",
    (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("| Code that contains |")[2],
    re.M,
)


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


def code_in(page):
    """Pairs of a language and its code: a whole block of Python, or one command of the shell."""
    blocks = re.findall(r"^ *```(.*?)\n(.*?)^ *```", page.read_text("utf-8"), re.M | re.S)
    return [
        (language, code)
        for language, block in blocks
        for code in (re.findall(r"(?:.*\\\n)*.+", block) if language == "sh" else [dedent(block)])
    ]


def program_of(page, complete=True):
    return "\n".join(
        f"__import__('subprocess').run(['bash', '-ec', {code!r}], check=True)"
        if language == "sh"
        else code
        for language, code in code_in(page)
        if language == "python"
        or (complete and language != "text" and not any(text in code for text in NOT_RUN))
    )


def write_checkpoints(folder):
    def layers(seed):
        return nn.visitors.build({"dense": nn.Linear(64, 64), "norm": nn.LayerNorm(64)}, seed)

    nn.save(layers(0), f"{folder}/model/")
    nn.save({"module": layers(0)}, folder / "pytorch_model.bin")
    nn.save(layers(1), folder / "a.safetensors")
    nn.save(layers(2), folder / "b.safetensors")
    (folder / "run").mkdir()
    for step in (100, 200):
        model = layers(step)
        run = {"model": model, "optimizer": nn.optim.Adam(model)}
        nn.save(run, folder / "run" / f"step-{step}.safetensors")


def write_training(folder):
    _, fit = code_in(ROOT / "docs" / "training.md")[0]
    (folder / "train.py").write_text(fit, "utf-8")


READERS_FILES = {"command.md": write_checkpoints, "parallel.md": write_training}


@pytest.mark.parametrize("page", [x for x in PAGES if program_of(x)], ids=lambda x: x.name)
def test_pages(page, tmp_path, pytestconfig):
    program = program_of(page, pytestconfig.getoption("complete"))
    if write := READERS_FILES.get(page.name):
        write(tmp_path)
    (tmp_path / "page.py").write_text(program, "utf-8")
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = [sys.executable, "-W", "error", "page.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": places}, check=True)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_every_block_has_a_known_language_and_parses(page):
    for language, code in code_in(page):
        assert language in ("python", "py", "sh", "text"), code
        if language == "sh":
            subprocess.run(["bash", "-n", "-c", code], check=True)
        elif language != "text":
            compile(code, page.name, "exec")


def test_each_reason_not_to_run_is_needed():
    code = [code for page in PAGES for language, code in code_in(page) if language in ("py", "sh")]
    assert NOT_RUN
    assert [text for text in NOT_RUN if not any(text in each for each in code)] == []
