"""Sweeps over a two-node Ray cluster on this machine. `make test-extras` runs them."""

import csv
import json
import os
import shlex
import subprocess
import sys
import time

import pytest

ray = pytest.importorskip("ray")

SUPEROPT = [sys.executable, "-m", "superopt"]
# Starts superopt and notes on which node. While the file `hold` exists, the first task on the second node waits.
WRAPPER = """
cd_home={home}
echo "${{NODE:-driver}}" >> "$cd_home/starts"
if [ "$NODE" = second ] && mv "$cd_home/hold" "$cd_home/held" 2> /dev/null; then
    while [ -e "$cd_home/held" ]; do sleep 0.2; done
    exit 1
fi
exec {superopt} "$@"
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name, width in [("narrow", 8), ("wide", 64)]:
        graph = {
            "inputs": [{"name": "x", "shape": [4, width], "dtype": "f32"}],
            "nodes": [{"name": "y", "op": "softmax", "inputs": ["x"]}],
            "outputs": ["y"],
        }
        (tmp_path / f"{name}.json").write_text(json.dumps(graph))
    wrapper = WRAPPER.format(home=shlex.quote(str(tmp_path)), superopt=shlex.join(SUPEROPT))
    (tmp_path / "wrapper").write_text(wrapper)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SUPEROPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def cluster(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    cluster = Cluster()
    for name in ["first", "second"]:
        with monkeypatch.context() as patch:
            patch.setenv("NODE", name)
            cluster.add_node(num_cpus=1, num_gpus=1, include_dashboard=False, object_store_memory=80 << 20)
    cluster.wait_for_nodes()
    yield cluster
    cluster.shutdown()


def sweep(home, address, words):
    command = [sys.executable, "-m", "superopt.sweep", "--address", address, "--command", f"sh {home}/wrapper"]
    return subprocess.Popen([*command, *words.split()], stderr=subprocess.PIPE, text=True)


def ends_with(status, process):
    _, complaints = process.communicate(timeout=300)
    assert process.returncode == status, complaints
    return complaints


def test_a_study_survives_the_loss_of_a_node_and_tuning_fills_the_cache(home, cluster):
    ends_with(0, sweep(home, cluster.address, "tune -o tuned narrow.json wide.json -- --seed 3"))
    assert set((home / "starts").read_text().split()) == {"first", "second"}
    again = subprocess.run([*SUPEROPT, "wide.json", "--seed", "3", "--json"], capture_output=True, check=True)
    assert json.loads(again.stdout)["cached"]
    assert (home / "tuned/wide/kernel.cu").read_text() == (home / "out/wide/kernel.cu").read_text()

    (home / "hold").touch()
    study = "study narrow.json wide.json --seeds 0,1 --no-tune"
    process = sweep(home, cluster.address, f"{study} -o spread")
    deadline = time.monotonic() + 120
    while not (home / "held").exists():
        assert time.monotonic() < deadline and process.poll() is None
        time.sleep(0.1)
    [second] = cluster.worker_nodes
    cluster.remove_node(second, allow_graceful=False)
    complaints = ends_with(0, process)
    os.remove(home / "held")
    assert "4 of 4" in complaints

    subprocess.run([*SUPEROPT, *study.split(), "-o", "alone"], check=True)
    assert (home / "spread/trace.jsonl").read_text() == (home / "alone/trace.jsonl").read_text()
    assert len(list(csv.DictReader((home / "spread/results.csv").open()))) == 4

    (home / "broken.json").write_text("{")
    complaints = ends_with(1, sweep(home, cluster.address, "tune -o tuned wide.json broken.json"))
    assert "wide was done before" in complaints and "broken failed with status 2" in complaints


def test_mistakes_are_named_before_any_cluster_is_joined(home):
    (home / "taken/wide").mkdir(parents=True)
    for words, complaint in [
        ("tune -o tuned missing.json", "missing.json is not a file"),
        ("tune -o tuned wide.json wide.json", "several graphs"),
        ("tune -o taken wide.json", "in the way"),
        ("study -o study wide.json --strategies magic", "symbolic, concrete or enumerate"),
    ]:
        assert complaint in ends_with(2, sweep(home, "local", words))
