"""What a launch asks of the process that talks to W&B."""

from dataclasses import dataclass

from twinrun.launch.plan.experiment import WandbProject


@dataclass(frozen=True, kw_only=True)
class SyncRequest:
    """It is the first line of the process's input. A second line says that no more steps will come."""

    folder: str
    target: WandbProject
    runs: list[str]
    """Their ids."""
    page: str | None = None
    """The report, if the summary run is to be sent too."""
    workspace: bool = False
