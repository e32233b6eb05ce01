"""The reader of job scripts, held to bash: the same flags, unknown ones or a refusal."""

import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from twinrun.errors import InputError
from twinrun.frameworks.megatron.recipe.job_script import recipe_in_script
from twinrun.frameworks.megatron.recipe.reading import recipe_in_command

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

PRINTS_ITS_ARGUMENTS = """#!/bin/sh
printf '%s\\0' "${NCCL_ALGO-unset}" "$@" > "$SEEN"
"""

FOLLOWED = {
    "a function that is never called": "N=1\nbig() { N=9; }\npython t.py --a $N",
    "an uncalled function's command": "old() { python t.py --a 9; }\npython t.py --a 1",
    "a function called later": 'go() { python t.py --a $N --b "$2" "${@}"; }\nN=2\ngo --c 3',
    "locals": "N=1\nf() { local N=2; M=$N; }\nf\npython t.py --a $N --b $M",
    "return": "N=1\nf() { N=2; return; N=3; }\nf\npython t.py --a $N",
    "a subshell": "N=1\n(N=9)\npython t.py --a $N",
    "a pipeline": "N=1\nN=9 | cat\n{ N=8; } | cat\npython t.py --a $N",
    "the background": "N=1\nN=9 &\nwait\npython t.py --a $N",
    "a substitution": "N=1\necho $(N=9) `N=8`\npython t.py --a $N",
    "unset": "N=9 C=--c\nunset N C\npython t.py --a ${N:-1} $C --b 2",
    "an unset export": "export NCCL_ALGO=Ring\nunset NCCL_ALGO\nNCCL_ALGO=Tree\npython t.py --a 1",
    "an export after the command": "export NCCL_ALGO=Ring\npython t.py --a 1\nexport NCCL_ALGO=Tree",
    "an export before the value": "export NCCL_ALGO\nNCCL_ALGO=Ring\npython t.py --a 1",
    "set -a": "set -a\nNCCL_ALGO=Ring\nset +a\npython t.py --a 1",
    "env": "env NCCL_ALGO=Ring python t.py --a 1",
    "assignments side by side": "if true; then N=1  M='2 3' K=$N\nelse N=4 M=5\nfi\npython t.py --a $M $K",
    "a prefix": "N=1\nN=2 NCCL_ALGO=Ring python t.py --a $N",
    "arrays on continued lines": (
        "A=(--a 1)\nB=(--b 2)\nC=(--c)\n"
        'CMD="python t.py \\\n  ${A[@]} \\\n  ${B[@]} \\\n  ${C[*]}"\nsh -c "$CMD"'
    ),
    "a continued line, then a blank one": "python t.py --a 1 \\\n\necho --b 2",
    "a comment that ends in a backslash": "N=1\n# --a 3 \\\nN=2\npython t.py --a $N",
    "a word over two lines": "python t.py --a 1\\\n2 --b \\\n3",
    "a comment in backticks": "python t.py --a 1 `# why` \\\n --b 2",
    "comments in an array": "A=(\n --a 1 # it's `one\n # --b 2\n --c '#3'\n)\npython t.py \"${A[@]}\"",
    "quotes": """P='x  y'\npython t.py --a "$P" --b $P --c '$P' --d "\\$P\\n" --e \\$P --f "" --g a#b""",
    "quotes for another shell": """O="--a '([0]*1+[1]*2)' --b 'x y'"\neval python t.py $O""",
    "the child's variables": "export N=2\nM=3\nsh -c 'python t.py --a $N --b ${M:-4} \"$@\"' _ --c",
    "arithmetic": "A=1+2\nB=7\npython t.py --a $(($A*3)) --b $((A*3)) --c $((-B/2)) --d $((-B%4))",
    "large numbers": "python t.py --a $((9007199254740993 / 1))",
    "ten after a dollar": "f() { python t.py --a $10; }\nf 7",
    "exit": "N=1\nif [ -d /none ]; then N=2; exit 1; fi\npython t.py --a $N\nexit\npython t.py --a 3",
    "true and false": "F=false\nif $F; then N=2; elif ! $F; then N=3; fi\n$F || M=4\npython t.py --a $N $M",
    "patterns": "S=7b\n[[ $S == 7* ]] && N=1\ncase $S in 8*) M=1;; ?b) M=2;; esac\npython t.py --a $N $M",
    "a value for an array": "A=(--a 1 --b 2)\nA=--c\npython t.py ${A[@]}",
    "redirections": "true && python t.py --a 1 2>&1 >/dev/null --b 2 < /dev/null --c 3 | cat",
    "another script first": "python prepare.py --input x\npython t.py --num-layers 2",
    "a layer pattern": "python t.py --a M*-M/*E --b 'data/*'",
    "flags that twinrun drops": 'A=(--a 1)\n[ -n "$KEY" ] && A+=(--wandb-project p)\npython t.py ${A[@]}',
    "a virtual environment": "N=1\nsource /none/bin/activate\npython t.py --a $N",
}

# Each gives --a a value that the reader does not work out, and --z one that it does.
UNKNOWN_VALUE = {
    "((X*=2))": "X=2\n((X*=2))",
    "((X++))": "X=2\n(( X++ ))",
    "an assignment in $(( ))": "X=2\nY=$((X+=1))",
    "let": 'X=2\nlet "X = X * 2"',
    "a pipe in backticks": "X=`echo 1 | cat`",
    "read": "X=1\nread X <<< 2",
    "printf -v": "X=1\nprintf -v X %s 2",
    "an item of an array": "X=(1 2)\nX[0]=3",
    "a loop": "X=1\nfor i in 1 2; do X=$((X*2)); done",
    "a loop's second round": "X=1 Y=1\nfor i in 1 2; do X=$Y; Y=2; done",
    "break": "X=1\nwhile true; do X=2; break; X=1; done",
    "a C loop": "X=0\nfor ((X=0; X<3; X++)); do :; done",
    "an early return": "f() { X=1; [ -d / ] && return; X=2; }\nf",
    "a sourced file": "X=1\necho X=2 > more.sh\n. ./more.sh",
    "a default after a sourced file": "echo Y=2 > more.sh\n. ./more.sh\nX=${Y:-1}",
    "eval": 'X=1\neval "$(echo X=2)"',
    "export of a substitution": "X=1\nexport $(echo X=2)",
    "a glob": "X=./*",
    "braces": "X=(a{1,2})",
    "a tilde": "X=~/data",
    "a replacement": "X=1_0\nX=${X//_}",
    "octal": "X=$((010))",
    "another separator": "X=1,2\nIFS=,",
    "shift": "f() { shift; X=$1; }\nf 1 2",
    "set --": "set -- 2\nX=${1:-1}",
}

REFUSED = {
    "flags from a substitution": "python t.py --a 1 $(echo --b)",
    "flags from the caller": "python t.py --a 1 $MODEL_ARGS",
    "flags behind a path that twinrun drops": "python t.py --a 1 --save x $MORE",
    "flags behind a switch": "python t.py --bf16 $MORE",
    "flags from a sourced file": "source flags.sh\npython t.py --a 1 $EXTRA_ARGS",
    "flags that are rewritten": 'O="--b 2"\npython t.py --c ${O/2/3}',
    "flags that a loop adds": 'A=(--a 1)\nfor x in "$@"; do A+=("$x"); done\npython t.py "${A[@]}"',
    "a flag's name": "python t.py --a 1 --$PRECISION",
    "an unknown script": "python prepare.py --input x\npython $SCRIPT --num-layers 2",
    "a function that is never called": "f() { python t.py --a 1; }",
    "an array that splits a quoted command": 'A=(--a 1 --b 2)\nsrun bash -c "python t.py ${A[@]}"',
    "a reference": "declare -n R=N\nN=1\nR=2\npython t.py --a $N",
    "a case that falls through": "case a in a) N=1;& b) N=2;; esac\npython t.py --a $N",
    "a placeholder for a flag's value": "python t.py --a <your own path> --b 1",
    "a placeholder": "DATA=<your path>\npython t.py --a $DATA",
}


@pytest.fixture(scope="module")
def in_bash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bash")
    (folder / "python").write_text(PRINTS_ITS_ARGUMENTS)
    (folder / "python").chmod(0o755)

    def run(script):
        seen = folder / "seen"
        seen.unlink(missing_ok=True)
        env = {"PATH": f"{folder}:{os.environ['PATH']}", "SEEN": str(seen), "HOME": str(folder)}
        subprocess.run(
            ["bash", "-c", script], cwd=folder, env=env, capture_output=True, timeout=30, check=False
        )
        algorithm, *words = seen.read_text().split("\0")[:-1]
        return recipe_in_command(words, {} if algorithm == "unset" else {"NCCL_ALGO": algorithm})

    return run


@pytest.mark.parametrize("script", FOLLOWED.values(), ids=FOLLOWED)
def test_what_is_followed_gives_the_flags_that_bash_gives(in_bash, script):
    read, real = recipe_in_script(script), in_bash(script)
    assert (read.flags, read.env.get("NCCL_ALGO")) == (real.flags, real.env.get("NCCL_ALGO"))


@pytest.mark.parametrize("script", UNKNOWN_VALUE.values(), ids=UNKNOWN_VALUE)
def test_what_is_not_followed_makes_only_its_own_value_unknown(script):
    assert recipe_in_script(f"{script}\npython t.py --a ${{X[@]}} --z 1").flags == {"a": "???", "z": 1}


def test_the_flags_after_a_pipe_in_backticks_stay():
    flags = recipe_in_script('python t.py --a `ls | wc -l` --b 2 --c "`a | b`" --d `c` --e').flags
    assert flags == {"a": "???", "b": 2, "c": "???", "d": "???", "e": True}


@pytest.mark.parametrize(
    "script",
    [
        'A=(--a 1 --b 2)\nif [ "$BIG" ]; then A+=(--b 3 --c); fi\npython t.py "${A[@]}"',
        'case $1 in x) O="--a 1 --b 2";; *) O="--c --a 1 --b 3";; esac\npython t.py $O',
        'C="python t.py --a 1 --b 2"\n[ "$P" ] && C="nsys profile -o x $C --b 3 --c"\neval $C',
        'A=(--c)\n[ -d x ] && A=(--b=3)\npython t.py --a 1 --save s "${A[@]}"',
        "python t.py --a 1 --b 2 ${BIG:+--b 3 --c}",
    ],
)
def test_a_flag_that_may_or_may_not_be_given_is_left_for_the_user_to_decide(script):
    assert recipe_in_script(script).flags == {"a": 1, "b": "???", "c": "???"}


@pytest.mark.parametrize("script", REFUSED.values(), ids=REFUSED)
def test_unknown_flags_are_refused_with_the_other_ways(script):
    with pytest.raises(InputError, match=r"--out DIR --`.*--from-log"):
        recipe_in_script(script)


def test_an_unset_variable_is_recorded_as_unset():
    script = "export CUDA_DEVICE_MAX_CONNECTIONS=1\nunset CUDA_DEVICE_MAX_CONNECTIONS\npython t.py --a 1"
    assert recipe_in_script(script).env == {"CUDA_DEVICE_MAX_CONNECTIONS": None}


def test_a_secret_variable_is_dropped_under_any_flag():
    recipe = recipe_in_script("export HF_TOKEN=0123456789abcdef\npython t.py --a 1 --login me:$HF_TOKEN")
    assert (recipe.flags, recipe.dropped["secrets"]) == ({"a": 1}, ["--login", "HF_TOKEN"])


def test_functions_that_multiply_the_work_are_refused(monkeypatch):
    monkeypatch.setattr("twinrun.frameworks.megatron.recipe.shell_reader._MOST_WORK", 100_000)
    script = "".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(40))
    with pytest.raises(InputError, match="too long to follow"):
        recipe_in_script(f"{script}f0\npython t.py --a 1")


STATEMENTS = st.sampled_from(
    [
        *(
            "X=3",
            "Y=$X",
            "X=$((X + Y))",
            "((X*=2))",
            "let Y++",
            "unset X",
            ": ${X:=5}",
            "X+=1",
            "read Y <<< 6",
        ),
        *(
            "X=`echo 7 | cat`",
            "Y=$(echo 8)",
            "export X=4 Y=$X",
            "X=9 true",
            "eval 'Y=$((Y + 1))'",
            "f",
            "f 2",
        ),
        *(
            "A+=(--c)",
            'A+=(--d "$Y")',
            "A=(--e ${X:-0})",
            "unset A",
            "A=()",
            "A=(--c)",
            'O="$O \\\n ${A[@]}"',
            'O+=" --b 0"',
            "O=",
        ),
        *("export NCCL_ALGO=Ring", "unset NCCL_ALGO", "NCCL_ALGO=Tree", "echo '`' # `"),
    ]
)
CONDITIONS = st.sampled_from(
    ["[ -d / ]", "[ -d /none ]", '[ "$X" = 1 ]', "[[ $Y -gt 2 ]]", '[ -z "$X" ]', "false", "((Y > 2))"]
)
FORMS = st.sampled_from(
    [
        *("{a}\n{b}", "( {a}\n)\n{b}", "{{ {a}\n}} | cat\n{b}", "{c} && {{ {a}\n}} || {{ {b}\n}}"),
        *("if {c}; then {a}\nelse {b}\nfi", "if ! {c}\nthen {a}\nfi\n{b}", "{{ {a}\n}} >/dev/null\n{b}"),
        *("for i in 1 2; do {a}\n{c} && continue\n{b}\ndone", "case $X in 1|3) {a}\n;; *) {b}\n;; esac"),
    ]
)
BLOCKS = st.recursive(
    STATEMENTS,
    lambda inner: st.builds(
        lambda form, a, b, c: form.format(a=a, b=b, c=c), FORMS, inner, inner, CONDITIONS
    ),
    max_leaves=5,
)
COMMANDS = st.sampled_from(
    [
        'python t.py {} "${{A[@]}}"',
        'sh -c "python t.py {} ${{A[*]}}"',
        "eval python t.py ${{A[@]}} {} 2>&1 | cat",
    ]
)


@settings(derandomize=True, max_examples=80, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(BLOCKS, min_size=1, max_size=4), COMMANDS)
def test_no_script_gives_other_flags_than_bash_does(in_bash, blocks, command):
    start = 'X=1 Y=2\nA=(--a 1)\nO="--b 2"\nf() { local X=${1:-5}; Y=$X; [ -d / ] && return; Y=1; }'
    script = "\n".join([start, *blocks, command.format("--x ${X:-0} \\\n $O --y=$Y")])
    read, real = recipe_in_script(script), in_bash(script)
    known = [name for name in read.flags | real.flags if name not in read.missing]
    assert [read.flags.get(name) for name in known] == [real.flags.get(name) for name in known]
    if "NCCL_ALGO, which is left out" not in str(read.unresolved):
        assert read.env.get("NCCL_ALGO") == real.env.get("NCCL_ALGO")


def test_a_blend_of_thousands_of_lines_is_read():
    script = 'D=""\n' + 'D="$D 0.1 /data/corpus/part_text_document"\n' * 3000 + "python t.py --data-path $D"
    assert len(recipe_in_script(script).flags["data-path"]) == 6000
