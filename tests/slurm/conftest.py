"""One private SLURM for all the tests here that are marked `slurm`."""

import os
import subprocess

import pytest
from private_slurm import SCRIPT, PrivateSlurm


@pytest.fixture(scope="session")
def private_cluster(tmp_path_factory):
    checked = subprocess.run([SCRIPT, "check"], capture_output=True, text=True, timeout=60, check=False)
    if checked.returncode:
        pytest.skip(checked.stderr.strip())
    folder = tmp_path_factory.mktemp("slurm")
    try:
        subprocess.run([SCRIPT, "start", folder], timeout=180, check=True)
        yield PrivateSlurm(folder)
    finally:
        subprocess.run([SCRIPT, "stop", folder], timeout=60, check=True)


@pytest.fixture
def slurm(private_cluster, monkeypatch, tmp_path):
    """The cluster, with its commands first on the PATH, and with an empty queue."""
    monkeypatch.setenv("PATH", str(private_cluster.folder / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    yield private_cluster
    private_cluster("scancel", "--me")
    private_cluster.drain()


@pytest.fixture
def twinrun(capsys):
    """Run a command that must succeed, and return what it prints."""
    from twinrun.cli import main

    def run(*words):
        status = main(list(map(str, words)))
        stdout, stderr = capsys.readouterr()
        assert status == 0, stderr
        return stdout

    return run
