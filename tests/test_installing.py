"""The project works outside its checkout: from a wheel, and as a tutorial installs it on Colab."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import lens_binding as lb
import tiny

ROOT = Path(__file__).parents[1]
REPOSITORY = re.search(r"^REPOSITORY = (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]

pytestmark = pytest.mark.skipif(tiny.HAS_HOOKED, reason="once is enough")


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def first_cell(notebook):
    return "".join(json.loads(notebook.read_text())["cells"][0]["source"])


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".?*", "runs"), dirs_exist_ok=True)
    shutil.copy(ROOT / ".gitignore", folder)
    run(folder, "git", "init")
    run(folder, "git", "add", ".")
    run(folder, "git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All")
    return folder


@pytest.fixture
def environment(tmp_path):
    """Like Colab's: torch and the other libraries are there, and the project is not."""
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", "env")
    [own] = tmp_path.glob("env/lib/*/site-packages")
    (tmp_path / "libraries").mkdir()
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if "lens_binding" not in library.name:
            (tmp_path / "libraries" / library.name).symlink_to(library)
    (own / "libraries.pth").write_text(str(tmp_path / "libraries"))
    return tmp_path / "env"


def assert_it_works(environment):
    def command(*arguments):
        return run(environment, environment / "bin/lens-binding", *arguments)

    added = [path.name for path in environment.glob("lib/*/site-packages/*.dist-info")]
    assert [name.partition("-")[0] for name in added] == ["lens_binding"]
    command("run", "circuits", "--n", "4", "--screen", "10", "--draws", "1", "--out", "demo")
    assert lb.load(environment / "demo").metrics["ioi_top10_in_circuit"] >= 7
    command("run", "othello", "--preset", "tiny", "--out", "othello")
    assert lb.load(environment / "othello").metrics["legal_move_rate"] > 0.95
    assert "Wrote" in command("new", "mine")


@pytest.mark.hub
def test_from_a_wheel(repository, environment):
    run(environment, sys.executable, "-m", "pip", "wheel", "--no-deps", repository)
    [wheel] = environment.glob("*.whl")
    run(environment, environment / "bin/python", "-m", "pip", "install", wheel)
    assert_it_works(environment)

    [installed] = environment.glob("lib/*/site-packages")
    sources = run(repository, "git", "ls-files", "lens_binding", "plugins").splitlines()
    assert not [f for f in sources if not (installed / f.removeprefix("plugins/")).exists()]


@pytest.mark.hub
def test_from_git_by_a_tutorials_first_cell(repository, environment):
    run(repository, "make", "address", f"REPOSITORY=file://localhost{repository}")
    (environment / "cell.ipy").write_text(first_cell(repository / "tutorials/quick-start.ipynb"))
    run(environment, environment / "bin/python", "-m", "IPython", "cell.ipy")
    assert_it_works(environment)


def test_the_tutorials_all_install_alike_from_the_makefiles_address():
    [cell] = {first_cell(path).replace("[hooked]", "") for path in ROOT.glob("tutorials/*.ipynb")}
    assert f'REPOSITORY = "{REPOSITORY}"' in cell
