import ast
from pathlib import Path

import pytest

import twinrun
from twinrun.secrets import is_secret, scrub


@pytest.mark.parametrize(
    "name",
    [
        *("WANDB_API_KEY", "HF_TOKEN", "hub_token", "--s3-secret", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"),
        *("PGPASSWORD", "apiKey", "logger.wandb_key", "HF_TOKEN_READ", "token"),
    ],
)
def test_secret_names(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name",
    [
        *("tokenizer_type", "max_tokens", "calculate_per_token_loss", "moe_token_dispatcher_type"),
        *(
            "fim_eod_token",
            "eos_token_id",
            "num_key_value_heads",
            "apply_query_key_layer_scaling",
            "json_key",
        ),
    ],
)
def test_harmless_names(name):
    assert not is_secret(name)


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("https://me:sesame@host/x?a=1&token=sesame&b=2", "https://***@host/x?a=1&token=***&b=2"),
        ("{'lr': 0.1, 'api_key': 'open sesame'}", "{'lr': 0.1, 'api_key': ***}"),
        ("train.py --hf-token sesame --lr 0.1", "train.py --hf-token *** --lr 0.1"),
        ("['--password', 'sesame']", "['--password', ***]"),
        ("Authorization: Bearer sesame", "Authorization: *** ***"),
        ("Authorization: Basic c2VzYW1l", "Authorization: *** ***"),
        ("{'authorization': 'Basic c2VzYW1l', 'a': 1}", "{'authorization': ***, 'a': 1}"),
        ('Authorization: Digest user="me", response="sesame"', "Authorization: *** ***"),
        ("  wandb_api_key .......... sesame", "  wandb_api_key .......... ***"),
        ("hf_" + "a" * 34, "***"),
    ],
)
def test_secrets_inside_a_value_are_hidden(text, scrubbed):
    assert scrub(text) == scrubbed


def test_ordinary_values_are_left_alone():
    text = "--max-tokens 5 s3://bucket/token_counts tokenizer=bpe commit 9e64edec2ad1"
    text += " Basic usage, fim_eod_token ...... 0"
    assert scrub(text) == text


def test_no_message_of_ours_reads_like_a_secret():
    def messages(path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
        return [text for text in texts if isinstance(text, str) and " " in text]

    found = [text for path in Path(twinrun.__file__).parent.rglob("*.py") for text in messages(path)]
    # The X stands for what an f-string puts next.
    garbled = [text for text in found if scrub(f"{text}X") != f"{text}X"]
    assert len(found) > 1000
    assert [text for text in garbled if not text.startswith(("SELECT ", ":::MLLOG "))] == []
