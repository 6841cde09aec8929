"""`predict`: a model's reply to each record of a file."""

from typing import Any

from tunefork._config.reading import read_settings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.cleanup import cleaning_up
from tunefork._core.phases import phase
from tunefork._core.process import importing
from tunefork._core.terminal import printable, say, show, stdout
from tunefork._distributed.launch import launch
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._job.checkpoints import at_checkpoint
from tunefork._job.objects import with_objects_named


@with_keywords_of(PredictSettings)
@phase("starting")
@cleaning_up()
def predict(model: FilePath, **settings: Any) -> dict[str, Any]:
    """Write a model's or a run's reply to each record of `data` into the file `out`. Returns what `--json` prints."""
    parsed = read_settings(PredictSettings, with_objects_named({**settings, "model": model}))

    with importing():
        from tunefork._evaluation.predicting import predict_by_endpoint, predict_rank

    if parsed.endpoint:
        return predict_by_endpoint(parsed)
    with at_checkpoint(parsed) as asked:
        request = asked.model_dump(mode="json", exclude_unset=True)
        return launch(predict_rank, request, asked, asked.device)


def main(as_json: bool, **given: Any) -> int:
    """Write a model's or a run's reply to each record of a file."""

    def print_for_people(result: dict[str, Any]) -> None:
        for name, value in result["metrics"].items():
            say(f"{name}: {value:.4f}")
        stdout.print(printable(result["out"]))

    try:
        show(predict(**given), as_json, print_for_people)
    except KeyboardInterrupt:
        old = " Until it has finished, --out keeps its old predictions." if given.get("overwrite") else ""
        say(f"The same command goes on from here.{old}")
        raise
    return 0
