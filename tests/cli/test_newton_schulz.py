import pytest
from tensor_commands import command as command

SMALL = ("--rows", 192, 6, 6, "--columns", 84)


def factors(answer):
    return [row["factor"] for row in answer.json["amplification"]]


@pytest.mark.slow
def test_the_studys_tables_reappear(command):
    answer = command("newton-schulz", "--json")
    expected = {"q": 0.116, "k": 0.947, "v": 0.947, "all": 0.255}
    assert answer.json["split_against_whole"] == pytest.approx(expected, abs=0.005)
    for factor, published in zip(factors(answer), (10_525, 9_720, 20_374), strict=True):
        assert published / 3 < factor < published * 3


def test_the_precision_decides_the_amplification(command):
    fp32, tf32 = (
        factors(command("newton-schulz", *SMALL, "--precision", precision, "--json"))
        for precision in ("fp32", "tf32")
    )
    assert fp32[0] < 100 < tf32[0]


def test_the_assumptions_are_stated(command):
    printed = command("newton-schulz", *SMALL, "--precision", "bf16").stdout
    for words in ("bf16 matmuls", "204 x 84", "log-spaced singular values", "condition number 1000"):
        assert words in printed


@pytest.mark.parametrize(
    "words", ["--columns 0", "--columns 99999999", "--steps 0", "--condition nan", "--coefficients absent"]
)
def test_bad_input_is_refused(command, words):
    answer = command("newton-schulz", *words.split())
    assert (answer.status, answer.stdout) == (2, "")
