"""The Megatron flags that twinrun sets itself."""

_IN_THE_RUN_FOLDER = "all that a run writes goes to its folder under `out`"
_FROM_THE_START = "runs start from a shared init or `branch_from`, and resume from their own folder"
_ONE_CHECKPOINT = "each run keeps its last checkpoint in its own folder, as often as save-interval says"
_SHARED_PLACE = "every run would write to that one place"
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
    **dict.fromkeys(("dist-ckpt-format", "wandb-run-id", "memory-snapshot-path"), _IN_THE_RUN_FOLDER),
    **dict.fromkeys(("ckpt-convert-format", "ckpt-convert-save"), _IN_THE_RUN_FOLDER),
    **dict.fromkeys(("override-ckpt-iteration", "use-mp-args-from-checkpoint-args"), _FROM_THE_START),
    # With these Megatron loads, or deletes, checkpoints that twinrun does not know of.
    **dict.fromkeys(
        (
            *("non-persistent-global-ckpt-dir", "non-persistent-local-ckpt-dir", "non-persistent-ckpt-type"),
            *("non-persistent-save-interval", "non-persistent-local-ckpt-algo"),
            *(
                "replication",
                "replication-jump",
                "replication-factor",
                "save-retain-interval",
                "most-recent-k",
            ),
        ),
        _ONE_CHECKPOINT,
    ),
    **dict.fromkeys(
        ("ckpt-pg-tensors-cache-path", "ckpt-pg-tensors-cache-create"),
        "that cache holds for one layout, and Megatron does not check it",
    ),
    "result-rejected-tracker-filename": "each run would skip the steps that another had rejected",
    **dict.fromkeys(
        (
            *(
                "config-logger-dir",
                "save-config-filepath",
                "dump-param-to-param-group-map",
                "logits-save-dir",
            ),
            *("flight-recorder-dump-path", "moe-routing-trace-path", "triton-autotune-record-path"),
            *("rl-rollout-bank-dir", "rl-profile-dir"),
        ),
        _SHARED_PLACE,
    ),
    "yaml-cfg": "that file would replace every flag, those for saving and loading too",
    "exit-duration-in-mins": "a run ends at its last step",
}
"""The flags that twinrun sets itself, with the reason."""
