"""The benchmark's command line."""

import argparse
from pathlib import Path

import psutil

from benchmarks.methods import METHODS
from benchmarks.shapes import PREFIX, SHAPES
from benchmarks.trial import LOSS_TOLERANCE

_DATA_OPTIONS = ("--columns", "--chat-template", "--max-length", "--image-size")
_RANDOM_MODELS = ", ".join(PREFIX + name for name in SHAPES)
_DEFAULT_LENGTH = 512


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)


def _model(text: str) -> str:
    if text.startswith(PREFIX) and text.removeprefix(PREFIX) not in SHAPES:
        raise argparse.ArgumentTypeError(f"the random models are {_RANDOM_MODELS}")
    return text


def _device(text: str) -> str:
    if ":" in text:
        raise argparse.ArgumentTypeError("TRL takes no index; hide the other devices with your vendor's variable")
    return text


def _parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, data, peer = (
        group.add_argument
        for group in (parser, parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group())
    )
    add("method", choices=METHODS)
    data("--data", type=Path, help="a JSON or JSON Lines file (default: generated records)")
    data(
        "--length",
        type=_positive,
        help=f"tokens in each generated sequence; for grpo the chat template adds some (default: {_DEFAULT_LENGTH})",
    )
    data("--questions", type=_positive, help="for sft and dpo: generate images, and this many short records for each")
    add(
        "--model",
        type=_model,
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a name, a folder or, with no download, {_RANDOM_MODELS} (default: %(default)s)",
    )
    add("--teacher", help="for distill (default: HuggingFaceTB/SmolLM2-360M-Instruct)")
    add("--rows", type=_positive, help="records to generate, or to take from the top of the file (default: as above)")
    add("--repeats", type=_positive, default=3, help="default: %(default)s")
    add("--adapter", choices=("lora", "none"), default="lora", help="default: %(default)s")
    add("--precision", choices=LOSS_TOLERANCE, default="fp32", help="default: %(default)s")
    add("--device", type=_device, default="auto", help="default: %(default)s")
    add("--kernels", default="auto", help="as in tunefork; a long run would take fastest (default: %(default)s)")
    add("--threads", type=_positive, default=psutil.cpu_count(logical=False), help="default: one for each core")
    peer("--trl-best", metavar="SETTINGS", help="skip the search, as in micro-batch=2,grouped")
    peer("--search-only", action="store_true", help="find TRL's best settings, and stop")
    peer("--no-trl", action="store_true", help="measure tunefork alone")
    add("--no-defaults", action="store_true", help="leave out TRL on its defaults")
    add("--untuned-allocator", action="store_true", help="on a CPU, leave glibc on its defaults for TRL")
    add("--json", type=Path, help="also write every measurement to this file")
    for option in _DATA_OPTIONS:
        add(option, dest=option, metavar="VALUE", help="as in tunefork")
    return parser


def read_arguments(words: list[str], description: str) -> argparse.Namespace:
    parser = _parser(description)
    args = parser.parse_args(words)
    method = METHODS[args.method]
    args.rows = args.rows or method.rows
    args.length = args.length or _DEFAULT_LENGTH
    if args.questions and args.method not in ("sft", "dpo"):
        parser.error("--questions is for sft and dpo")
    if args.teacher and args.method != "distill":
        parser.error("--teacher is for distill")
    args.teacher = args.teacher or ("HuggingFaceTB/SmolLM2-360M-Instruct" if args.method == "distill" else "")
    if method.samples and args.rows % method.batch_size:
        parser.error(f"--rows must be a multiple of {method.batch_size}: TRL would drop the rest")
    try:
        args.trl_best = args.trl_best and method.trl_settings(args.trl_best)
    except ValueError as error:
        parser.error(f"--trl-best: {error}")
    return args


def data_flags(args: argparse.Namespace) -> list[str]:
    # Generated replies are too long, and are cut to the length whatever the tokenizer.
    cut = {} if args.data or args.questions or METHODS[args.method].samples else {"--max-length": str(args.length)}
    given = {option: vars(args)[option] for option in _DATA_OPTIONS if vars(args)[option]}
    return [word for pair in (cut | given).items() for word in pair]
