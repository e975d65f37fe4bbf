"""The package's names load at first use, whichever comes first."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import nnkit as nn

# Forgetting the package, and importing it again, is much faster than starting Python again.
AFRESH = """
import importlib, sys
def afresh(name="nnkit"):
    for loaded in [x for x in sys.modules if x.partition(".")[0] == "nnkit"]:
        del sys.modules[loaded]
    return importlib.import_module(name)
"""


def run(program):
    command = [sys.executable, "-W", "error", "-c", AFRESH + program]
    return subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1]).split()


def test_importing_the_package_imports_none_of_its_parts():
    loaded = "x for x, y in sys.modules.items() if x.startswith('nnkit') and y.__spec__"
    assert run(f"afresh(); print(*sorted({loaded}))") == [
        "nnkit",
        "nnkit.interrupts",
        "nnkit.launcher",
        "nnkit.pickles",
    ]


def test_each_part_imports_first():
    parts = [f"nnkit.{part.name}" for part in pkgutil.iter_modules(nn.__path__)]
    assert len(run(f"for part in {parts}: print(afresh(part).__name__)")) == len(parts)


def test_a_name_works_as_the_first():
    uses = {
        "exp(0.0).item()": "1.0",
        "functional.relu(-1.0).item()": "0.0",
        "random.normal((2,)).size": "2",
        "init.Normal.__name__": "Normal",
        "Linear(2, 3).build().num_parameters()": "9",
        "checkpoint.diff.__name__": "diff",
    }
    assert run("".join(f"print(afresh().{use})\n" for use in uses)) == list(uses.values())


def test_a_name_may_first_be_used_inside_a_compiled_function():
    program = """
nn = afresh()
names = [name for name in nn.__all__ if name != "get_num_threads"]  # which is impure, so refused
double = nn.compile(lambda x: [getattr(nn, name) for name in names] and x * 2)
print(double(nn.tensor(1)).item(), double(nn.tensor(2)).item(), double.traces)
"""
    assert run(program) == ["2", "4", "1"]


def test_threads_may_use_their_first_names_at_once():
    program = """
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
names = "Linear functional load exp optim compile Tensor save".split()
for _ in range(5):
    print(len(list(ThreadPoolExecutor(8).map(afresh().__getattr__, names))))
"""
    assert run(program) == ["8"] * 5


@pytest.mark.parametrize("package", [nn, nn.checkpoint])
def test_every_listed_name_is_there_and_no_other(package):
    exec(f"from {package.__name__} import *", found := {})
    assert sorted(found.keys() - {"__builtins__"}) == dir(package)
    assert {"Linear", "train", "init"} <= found.keys() or {"open", "diff"} <= found.keys()
    with pytest.raises(AttributeError, match="Linaer"):
        package.Linaer  # noqa: B018
