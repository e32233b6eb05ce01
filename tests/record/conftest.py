import pytest
from forked_jobs import forked_jobs


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    with forked_jobs("recorded_job", tmp_path_factory.mktemp("jobs")) as run:
        yield run
