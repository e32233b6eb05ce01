"""The Megatron flags that twinrun sets itself."""

_IN_THE_RUN_FOLDER = "all that a run writes goes to its folder under `out`"
_FROM_THE_START = "runs start from a shared init or `branch_from`, and resume from their own folder"
OWNED = {
    **dict.fromkeys(("save", "tensorboard-dir", "ckpt-format"), _IN_THE_RUN_FOLDER),
    **dict.fromkeys(
        ("wandb-project", "wandb-exp-name", "wandb-entity", "wandb-save-dir"), _IN_THE_RUN_FOLDER
    ),
    **dict.fromkeys(("load", "pretrained-checkpoint", "ckpt-step", "use-checkpoint-args"), _FROM_THE_START),
    # Each of these would silently make a resumed run another than an unbroken one.
    **dict.fromkeys(
        ("finetune", "no-load-optim", "no-load-rng", "no-save-optim", "no-save-rng"), _FROM_THE_START
    ),
    "exit-duration-in-mins": "a run ends at its last step",
}
"""The flags that twinrun sets itself, with the reason."""
