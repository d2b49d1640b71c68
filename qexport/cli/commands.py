"""Each command's arguments and help. The work is in `actions`, which is slow to import."""

import enum
import functools
import importlib.metadata
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qexport.cli.terminal import Outcome, Terminal, run

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _choices(*values: str) -> Any:
    return enum.StrEnum("Choice", {value: value for value in values})


Layout = _choices("folded", "compressed-tensors", "modelopt", "fp8", "mxfp4")
Dtype = _choices("bfloat16", "float16", "float32")
Engine = _choices("vllm", "sglang", "lmdeploy", "ms-swift")
InFlight = _choices("wait", "abort", "keep")
Probed = _choices("auto", "cuda-ipc", "shared-memory", "broadcast", "directory")

_PATHS_OR_NAMES = ("model", "checkpoint", "recipe", "like", "tokenizer")
_MODEL = "A hub name or a folder: plain, quantized, or saved with ModelOpt state."
_RECIPE = "A name from `qexport recipes`, a YAML file, or one of ModelOpt's recipes."
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL)]
Recipe = Annotated[
    str | None, Option(metavar="R", help=f"{_RECIPE} Or a quantized checkpoint, for its scales.")
]
Like = Annotated[
    str | None,
    Option(
        metavar="CHECKPOINT",
        help="A quantized checkpoint whose layout, names and dtypes to take. For a model without"
        " quantizers, it is the recipe too.",
    ),
]
Calibration = Annotated[
    Path | None, Option(metavar="FILE", help="A JSON Lines or Parquet file of texts or chats.")
]
Tokenizer = Annotated[
    str | None, Option(metavar="T", help="For --calibration. By default, the model's own.")
]
Recalibrate = Annotated[
    bool, Option("--recalibrate", help="Measure the amax of a quantized model's weights afresh.")
]
LayoutOption = Annotated[
    Layout | None,  # type: ignore[valid-type]
    Option(help="How the engine gets the weights. By default folded, or a quantized checkpoint's."),
]
DtypeOption = Annotated[Dtype | None, Option(help="By default, the model's own.")]  # type: ignore[valid-type]
KeepAttrs = Annotated[
    bool, Option(help="When folded, keep the amax that an engine needs to quantize activations.")
]
Device = Annotated[str, Option(help="Where the model is loaded and calibrated.")]
Versions = Annotated[Path, Argument(metavar="DIRECTORY", help="Written by a VersionDirectory.")]
Transport = Annotated[
    str, Option(help="auto, cuda-ipc, shared-memory, broadcast, directory or http.")
]
SendingDevice = Annotated[str | None, Option(help="Where the weights are sent from, such as cuda.")]
Address = Annotated[str | None, Option(help="This host's, for a broadcast.")]
Port = Annotated[
    int, Option(min=0, max=65535, help="For a broadcast. By default, any that is free.")
]
SharedFolder = Annotated[Path | None, Option(help="A folder that the engine sees too.")]
Seconds = Annotated[float, Option(help="The longest wait, in seconds.")]
Json = Annotated[bool, Option("--json", help="Print the result, or the error, as JSON.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Show other libraries' warnings, and tracebacks.")
]


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  qexport {line}" for line in lines)


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: str(v) if isinstance(v, enum.Enum) else v for k, v in arguments.items()}


def _with_home(arguments: dict[str, Any]) -> dict[str, Any]:
    """With `~` expanded: a shell leaves it in `--like=~/x`, and in quotes."""
    from qexport.arguments import user_name, user_path

    def expanded(name: str, value: Any) -> Any:
        if isinstance(value, Path):
            return user_path(value)
        return user_name(value) if name in _PATHS_OR_NAMES and value is not None else value

    return {name: expanded(name, value) for name, value in arguments.items()}


def _check_early(arguments: dict[str, Any]) -> None:
    """What `connect` would refuse only once a model has been loaded."""
    if "url" in arguments:
        from qexport.arguments import check_choice, check_timeout
        from qexport.engines.credentials import parse_url

        arguments["timeout"] = check_timeout(arguments["timeout"])
        for url in arguments["url"] or ():
            parse_url(url)
        if arguments["url"]:
            from qexport.engines.connect import TRANSPORTS

            check_choice("`transport`", arguments["transport"], TRANSPORTS)


def _act(name: str, arguments: dict[str, Any]) -> None:
    """Hand a command's arguments to the action of that name."""
    as_json, verbose = arguments.pop("as_json"), arguments.pop("verbose")

    def work(terminal: Terminal) -> Outcome:
        plain = _with_home(_plain(arguments))
        _check_early(plain)
        with terminal.stage("Starting"):
            from qexport.cli import actions

        return getattr(actions, name)(terminal, **plain)

    raise typer.Exit(run(work, as_json=as_json, verbose=verbose))


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("qexport"))
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Export fake-quantized weights to an inference engine, exactly and fast.

    The exit code is 0 on success, 1 after a refusal or a failure, and 2 for a mistyped command.
    """


@app.command(
    epilog=_examples(
        "export Qwen/Qwen3-8B out --recipe int4_w4a16 --layout compressed-tensors",
        "export ./model out --recipe fp8 --layout modelopt --calibration texts.jsonl",
        "export ./trained-with-modelopt out",
        "export ./fine-tuned out --like Qwen/Qwen3-8B-FP8",
    )
)
def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder, or an earlier export.")],
    recipe: Recipe = None,
    layout: LayoutOption = None,
    like: Like = None,
    calibration: Calibration = None,
    tokenizer: Tokenizer = None,
    recalibrate: Recalibrate = False,
    keep_attrs: KeepAttrs = True,
    dtype: DtypeOption = None,
    device: Device = "cpu",
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Quantize a model and save it as a checkpoint that an engine loads."""
    _act("export", dict(locals()))


@app.command(
    epilog=_examples(
        "plan Qwen/Qwen3-30B-A3B --recipe nvfp4_experts --layout modelopt",
        "plan ./config.json --recipe fp8_block --layout fp8 --all",
        "plan out",
    )
)
def plan(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A hub name, a folder, a config.json or a saved export."),
    ],
    recipe: Recipe = None,
    layout: LayoutOption = None,
    like: Like = None,
    keep_attrs: KeepAttrs = True,
    dtype: DtypeOption = None,
    every_tensor: Annotated[
        bool, Option("--all", help="List every tensor, not one line for all layers and experts.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show names, formats, sizes, what stays unquantized, and refusals, without the weights."""
    _act("plan", dict(locals()))


@app.command(
    epilog=_examples(
        "send out --engine vllm --url http://127.0.0.1:8000",
        "send out --engine sglang --url http://127.0.0.1:30000 --url http://127.0.0.1:30001",
        "send ./fine-tuned --like Qwen/Qwen3-8B-FP8 --engine vllm --url http://127.0.0.1:8000",
    )
    + "\n\nAn API key is read from QEXPORT_API_KEY."
)
def send(
    checkpoint: Annotated[
        str,
        Argument(metavar="CHECKPOINT", help="A saved export, a quantized checkpoint or a model."),
    ],
    engine: Annotated[Engine, Option()],  # type: ignore[valid-type]
    url: Annotated[list[str], Option(metavar="U", help="Repeat it for several replicas.")],
    like: Like = None,
    version: Annotated[int | None, Option(min=0, help="By default, the engine's plus one.")] = None,
    transport: Transport = "auto",
    directory: SharedFolder = None,
    in_flight: Annotated[InFlight, Option(help="What running requests do.")] = InFlight.wait,  # type: ignore[valid-type]
    bucket_size: Annotated[int | None, Option(min=1, help="The bytes sent at a time.")] = None,
    device: SendingDevice = None,
    address: Address = None,
    port: Port = 0,
    timeout: Seconds = 600,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Update running engines with a checkpoint."""
    _act("send", dict(locals()))


@app.command(
    epilog=_examples(
        "verify out",
        "verify out --model Qwen/Qwen3-8B --recipe int4_w4a16",
        "verify out --model ./trained-with-modelopt",
        "verify out --url http://127.0.0.1:8000",
    )
    + "\n\nAn API key is read from QEXPORT_API_KEY."
)
def verify(
    export: Annotated[Path, Argument(metavar="EXPORT", help="A saved export.")],
    model: Annotated[str | None, Option(help=f"What it was made from. {_MODEL}")] = None,
    recipe: Recipe = None,
    like: Like = None,
    calibration: Calibration = None,
    tokenizer: Tokenizer = None,
    recalibrate: Recalibrate = False,
    device: Device = "cpu",
    url: Annotated[
        list[str] | None, Option(metavar="U", help="An engine that should hold it. Repeatable.")
    ] = None,
    engine: Annotated[Engine, Option(help="Only vLLM's plugin can be read.")] = Engine.vllm,  # type: ignore[valid-type]
    transport: Transport = "auto",
    directory: SharedFolder = None,
    timeout: Seconds = 600,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check that an export is whole and finite, and equals a model or what an engine holds."""
    _act("verify", dict(locals()))


@app.command(
    epilog=_examples(
        "doctor",
        "doctor --recipe nvfp4 --engine vllm --url http://127.0.0.1:8000",
    )
    + "\n\nAn API key is read from QEXPORT_API_KEY."
)
def doctor(
    engine: Annotated[Engine | None, Option()] = None,  # type: ignore[valid-type]
    url: Annotated[
        list[str] | None, Option(metavar="U", help="An engine, which is left as it is. Repeatable.")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="R", help=f"By default, every format is checked. {_RECIPE}")
    ] = None,
    device: Annotated[str | None, Option(help="By default, the GPU if there is one.")] = None,
    transport: Annotated[Probed, Option(help="The one to try on the engine.")] = Probed.auto,  # type: ignore[valid-type]
    directory: SharedFolder = None,
    timeout: Annotated[float, Option(help="The longest that a check may take, in seconds.")] = 600,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check this machine, and running engines, before a long job."""
    arguments = _plain(dict(locals()))
    del arguments["as_json"]
    from qexport.cli.doctor import doctor as work

    raise typer.Exit(run(functools.partial(work, **arguments), as_json=as_json, verbose=verbose))


@app.command(epilog=_examples("recipes", "recipes --json"))
def recipes(as_json: Json = False) -> None:
    """List the recipes that come with qexport, and when to choose each."""

    def work(terminal: Terminal) -> Outcome:
        from qexport.training.loaders.recipes import shipped_recipes

        found = shipped_recipes()
        lines = (
            textwrap.fill(text, 100, initial_indent=f"{name:15}", subsequent_indent=" " * 15)
            for name, text in found.items()
        )
        return Outcome("\n".join(lines), found)

    raise typer.Exit(run(work, as_json=as_json, verbose=False))


@app.command(epilog=_examples("versions updates/"))
def versions(directory: Versions, as_json: Json = False, verbose: Verbose = False) -> None:
    """List the snapshots and deltas in a directory of versions."""
    _act("versions", dict(locals()))


@app.command(epilog=_examples("rebuild updates/ out", "rebuild updates/ out --version 120"))
def rebuild(
    directory: Versions,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder, or an earlier export.")],
    version: Annotated[int | None, Option(help="By default, the newest.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Make an ordinary checkpoint of a version, from a snapshot and its deltas."""
    _act("rebuild", dict(locals()))


@app.command(epilog=_examples("prune updates/ --keep 10"))
def prune(
    directory: Versions,
    keep: Annotated[int, Option(min=1, help="How many of the newest versions stay.")],
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Delete old versions from a directory of versions."""
    _act("prune", dict(locals()))
