"""`split`: a training file and a test file that share no record."""

from pathlib import Path
from typing import Any

from tunefork._config.reading import read_settings
from tunefork._config.signatures import with_keywords_of
from tunefork._core.phases import phase
from tunefork._core.terminal import show, warn, write
from tunefork._job.objects import with_objects_named
from tunefork._split.settings import SplitSettings


@with_keywords_of(SplitSettings)
@phase("splitting")
def split(**settings: Any) -> dict[str, Any]:
    """Write `data` into the folder `out` as train.jsonl and test.jsonl. Returns what `--json` prints."""
    parsed = read_settings(SplitSettings, with_objects_named(settings))

    from tunefork._data.schema.columns import listed
    from tunefork._split.splitting import write_split

    result = write_split(parsed)
    kept = result["train"] + result["test"]
    if abs(result["test"] - (wanted := parsed.test_share * kept)) > max(1, wanted / 4):
        warn(
            f"The test side has {result['test']:,} of {kept:,} records, and not about {wanted:,.0f}: groups of "
            "near-duplicates stay whole, and each label keeps a record to train on."
        )
    if untested := [name for name, counts in result["labels"].items() if not counts["test"]]:
        warn(f"No test record has the label {listed(untested)}. Add records of those, or raise --test-share.")
    return result


def main(as_json: bool, **given: Any) -> int:
    """Divide data into a training file and a test file, without duplicates and with near-duplicates on one side."""
    show(split(**given), as_json, _print_split)
    return 0


def _print_split(result: dict[str, Any]) -> None:
    from tunefork._data.account import counted
    from tunefork._split.splitting import CONFLICTS, DROPPED, TEST, TRAIN

    out, dropped, groups = Path(result["out"]), result["dropped"], result["groups"]
    lines = [f"{out / name}: {counted(result[side])}" for side, name in (("train", TRAIN), ("test", TEST))]
    lines.append(
        f"Dropped {counted(dropped['duplicates'], 'duplicate')} and {counted(dropped['bad_rows'], 'bad row')} "
        f"of {counted(result['rows'], 'row')}." + f" See {out / DROPPED}" * any(dropped.values())
    )
    if groups["count"]:
        lines.append(
            f"{groups['records']:,} records with equal or similar prompts form {counted(groups['count'], 'group')}, "
            f"each on one side. The largest has {groups['largest']:,}."
        )
    if labels := result["labels"].values():
        lines.append(f"Labels on both sides: {sum(all(each.values()) for each in labels):,} of {len(labels):,}.")
    if result["conflicts"]:
        lines.append(f"Kept {counted(result['conflicts'], 'prompt')} with conflicting answers. See {out / CONFLICTS}")
    write("\n".join(lines) + "\n")
