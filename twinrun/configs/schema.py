"""The typed schema of a launch. Hydra refuses any key that is not here.

Megatron's flags stay an open mapping, since each release has about a thousand. In one, `true` is a flag
without a value, and `false` or `null` removes the flag.
"""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from twinrun.configs.cluster_schema import Budget, ClusterConfig

MOST_REPLICATES = 1000
UNKNOWN = "<no value yet>"
"""Stands for `???` in a config. It is an error only if the flag is used."""


@dataclass(kw_only=True)
class Code:
    """Which Megatron trains."""

    release: str | None = None
    """A version of megatron-core, installed into the cache on first use."""
    path: str | None = None
    """A folder that holds `megatron/`, such as a Megatron-LM checkout. It wins over `release`."""
    rev: str | None = None
    """A commit, branch or tag of the repository at `path`. Null is the folder as it is."""
    pad_for_alignment: int | None = None
    """Rows to which GTP pads each shard. No Megatron flag sets this; null leaves it to the code."""


@dataclass(kw_only=True)
class ArmData:
    path: str | None = None
    """This arm's own text for the built-in trainer. Null is the launch's `data.path`."""
    bytes_per_token: float | None = None
    """Of the held-out set under this arm's tokenizer, where twinrun cannot count it."""


@dataclass(kw_only=True)
class Arm:
    name: str = MISSING
    flags: dict[str, Any] = field(default_factory=dict)
    """Applied last, over every other flag."""
    args: list[str] = field(default_factory=list)
    """Words added last to the command line, for a trainer other than Megatron."""
    world_size: int | None = None
    """This arm's own number of ranks, for a trainer other than Megatron."""
    env: dict[str, Any] = field(default_factory=dict)
    """Environment variables for this arm's ranks."""
    code: Code = field(default_factory=Code)
    """This arm's own Megatron. Left empty, it is the launch's `code`."""
    resume_at: int | None = None
    """Stop this arm's runs after that step, and resume them from their checkpoint."""
    resume_args: list[str] = field(default_factory=list)
    """The words that make a command resume. `{out}` is as the stopped run left it, and `{step}` its step."""
    hybrid: bool = False
    """Build the recipe's GPTModel as Megatron's HybridModel, with two layers for each block."""
    parallel: bool = True
    """False takes away the recipe's parallelism, and runs on the fewest ranks that this arm's flags need."""
    optimizer: Any = None
    """The name of this arm's own optimizer config. Once composed, it is that `Optimizer`."""
    model: Any = None
    """The name of this arm's own model config. Once composed, it is that `Model`."""
    data: ArmData = field(default_factory=ArmData)
    steps: int | None = None
    """This arm's own last step under `trainer=command`, for an ablation of the batch size."""
    tune: dict[str, Any] = field(default_factory=dict)
    """Grids for this arm alone. One replaces the launch's grid of that name, and null removes it."""


@dataclass(kw_only=True)
class Model:
    name: str | None = None
    """Set where an arm has its own model."""
    flags: dict[str, Any] = field(default_factory=dict)
    flags_by_optimizer: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Flags, such as the learning rate, that hold under the optimizer config of that name."""
    env: dict[str, Any] = field(default_factory=dict)
    """Environment variables for both arms' ranks."""
    ranks: str = "real"
    """The default of `ranks` for this model under the built-in trainer."""
    own_layers: bool = False
    """On a CPU, a script too gets Megatron's own layers, unless a flag needs Transformer Engine's."""


@dataclass(kw_only=True)
class Optimizer:
    name: str = MISSING
    flags: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Data:
    path: str | None = None
    """A text file, read as bytes. Null is the English text embedded in Python's own help."""
    held_out: str | None = None
    """The text on which an ablation is judged. Null is the end of the built-in trainer's own text."""


@dataclass(kw_only=True)
class TrainerConfig:
    name: str = MISSING
    """`builtin`: twinrun's loop around Megatron's model and optimizer. `megatron`: a training script.
    `command`: any command. `torchtitan`: its own trainer. `bridge`: a recipe of Megatron-Bridge."""
    overrides: list[str] = field(default_factory=list)
    """They replace defaults that do not suit this trainer. The command line wins over these."""
    command: str | None = None
    """For `command`. `{seed}`, `{steps}`, `{out}` and `{replicate}` are filled in."""
    log: str | None = None
    """The file or folder under `{out}` in which the command logs its loss. Null is to look for it."""
    pattern: str | None = None
    """A regular expression for its lines, as `--pattern` takes."""
    module: str | None = None
    """For `torchtitan`: this and the next are its `--module` and `--config`."""
    config: str | None = None
    recipe: str | None = None
    """For `bridge`: the name of a recipe's function, or FILE.py:FUNCTION."""
    script: str | None = None
    """Null is `pretrain_gpt.py` in `code.path`, or twinrun's own for a release."""
    check_script: bool = True
    """Check the flags by running the script up to its arguments. False uses Megatron's parser alone."""
    flags: dict[str, Any] = field(default_factory=dict)
    """Applied first, under every other flag."""
    forced_flags: dict[str, Any] = field(default_factory=dict)
    """Applied last, and listed before training."""
    forced_cpu_flags: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class ExperimentConfig:
    name: str | None = None
    overrides: list[str] = field(default_factory=list)
    """Shared by its comparisons. The command line wins over these."""
    comparisons: dict[str, list[str]] = field(default_factory=dict)
    """For each comparison's name, the overrides that make it. The first is the primary comparison."""
    contrasts: dict[str, list[str]] = field(default_factory=dict)
    """For each contrast's name, two comparisons: the delta of the first less that of the second."""


@dataclass(kw_only=True)
class Config:
    arm: Arm = field(default_factory=Arm)
    """The candidate."""
    baseline: Arm = field(default_factory=Arm)
    model: Model = field(default_factory=Model)
    optimizer: Optimizer = field(default_factory=Optimizer)
    data: Data = field(default_factory=Data)
    code: Code = field(default_factory=Code)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    experiment: ExperimentConfig = field(default_factory=ExperimentConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    budget: Budget = field(default_factory=Budget)
    flags: dict[str, Any] = field(default_factory=dict)
    """Megatron flags for both arms."""
    args: list[str] = field(default_factory=list)
    """Words added to both arms' command line, for a trainer other than Megatron."""

    ranks: str | None = None
    """`real`: one process a rank. `emulated`: one process for all ranks. Null is the model's default."""
    device: str | None = None
    """`cpu` or `cuda`. Null is `cuda` for real ranks where there is a GPU, or SLURM is asked for some."""
    world_size: int | None = None
    """Real ranks in each run. Null is the fewest that both arms' layouts fit."""
    shrink: str | None = None
    """`true` makes the recipe small enough for a laptop, and `auto` does if it is not. Null is `auto` for
    `diff`, and otherwise `false`."""
    steps: int | None = None
    """The last step. A script stops there and keeps its schedule. Null leaves it to the flags."""
    seed: int | None = None
    """Decides the initial weights and the data order. Null leaves it to the flags."""
    branch_from: str | None = None
    """A run's Megatron checkpoint, which both arms continue with its optimizer state and data position."""

    ablation: bool = False
    """Let the arms differ in shape, init, batch size, data or tokenizer, and judge them on held-out data."""
    tune: dict[str, Any] = field(default_factory=dict)
    """For one or two settings, the values to try. Each arm is judged at its own best ones, on new seeds."""
    tune_beyond: int = 2
    """How many values tuning may add beyond each end of a grid, where the best one lies at that end."""
    sizes: list[str] = field(default_factory=list)
    """Model configs, or what fills in `{size}`, from the smallest. The arms are compared at each."""
    size: str | None = None
    """Set in each comparison to the one of `sizes` that it is about."""

    replicates: int = 3
    """Runs in each arm."""
    max_replicates: int | None = None
    """Add a pair of runs at a time, up to this many an arm, until the verdict is clear."""
    stop_early: bool = False
    """Pause all runs at declared looks, and stop a comparison whose arms already differ beyond the margin."""
    vary: str | None = None
    """What differs between replicates: `rounding`, or `seed` for a new seed in each pair of runs.

    Null is `rounding`, unless reruns would be bitwise equal. There, `rounding` nudges each run's init.
    """
    metric: Any = "loss"
    """`loss`, `validation_loss`, `throughput` or `memory`, or a list of them with the primary one first."""
    window: str | None = None
    """The part of the curve to compare, such as `4B:16.8B` or `50%:100%`. Null is the second half."""
    margin: float = 0.1
    """The largest difference in loss, in percent, that counts as equivalent."""
    record: int = 0
    """Record so many first steps in each arm. That checks the matching, and names the tensors that differ."""
    floor: str | None = None
    """A file from `twinrun floor`."""

    wandb: str = "off"
    """`online`, `offline` or `off`. W&B gets a copy of the run folders, and is never the record."""
    wandb_project: str = "twinrun"
    wandb_entity: str | None = None

    out: str = "outputs"
    """Where runs and experiments are kept."""
    dry_run: bool = False
    """Check and print the plan, and start nothing."""
    wait: bool = False
    """On SLURM, stay until the verdict and print it. A local launch always does."""
    fresh: bool = False
    """Train finished runs again. The old ones are kept."""

    def model_of(self, arm: Arm) -> Model:
        return arm.model or self.model

    def optimizer_of(self, arm: Arm) -> Optimizer:
        return arm.optimizer or self.optimizer

    def variables_of(self, arm: Arm) -> dict[str, Any]:
        """Return the arm's environment variables. None is one that it must not inherit."""
        return self.model_of(arm).env | arm.env

    def grids_of(self, arm: Arm) -> dict[str, Any]:
        """Return the values to try for each setting that this arm tunes."""
        return {name: values for name, values in (self.tune | arm.tune).items() if values is not None}
