"""Whether a step has work for every rank."""

import math
from fractions import Fraction

from tunefork._core.errors import RefusedError
from tunefork._core.terminal import warn
from tunefork._distributed.mesh import Mesh
from tunefork._training.workload import Workload


def refuse_idle_ranks(workload: Workload, mesh: Mesh, is_resumed: bool) -> None:
    """A resumed run cannot change its --batch-size, so it is only warned."""
    if problem := why_ranks_idle(workload, mesh):
        if not is_resumed:
            raise RefusedError(f"{problem} {_way_out(workload, mesh)}")
        warn(f"{problem} The run would go as fast on fewer.")


def why_ranks_idle(workload: Workload, mesh: Mesh) -> str | None:
    records = min(workload.settings.batch_size, len(workload.data))
    each, name = _items_of_a_record(workload)
    if (items := max(1, math.floor(records * each))) >= mesh.data_ranks:
        return None
    idle = (mesh.data_ranks - items) * mesh.context
    return f"A step has {items} {name}{'s' * (items > 1)}, which leaves {idle} of the {mesh.ranks} ranks idle."


def _way_out(workload: Workload, mesh: Mesh) -> str:
    needed = math.ceil(mesh.data_ranks / _items_of_a_record(workload)[0])
    if needed > len(workload.data):
        return f"That takes --batch-size {needed}, and the data has only {len(workload.data)} records. Use fewer ranks."
    return f"Give --batch-size {needed} or more, or use fewer ranks."


def _items_of_a_record(workload: Workload) -> tuple[Fraction, str]:
    """On average, the parts of a record that can go to different ranks, and their name."""
    if workload.settings.new_tokens:
        return Fraction(workload.settings.completions_per_prompt), "completion"
    if workload.takes in ("pairs", "whole_pairs"):
        return Fraction(1), "pair"
    counts = workload.data.counts
    return Fraction(counts.sequences, counts.examples), "sequence" if counts.sequences > counts.examples else "record"
