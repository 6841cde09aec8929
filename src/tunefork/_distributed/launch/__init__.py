"""Taking devices, and running a function on every rank of a job. Importing this imports no torch."""

from tunefork._distributed.launch.dispatch import is_first_rank, is_launched_outside, launch
from tunefork._distributed.launch.reservations import Reservation, reserve_devices, visibility_mask
from tunefork._distributed.launch.worker import Failure, leave_note

__all__ = [
    "Failure",
    "Reservation",
    "is_first_rank",
    "is_launched_outside",
    "launch",
    "leave_note",
    "reserve_devices",
    "visibility_mask",
]
