import subprocess
import sys

import pytest

import twinrun


def test_every_promised_name_exists_and_no_other():
    assert [getattr(twinrun, name).__name__ for name in twinrun.__all__] == twinrun.__all__
    with pytest.raises(AttributeError):
        _ = twinrun.holm


@pytest.mark.parametrize(
    ("script", "absent"),
    [
        ("import twinrun.cli", {"numpy"}),
        (
            "import twinrun.cli.compare; from twinrun import Run, compare; "
            "a = [Run.from_arrays([1, 2, 3], [9, 5, 4 + i / 99]) for i in range(4)]; compare(a[:1], a[3:])",
            {"scipy.stats", "scipy.optimize", "statsmodels", "torch"},
        ),
    ],
)
def test_slow_imports_stay_out(script, absent):
    command = [sys.executable, "-c", f"{script}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    assert "twinrun" in loaded
    assert not absent & set(loaded)
