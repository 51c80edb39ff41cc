"""Several hosts as network namespaces, and a Slurm of one node. They need root."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ranks import jobs
from tests.support import PATIENCE, ROOT, SCRIPTS, assert_identical, eventually, json_lines

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(400)]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Host:
    def __init__(self, name):
        self.name = f"busrun-{os.getpid()}-{name}"
        # Its own name too, or programs would look the machine's up.
        self.prefix = (
            "nsenter",
            f"--net=/run/netns/{self.name}",
            "unshare",
            "--uts",
            "sh",
            "-c",
            'hostname localhost && exec "$@"',
            "sh",
        )
        ip(f"netns add {self.name}")
        ip(f"-n {self.name} link set lo up")

    def run(self, *command, check=True, **env):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, **env}
        done = subprocess.run(
            [*self.prefix, *map(str, command)], capture_output=True, text=True, timeout=PATIENCE, env=environment
        )
        assert not (check and done.returncode), done.stderr
        return done

    def remove(self):
        # The namespace is this test's own, and so is every process in it.
        listed = subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True, check=True)
        for pid in listed.stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        ip(f"netns delete {self.name}")


@pytest.fixture
def new_host():
    hosts = []
    yield lambda name: hosts.append(Host(name)) or hosts[-1]
    for host in hosts:
        host.remove()


def join(one, other, link, subnet):
    ip(f"link add {link} netns {one.name} type veth peer name {link} netns {other.name}")
    for number, host in enumerate((one, other), 1):
        ip(f"-n {host.name} address add 10.0.{subnet}.{number}/24 dev {link}")
        ip(f"-n {host.name} link set {link} up")


def test_ranks_on_two_hosts_train_on_through_a_partition_from_the_coordinator(new_host, processes, ranks):
    hub, nodes = new_host("hub"), [new_host("a"), new_host("b")]
    join(*nodes, "fabric", 9)
    for number, node in enumerate(nodes):
        join(hub, node, f"uplink{number}", number)
    ip(f"-n {nodes[1].name} route add 10.0.0.1 via 10.0.1.1")
    processes.busrun("coordinator", "--bus", "bus", "--bind", "10.0.0.1:5555", prefix=hub.prefix)

    def command(*words, check=True):
        done = hub.run("busrun", *words, "--bus", "bus", "--json", check=check)
        return json_lines(done.stdout) if check else done.stderr

    command("status", "--timeout", PATIENCE)
    command("invite", "site", "--role", "worker", "--out", "site.json")
    settings = json.dumps({"epochs": 10**6, "jitter": 0.01})
    launchers = [
        processes.start(
            *("-m", "torch.distributed.run", "--nnodes", 2, "--node-rank", number, "--nproc-per-node", number + 1),
            *("--master-addr", "10.0.9.1", SCRIPTS / "ranked.py"),
            prefix=node.prefix,
            BUSRUN_BUS="site.json",
            GLOO_SOCKET_IFNAME="fabric",
            SETTINGS=settings,
        )
        for number, node in enumerate(nodes)
    ]
    assert len(command("wait", "site", "--step", 5, "--timeout", PATIENCE)) == 3

    for number, lost in ((1, [False, True, True]), (0, [True, False, False])):
        ip(f"-n {nodes[number].name} link set uplink{number} down")
        eventually(lambda lost=lost: [each["state"] == "lost" for each in command("status")] == lost)
        assert "is lost" in command("interrupt", "site", check=False)
        cut_off_at = max(each["step"] for each in command("status"))
        eventually(lambda at=cut_off_at: max(each["step"] for each in command("status")) > at)
        ip(f"-n {nodes[number].name} link set uplink{number} up")
        if number:
            ip(f"-n {nodes[1].name} route add 10.0.0.1 via 10.0.1.1")
        eventually(lambda: {each["state"] for each in command("status")} == {"running"})
        assert len({each["step"] for each in command("interrupt", "site")}) == 1
        command("resume", "site")

    [last] = {each["step"] for each in command("terminate", "site")}
    for launcher in launchers:
        launcher.ends()
    assert [(each["step"], each["rank"]) for each in command("history")] == [
        (step, rank) for step in range(1, last + 1) for rank in range(3)
    ]
    expected = ranks(3, jobs.train, epochs=10**6, events=[(rank, last, "terminate") for rank in range(3)]).results()
    assert_identical(torch.load("result-2.pt")["weights"], expected[2]["weights"])


def test_an_elastic_job_sees_each_sample_once_while_a_node_comes_and_goes(new_host, processes):
    host = new_host("elastic")

    def node(ranks):
        return processes.start(
            *("-m", "torch.distributed.run", "--nnodes=1:2", f"--nproc-per-node={ranks}", "--max-restarts=5"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=job", "--local-addr=127.0.0.1"),
            *("--rdzv-conf=last_call_timeout=2,keep_alive_interval=1", SCRIPTS / "elastic.py"),
            prefix=host.prefix,
            GLOO_SOCKET_IFNAME="lo",
            # Without it, torchrun 2.13 itself never lets a second node in.
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,
        )

    def seen():
        return json_lines(Path("seen.jsonl").read_text()) if Path("seen.jsonl").exists() else []

    def trains_on(size):
        eventually(lambda: [each for each, _ in seen()[-6:]] == [size] * 6, f"steps on {size} ranks")

    first = node(2)
    trains_on(2)
    second = node(1)
    trains_on(3)
    second.terminate()
    trains_on(2)
    Path("hurry").touch()
    assert first.ends().count("is shared anew") + second.output.count("is shared anew") == 2
    assert sorted(index for _, indices in seen() for index in indices) == list(range(3000))


SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/slurmd.log
ProctrackType=proctrack/{1}
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@pytest.mark.parametrize("tracking", ["linuxproc", "cgroup"])
def test_slurms_time_limit_warning_becomes_a_checkpoint_and_a_requeue(new_host, tmp_path, ranks, tracking):
    if tracking == "cgroup" and not os.access("/sys/fs/cgroup/freezer", os.W_OK):
        pytest.skip("needs version 1's freezer cgroup")
    node, conf = new_host("slurm"), tmp_path / "slurm.conf"
    # Without an address other than 127.0.0.1, the resolver finds none at all.
    ip(f"-n {node.name} address add 127.0.0.2/8 dev lo")
    conf.write_text(SLURM_CONF.format(tmp_path, tracking))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for folder in ("state", "spool"):
        (tmp_path / folder).mkdir()

    def slurm(*command, **env):
        return node.run(*command, SLURM_CONF=str(conf), **env).stdout

    slurm("slurmctld")
    slurm("slurmd")
    eventually(lambda: "idle" in slurm("sinfo"), "the node")
    # The real warning, from Slurm's own clock. It may come a minute early, or half of one late.
    settings = {"epochs": 150, "jitter": 0.2}
    job = slurm(
        *("sbatch", "--parsable", "--nodes=1", "--time=4", "--signal=USR1@150", ROOT / "configs" / "slurm.sbatch"),
        SCRIPTS / "ranked.py",
        RANKS_PER_NODE="3",
        GLOO_SOCKET_IFNAME="lo",
        SETTINGS=json.dumps(settings),
    ).strip()
    output = Path(f"slurm-{job}.out")

    def job_is(*facts):
        description = slurm("scontrol", "show", "job", job)
        assert "FAILED" not in description, output.read_text()
        return all(fact in description for fact in facts)

    eventually(lambda: job_is("JobState=PENDING", "Restarts=1"), "the requeue", patience=200)
    assert "it got SIGUSR1, and stops at step" in output.read_text()
    # It would wait two minutes. In the very same second, Slurm takes its credential for the revoked one.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+5")
    eventually(lambda: job_is("JobState=COMPLETED", "Restarts=1"), "the job's end", patience=150)
    assert "continuing from step" in output.read_text()
    for rank, expected in enumerate(ranks(3, jobs.train, epochs=150).results()):
        assert_identical(torch.load(f"result-{rank}.pt")["weights"], expected["weights"])
