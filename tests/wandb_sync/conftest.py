import pytest
from wandb_mock import serve
from wandb_upload_mock import UploadMock

from twinrun.messages import showing_messages


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every test here has its client pointed at the loopback, the offline ones too."""
    with serve(UploadMock) as mock:
        for name, value in mock.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield mock
        mock.answering.set()


@pytest.fixture(autouse=True)
def messages_on_standard_error():
    with showing_messages():
        yield
