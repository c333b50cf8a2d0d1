"""Says what the checks before a launch can see of the job's data."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Access:
    """Says how much of a job's data a check may look at."""

    # This returns a bucket's object, or None if it is out of reach. A dry run has no such function.
    read_object: Callable[[str], bytes | None] | None = None
    same_disk: bool = False  # The job sees the disks of the launching machine, as on Slurm.
