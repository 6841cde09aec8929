"""The probe of a candidate kernel."""

from tunefork._commands.doctor.probes.trial import Trial
from tunefork._kernels.candidates import Operator
from tunefork._kernels.trials import LIMITS, KernelTrial


def check_and_time(trial: Trial, operator: str, target: str) -> None:
    trial.device.kernels = {operator: target}
    own = KernelTrial(Operator(operator), trial.device, trial.precision, trial.widths)
    for what, gap in own.gaps():
        trial.judge(what, gap, LIMITS[trial.precision.name])
    trial.kernel_seconds = own.seconds()
