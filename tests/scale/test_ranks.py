"""Two processes on loopback share the work, and give one process's result."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lens_binding as lb
import tiny
from calls import assert_same, every_call, results

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ENVIRONMENT = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[1])}
PATIENCE = 180


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def two_processes(code, folder):
    """With no launcher, which would end the second when the first dies."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, tiny.folder("llama")],
            cwd=folder,
            env=ENVIRONMENT | meeting | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        return [(process.communicate(timeout=PATIENCE)[1], process.wait()) for process in processes]
    finally:
        for process in processes:
            process.kill()


EVERY_CALL = """
import json, os, sys
from unittest.mock import patch
import numpy as np
import lens_binding as lb
from calls import every_call

os.environ["LENS_BINDING_STORE_GB"] = "1"
rank, work = os.environ["RANK"], {}
lens = lb.attach(sys.argv[1], distributed=True, store=f"store-{rank}", batch_size=2 + int(rank))
if rank == "1":  # so that the two stores differ
    every_call(lb.attach(sys.argv[1], store="store-1"))["patterns"]()
found = {name: np.asarray(call()) for name, call in every_call(lens).items()}
np.savez(rank, **found)

for label, own in {"shared": lens, "alone": lb.attach(sys.argv[1], store=False)}.items():
    own.graph()
    for name, call in every_call(own, 8).items():
        rows, block = [], type(own.model.blocks[-1])
        forward = block.forward
        def counting(self, x, *args, **kwargs):
            rows.append(len(x))
            return forward(self, x, *args, **kwargs)
        with patch.object(block, "forward", counting):
            call()
        work.setdefault(name, {})[label] = sum(rows)
json.dump(work, open(f"{rank}.json", "w"))
"""


@pytest.mark.slow
def test_every_call_is_shared_and_unchanged(tmp_path):
    for errors, status in two_processes(EVERY_CALL, tmp_path):
        assert status == 0, errors
    expected = results(every_call(tiny.lens("llama", "bridge")))
    for rank in "01":
        assert_same(dict(np.load(tmp_path / f"{rank}.npz")), expected)
        work = json.loads((tmp_path / f"{rank}.json").read_text())
        unshared = [name for name, rows in work.items() if rows["shared"] >= 0.7 * rows["alone"]]
        assert unshared == ["unembed", "gradient"]


@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
        "--main_process_port",
    ],
    ids=["torchrun", "accelerate"],
)
@pytest.mark.slow
def test_the_command_writes_one_result(launcher, tmp_path):
    study = ["run", "circuits", "--preset", "tiny", "--model", tiny.folder("llama")]
    command = [sys.executable, "-m", *launcher.split(), free_port(), "-m", "lens_binding", *study]
    done = subprocess.run(
        command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout.count("Report:")) == (0, 1), done.stderr
    [found] = map(lb.load, tmp_path.glob("runs/*"))
    expected = tiny.lens("llama", "bridge").run("circuits", preset="tiny")
    assert found.provenance["processes"] == 2
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-4, nan_ok=True)
    assert_same(*({k: v.values for k, v in run.arrays.items()} for run in (found, expected)))


COMMAND = """
import os, sys
from lens_binding import cli, lens
second, flags = os.environ["RANK"] == "1", []
{}
sys.exit(cli.main(["run", "circuits", "--preset", "tiny", "--model", sys.argv[1], *flags]))
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("if second: lens.Lens.sweep = lambda *_, **__: os.kill(os.getpid(), 9)", "has stopped"),
        ("flags = ['--seed', str(int(second))]", "ask for different work"),
    ],
    ids=["death", "disagreement"],
)
@pytest.mark.slow
def test_a_fault_in_one_ends_the_run(fault, message, tmp_path):
    (errors, status), _ = two_processes(COMMAND.format(fault), tmp_path)
    assert status == 2
    assert message in errors.splitlines()[-1]
    assert not list(tmp_path.iterdir())
