"""The registry and the command line."""

import io
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import lens_binding as lb
import tiny
from lens_binding import registry
from lens_binding.cli import main

PLUGIN = '''
from dataclasses import dataclass
import lens_binding as lb

@dataclass(frozen=True)
class Depth(lb.Study):
    """Count the layers."""
    extra: int = 0
    presets = {"full": {"extra": 10}}

    def run(self, lens):
        return lb.Result(metrics={"depth": lens.shape.n_layers + self.extra})
'''


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """An outsider's package with a study that works, one that crashes, and one that is gone."""
    (tmp_path / "outsider.py").write_text(PLUGIN)
    (tmp_path / "crashing.py").write_text("raise RuntimeError('no luck')")
    info = tmp_path / "outsider-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: outsider\nVersion: 1")
    entries = ["depth = outsider:Depth", "crashing = crashing:Study", "gone = absent:Study"]
    (info / "entry_points.txt").write_text("\n".join(["[lens_binding.studies]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return main(["run", *map(str, arguments), "--quiet"])


def test_listing_imports_no_study_and_no_torch(plugins):
    program = (
        "import sys; from lens_binding.cli import main; main(['list']); "
        "print({'torch', 'outsider', 'lens_circuits'} & set(sys.modules))"
    )
    listed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "Count the layers." in listed
    assert "Find the attention heads" in listed
    assert "(broken: no package named absent)" in listed
    assert listed.endswith("set()\n")


def test_a_broken_plugin_breaks_only_itself(plugins, lens):
    with pytest.raises(lb.LensError, match="'crashing'.*no luck"):
        lens.run("crashing")
    result = lens.run("depth", extra=1, seed=4)
    assert (result.study, result.metrics["depth"]) == ("depth", 4)
    assert result.params == {"seed": 4, "extra": 1}
    assert result.provenance.keys() >= {
        "revision",
        "weight_processing",
        "dtype",
        "seed",
        "versions",
    }


def test_the_decorator(lens, monkeypatch):
    monkeypatch.setattr(registry, "_decorated", {})

    @lb.register("width")
    @dataclass(frozen=True)
    class Width(lb.Study):
        """Measure the residual stream."""

        def run(self, lens):
            return lb.Result(metrics={"width": lens.shape.d_model})

    assert lb.studies()["width"] == "Measure the residual stream."
    assert lens.run("width").metrics == lens.run(Width()).metrics == {"width": tiny.WIDTH}
    with pytest.raises(lb.LensError, match="already"):
        lb.register("circuits")(Width)
    with pytest.raises(lb.LensError, match="Unknown parameter 'size'"):
        lens.run("width", size=1)


@pytest.mark.parametrize(
    ("flags", "depth"),
    [([], 3), (["--preset", "full"], 13), (["--preset", "full", "--extra", 2], 5)],
)
def test_run_saves_and_prints_the_report(plugins, capsys, flags, depth):
    assert run("depth", "--model", tiny.folder("gpt2"), *flags) == 0
    report = Path(capsys.readouterr().out.rpartition("Report: ")[2].strip())
    assert lb.load(report.parent).metrics["depth"] == depth


def test_a_console_without_unicode(plugins, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("depth", "--model", tiny.folder("gpt2"), "--out", "résumé") == 0


def test_an_occupied_folder_is_refused_before_the_model_loads(plugins, capsys):
    assert run("depth", "--model", tiny.folder("gpt2"), "--out", "kept") == 0
    assert run("depth", "--model", "./nowhere", "--out", "kept") == 2
    assert "holds a run already" in capsys.readouterr().err


def test_help_shows_the_studys_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        run("circuits", "--help")
    shown = capsys.readouterr().out
    assert all(flag in shown for flag in ("--model", "--task", "--data FILE", "--seed"))


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        (["circuit"], None, "Unknown study 'circuit'."),
        (["circuits", "--preset", "huge"], None, "Unknown preset 'huge'"),
        (["circuits", "--n", "0"], None, "n is 0"),
        (["circuits", "--model", "./nowhere"], None, "no config.json"),
        (["circuits"], "clean,corrupt,answer\na,b,c", "no column 'foil'"),
        (["circuits"], "clean,corrupt,answer,foil\na,b,c,d\na,b c,c,d", "line 3 of pairs.csv"),
        (["circuits"], f"clean,corrupt,answer,foil\na,b,c,d\n{'a ' * 99},b,c,d", "context of 64"),
    ],
)
def test_bad_input_gets_one_line(plugins, capsys, arguments, rows, message):
    if rows:
        Path("pairs.csv").write_text(rows)
        arguments = [*arguments, "--data", "pairs.csv", "--model", tiny.folder("gpt2")]
    capsys.readouterr()
    assert run(*arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not Path("runs").exists()
