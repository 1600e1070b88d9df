"""The activation store saves passes, and never changes a result."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from torch.testing import assert_close

import lens_binding as lb
import tiny
from lens_binding.cli import main
from lens_binding.engine import capture
from lens_binding.model.fingerprint import weights_digest
from lens_binding.model.loading import adapt

PROMPTS = [np.random.default_rng(n).integers(2, 200, 5 + n % 7).tolist() for n in range(40)]
SITES = [lb.residual(0), lb.Site("z", 1, heads=[0, 2]), lb.residual(2)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("LENS_BINDING_STORE_GB")
    monkeypatch.setenv("LENS_BINDING_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def model(kind):
    return tiny.model("gpt2", kind)


def shards(folder):
    return sorted(folder.glob("*/*"))


@contextmanager
def rows_run():
    """The prompts that captures put through the model. A hook would switch the store off."""
    with patch.object(capture, "pad", wraps=capture.pad) as spy:
        yield (rows := [])
    rows += [list(ids) for call in spy.call_args_list for ids in call.args[0]]


def checked(model, prompts=PROMPTS, sites=SITES, at=None, **options):
    """How many prompts a new lens runs. What it returns must be what one with no store does."""
    lens = lb.attach(model, batch_size=8, progress=False)
    lens.provenance()
    with rows_run() as rows:
        found = lens.capture(prompts, sites, at, **options)
    expected = lb.attach(model, store=False, progress=False).capture(prompts, sites, at, **options)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return len(rows)


def test_nothing_is_computed_twice(architecture, kind):
    assert checked(tiny.model(architecture, kind), PROMPTS[:30]) == 30
    model = tiny.model(architecture, kind)
    assert checked(model, PROMPTS[25:5:-1] * 2, SITES[::-2]) == 0
    assert checked(model) == 10
    assert checked(model, at=lb.Last()) == 40
    assert checked(model, sites=lb.Site("z", 1, heads=[0, 1])) == 40


@pytest.mark.parametrize(
    "sites",
    [
        [lb.Site("attn_scores", 1), lb.Site("pattern", 2, heads=1)],
        [lb.Recipe(SITES[0], lb.Last()), lb.Recipe(SITES[0], lb.At([2, 0]))],
        lb.Recipe(SITES[0], lb.Each([lb.At([1] * (n % 3)) for n in range(40)])),
    ],
    ids=["attention", "two choices", "empty choices"],
)
def test_every_layout_comes_back(model, sites):
    assert [checked(model, sites=sites) for _ in range(2)] == [40, 0]


def test_a_second_study_on_the_same_stimuli_runs_no_pass():
    lens = lb.attach(lb.tiny_lens().model, progress=False)
    first = lens.run("cells", preset="tiny")
    with rows_run() as rows:
        lens.run("cells.trilinear", preset="tiny")
        assert lens.run("cells", preset="tiny").metrics == first.metrics
    assert not rows


def behind_autograds_back(model):
    model.blocks[0].attn.W_O.data[1, 2, 3] += 1


def two_rows_swapped(model):
    model.W_E.data[[5, 6]] = model.W_E.data[[6, 5]]


def a_setting(model):
    for module in adapt(model).modules:
        if hasattr(module, "eps"):
            module.eps = 0.5


@pytest.mark.parametrize(
    "change", [behind_autograds_back, two_rows_swapped, a_setting, lambda m: m.to(torch.float64)]
)
def test_a_changed_model_hits_nothing(model, change):
    checked(model)
    change(model)
    assert checked(model) == 40


def test_edits_hit_nothing_and_leave_nothing_stale(model):
    checked(model)
    lens = lb.attach(model)
    with lens.weights.edited(lb.WeightEdit([(("o", 0), -2 * lens.weights["o", 0])])):
        assert checked(model) == 40
    with lens.untrained():
        assert checked(model) == 40
    assert checked(model, under=lb.Recipe(lb.Site("z", 0), edit=lb.Zero())) == 40
    assert checked(model) == 0


def test_the_users_code_switches_it_off(model, folder):
    checked(model)
    stored, mlp = shards(folder), model.blocks[0].mlp
    with model.hooks([("blocks.0.attn.hook_z", lambda z, hook: 0 * z)]):
        assert checked(model) == 40
    with mlp.register_forward_hook(lambda module, args, output: 0 * output):
        assert checked(model) == 40
    with patch.object(getattr(mlp, "original_component", mlp), "forward", lambda x, **_: 0 * x):
        assert checked(model) == 40
    assert shards(folder) == stored


@pytest.mark.slow
def test_a_patched_library_hits_nothing(model):
    checked(model)
    softmax = torch.nn.functional.softmax
    with patch.object(torch.nn.functional, "softmax", lambda x, **own: softmax(2 * x, **own)):
        assert checked(model) == 40


def test_any_one_weight_changes_the_digest(model):
    model.blocks[0].register_parameter("large", large := torch.nn.Parameter(torch.randn(300, 333)))
    adapter, rng = adapt(model), np.random.default_rng(0)
    digests = [weights_digest(adapter)]
    for index in [0, -1, *rng.integers(large.numel(), size=20)]:
        large.data.view(-1)[index] *= -1
        digests.append(weights_digest(adapter))
    for changed in (-large.data, large.data.roll(1, 0), large.data.roll(2, 1)):
        large.data.copy_(changed)
        digests.append(weights_digest(adapter))
    assert len(set(digests)) == len(digests)


@pytest.mark.slow
def test_a_damaged_shard_is_computed_again(model, folder):
    batch = [ids for ids in PROMPTS if len(ids) > 8][:8]
    checked(model, batch)
    [whole] = [path.read_bytes() for path in shards(folder)]
    header = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(0, header, 23), header + 5, len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in (b"", whole[:100], whole[:-1], whole.replace(b"F32", b"I32"), *flipped):
        path, *others = shards(folder)
        list(map(Path.unlink, others))
        path.write_bytes(damaged)
        assert checked(model, batch) == 8
    assert checked(model, batch) == 0


def test_a_full_disk_costs_nothing_but_time(model, folder):
    def half_written(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with patch.object(Path, "write_bytes", half_written):
        assert checked(model) == 40
    with patch.object(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, 10**9)):
        assert checked(model) == 40
    assert not shards(folder)


def test_a_folder_that_cannot_be_made(model, folder):
    folder.write_text("a file")
    assert checked(model) == 40


@pytest.mark.slow
def test_the_cap_keeps_what_was_used_last(model, folder, monkeypatch):
    checked(model)
    cap = 1.5 * sum(path.stat().st_size for path in shards(folder))
    monkeypatch.setenv("LENS_BINDING_STORE_GB", str(cap / 1e9))
    for end in range(2, 6):
        longer = [[*ids, end] for ids in PROMPTS]
        checked(model, longer)
        assert cap / 2 < sum(path.stat().st_size for path in shards(folder)) <= cap
    assert [checked(model, longer), checked(model)] == [0, 40]


def test_the_command_shows_it_and_clears_only_shards(model, folder, capsys):
    checked(model)
    mine = [folder / "model.safetensors", shards(folder)[0].with_name("notes.txt")]
    assert mine[1].parent.stat().st_mode & 0o077 == 0
    for path in mine:
        path.write_text("mine")
    assert [main(["store"]), main(["store", "--clear"])] == [0, 0]
    before, after = capsys.readouterr().out.splitlines()[-2:]
    assert (before, after) == tuple(f"{folder}: {n} shards, 0.00 of 10 GB" for n in (5, 0))
    assert {path for path in folder.rglob("*") if path.is_file()} == set(mine)


RUN = """
import os, pathlib, sys
from lens_binding.cli import main
from lens_binding.engine import capture

batches, write, pad = [], pathlib.Path.write_bytes, capture.pad
def write_or_die(path, content):
    if len(list(path.parent.glob("*"))) == int(os.environ["FATAL"]):
        write(path, content[:500])
        os.kill(os.getpid(), 9)
    write(path, content)
pathlib.Path.write_bytes = write_or_die
capture.pad = lambda *given: batches.append(1) or pad(*given)
assert main(["run", "cells", "--preset", "tiny", "--batch-size", "1", *sys.argv[1:]]) == 0
print(len(batches))
"""


def start(out, *flags, fatal=-1):
    command = [sys.executable, "-c", RUN, "--model", lb.tiny_lens().name, "--out", out, *flags]
    return subprocess.Popen(command, env=os.environ | {"FATAL": str(fatal)}, stdout=subprocess.PIPE)


def finish(process):
    """How many batches it ran."""
    output, _ = process.communicate()
    assert process.returncode == 0
    return int(output.splitlines()[-1])


def numbers(run):
    return (run / "tensors.safetensors").read_bytes(), lb.load(run).metrics


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    unbroken, killed = start(tmp_path / "a", "--no-store"), start(tmp_path / "b", fatal=5)
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert finish(start(tmp_path / "b")) == finish(unbroken) - 5
    assert numbers(tmp_path / "a") == numbers(tmp_path / "b")


@pytest.mark.slow
def test_two_runs_at_once(tmp_path):
    both = [start(tmp_path / name) for name in "ab"]
    assert max(map(finish, both)) >= finish(start(tmp_path / "c")) + 6
    finish(start(tmp_path / "d", "--no-store"))
    assert [numbers(tmp_path / name) for name in "abc"] == [numbers(tmp_path / "d")] * 3


def test_a_stream_takes_prompts_only_as_it_needs_them(lens):
    source = iter(PROMPTS)
    stream = lens.stream(source, SITES[0], tokens=50)
    first = next(stream)
    assert len(PROMPTS) - source.__length_hint__() == len(first[0]) == 7
    assert_close(torch.cat([x for _, x in (first, *stream)]), lens.capture(PROMPTS, SITES[0]))


def test_a_capture_beyond_the_memory_lies_in_files(lens):
    expected, memory = lens.capture(PROMPTS, SITES), psutil.virtual_memory()
    with (
        patch.object(psutil, "virtual_memory", lambda: memory._replace(available=100_000)),
        patch.object(np, "memmap", wraps=np.memmap) as mapped,
    ):
        assert_close(lens.capture(PROMPTS, SITES), expected)
    assert mapped.call_count == 2
