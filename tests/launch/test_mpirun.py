"""Which launches stay off the network, from their command lines alone."""

import asyncio
import socket

import pytest

from tp_engine.config import EngineOptions
from tp_engine.errors import InputError
from tp_engine.frontend.supervisor.listener import LeaderListener
from tp_engine.launch import mpirun, private_network, rendezvous
from tp_engine.launch.hostfiles import deal_hosts
from tp_engine.launch.launcher import launchers_of_replicas


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(mpirun, "_why_no_private_network", lambda: None)
    for name in ("SLURM_JOB_NUM_NODES", mpirun.HOST_NETWORK_VARIABLE, *mpirun.HOSTFILE_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").write_bytes(
        f"\ufeff# ours\r\n{socket.gethostname()} slots=2\r\n\r\nlocalhost".encode()
    )
    (tmp_path / "there").write_text("localhost slots=1\nbeta slots=1\n")


def is_private(command):
    return command[: len(private_network.PREFIX)] == private_network.PREFIX


@pytest.mark.parametrize(
    ("hostfile", "arguments", "environment", "on_one_host"),
    [
        (None, "", {}, True),
        ("here", "", {}, True),
        (None, "-H localhost:2 -x NCCL_DEBUG", {}, True),
        (None, "--machinefile here", {"SLURM_JOB_NUM_NODES": "1"}, True),
        ("there", "", {}, False),
        (None, "--host localhost,beta:4", {}, False),
        (None, "-hostfile there", {}, False),
        (None, "--map-by rankfile:file=ranks", {}, False),
        (None, "", {"SLURM_JOB_NUM_NODES": "2"}, False),
        (None, "", {"PBS_NODEFILE": "there"}, False),
    ],
)
def test_only_a_world_on_one_host_is_kept_off_the_network(
    monkeypatch, hostfile, arguments, environment, on_one_host
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    command = mpirun.command(2, ["module"], hostfile, arguments)
    assert is_private(command) == ("self,sm" in command) == on_one_host


def test_a_system_without_network_namespaces_still_launches_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(mpirun, "_why_no_private_network", lambda: "it is forbidden")
    assert mpirun.command(2, ["module"])[0] == mpirun.find_mpirun()
    assert "mpirun listens on every interface, since it is forbidden" in caplog.text


def test_the_hosts_network_can_be_asked_for(monkeypatch):
    monkeypatch.setenv(mpirun.HOST_NETWORK_VARIABLE, "1")
    assert not is_private(mpirun.command(2, ["module"]))


@pytest.mark.parametrize(("hostfile", "problem"), [("absent", "does not exist"), (".", "cannot be read")])
def test_a_bad_hostfile_is_named(hostfile, problem):
    with pytest.raises(InputError, match=problem):
        mpirun.command(2, ["module"], hostfile)


@pytest.mark.parametrize(
    ("text", "size", "dealt"),
    [
        ("a slots=8\r\n# spare\n\nb  slots = 8 max_slots=9  # new", 4, ["a", "a", "b"]),
        ("a slots=3\nb slots=2\nb slots=2", 2, ["a", "b", "b"]),
        ("a slots=8\nb slots=8\nc slots=8\nd slots=8", 16, ["ab", "cd"]),
    ],
)
def test_a_replica_lies_within_one_host_or_takes_whole_hosts(text, size, dealt):
    assert ["".join(host.name for host in hosts) for hosts in deal_hosts(text, size, len(dealt))] == dealt


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"hostfile": "there"}, "room for 1 replicas of 2 ranks, but dp_size is 2"),
        ({"hostfile": "bare"}, "`beta slots=8`"),
        ({"mpirun_args": "--host localhost,beta"}, "need --hostfile"),
    ],
)
def test_hosts_that_cannot_be_dealt_out_are_refused(tmp_path, options, problem):
    (tmp_path / "bare").write_text("localhost slots=2\nbeta\n")
    with pytest.raises(InputError, match=problem):
        launchers_of_replicas(EngineOptions(model="any", dp_size=2, **options), 2)


def test_only_a_replica_on_another_host_comes_by_the_network():
    here, there = launchers_of_replicas(EngineOptions(model="any", dp_size=2, hostfile="there"), 1)
    assert (here.front_host, here.spans_hosts) == (None, False)
    assert (there.front_host, there.spans_hosts) == (socket.gethostname(), True)


def test_the_fronts_port_admits_only_the_key_and_then_closes(monkeypatch):
    async def run():
        leader = asyncio.Future()
        door = LeaderListener(leader.set_result)
        address = await door.open("127.0.0.1")
        host, port, key = address.on_network.split()
        reader, stranger = await asyncio.open_connection(host, port)
        stranger.write(b"0" * len(key))
        assert await reader.read() == b"" and not leader.done()
        stranger.close()

        monkeypatch.setenv(rendezvous.NETWORK_VARIABLE, address.on_network)
        with rendezvous.connect(address.folder):
            _, writer = await leader
            writer.close()
        with pytest.raises(InputError, match="cannot reach the front"):
            rendezvous.connect(address.folder)
        assert not address.folder.exists()

    asyncio.run(run())
