"""Real launchers and a real cluster, all on loopback."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest
from conftest import ROOT

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def torchrun(folder, nodes, ranks_each, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launchers = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks_each}"),
                *(f"--nnodes={nodes}", f"--node-rank={node}", "--local-addr=127.0.0.1"),
                *("--master-addr=127.0.0.1", f"--master-port={port}"),
                *(ROOT / "examples" / "ddp_resume.py", folder, *arguments),
            ],
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in range(nodes)
    ]
    return "".join(launcher.communicate(timeout=150)[0] for launcher in launchers)


@pytest.mark.timeout(400)
def test_ddp_killed_mid_epoch_goes_on_with_other_ranks_and_sees_each_row_once(tmp_path):
    torch = pytest.importorskip("torch")

    def rows_seen():
        return int(torch.load(tmp_path / "checkpoint.pt")["seen"].sum())

    assert "SIGKILL" in torchrun(tmp_path, 1, 2, "--die-at-step=7")
    assert rows_seen() == 7 * 2 * 5
    assert "SIGKILL" in torchrun(tmp_path, 1, 3, "--die-at-step=11")
    assert rows_seen() == 203 + 2 * 3 * 5  # two steps into the second epoch
    assert "each row was seen from 2 to 2 times" in torchrun(tmp_path, 2, 1)


ON_RAY = """
    import os, sys, numpy as np, pytest, ray, ray.cluster_utils, mploader as ml
    from mploader import vision

    def build(executor, watch=lambda n: None):
        ml.config.set_seed(3)
        ml.config.set_executor(executor)
        images = np.random.default_rng(0).integers(0, 256, (120, 32, 32, 3), np.uint8)
        rows = ml.NumpySlicesDataset({"image": images, "n": range(120)})
        rows = rows.map([vision.RandomCrop(32, 4), vision.RandomHorizontalFlip()], "image")
        rows = rows.map(lambda n: watch(n) or n + np.random.rand(), "n")
        return rows.filter(lambda n: n % 1 < 0.9, "n").batch(16).map(lambda n: n * 2, "n")

    def output(dataset):
        batches = [batch for _ in range(2) for batch in dataset]
        assert all(column.flags.writeable for batch in batches for column in batch)
        return [column.tobytes() for batch in batches for column in batch]

    def note_node_and_die_once(n):
        open("node-" + ray.get_runtime_context().get_node_id(), "w").close()
        if n == 77 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)

    def total(n):
        scratch[:] = n
        return scratch.sum()

    scratch = np.zeros(4)
    expected = output(build("processes"))
    with pytest.raises(RuntimeError, match="ray.init"):
        output(build("ray"))
    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = ray.cluster_utils.Cluster(True, True, node | {"include_dashboard": False})
    cluster.add_node(**node)
    assert output(build("ray", note_node_and_die_once)) == expected
    with pytest.raises(ZeroDivisionError, match="row 5 of"):
        output(build("ray", lambda n: 1 // int(n - 5) * 0))
    totals = ml.NumpySlicesDataset({"n": range(3)}, shuffle=False).map(total, "n")
    assert [int(n) for (n,) in totals] == [0, 4, 8]
    ray.shutdown()
    cluster.shutdown()
    print("same bytes")
"""


@pytest.mark.timeout(400)
def test_a_ray_cluster_gives_the_bytes_of_local_workers_though_one_is_killed(tmp_path):
    pytest.importorskip("ray")
    # A network of its own, with loopback alone, and processes that all end with the test.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    isolated += ["sh", "-c", 'ip link set lo up && "$@"', "-"]
    if subprocess.run(["env", *isolated, "true"], capture_output=True, check=False).returncode:
        pytest.skip("network namespaces are not available")
    # Without this file Ray asks cloud metadata services where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (tmp_path / "on_ray.py").write_text(textwrap.dedent(ON_RAY))
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = subprocess.run(
        [*isolated, sys.executable, "on_ray.py"],
        cwd=tmp_path,
        env=ENVIRONMENT | settings | {"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert "same bytes" in result.stdout, result.stderr
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
