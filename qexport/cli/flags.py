"""Puts the library's advice in the command line's terms: flags, where it names Python arguments."""

import re

_ALONE = r"(?<![^\s(`])"  # not inside a path, such as that of a run named after its settings
# In order: whole phrases first, then single arguments.
_REWRITES = (
    (r"[Pp]ass calibration= \(.*?\),", "Give --calibration a JSON Lines or Parquet file,"),
    (r"give a forward_loop as the calibration", "calibrate from Python"),
    (r"Pass `api_key`, or set", "Set"),
    (r"Use recalibrate\(\) to .* another recipe", "Leave --recipe out, or name the plain model"),
    (r"; call qexport\.quantize\(\) first", "; give --recipe"),
    (r"Call qexport\.quantize\(model, recipe\)( first)?", "Give --recipe"),
    (r"(Load \w+ \w* ?afresh and c|C)all qexport\.quantize\(model, '(.*?)'\)", r"Give --recipe \2"),
    (r"quantize with qexport\.quantize", "quantize the plain model with --recipe"),
    (r"qexport\.quantize does", "--recipe does"),
    (r"first call qexport\.fold_weights\(model\)", "start from an export with --no-keep-attrs"),
    (r"Call qexport\.recalibrate\(model\)", "Add --recalibrate"),
    (r"call qexport\.recalibrate\(model\)", "add --recalibrate"),
    (r"Set model\.config\.(\w+) = ", r"In config.json, set \1 to "),
    (r"load it with qexport\.load_dequantized", "name that checkpoint as the model"),
    (r"with qexport\.find_mismatch", "from Python"),
    (r"Call verify without an engine", "Leave --url out"),
    (r"Run verify\(\)", "Run qexport verify"),
    (r"this export's `save`|`?Export\.save`?", "qexport export"),
    (r'has neither in_flight="keep" nor flush_cache=False', "has no --in-flight keep"),
    (rf"{_ALONE}keep_attrs=True", "--keep-attrs"),
    (rf"{_ALONE}keep_attrs=False", "--no-keep-attrs"),
    (rf"{_ALONE}dtype=torch\.", "--dtype "),
    (rf"""{_ALONE}(layout|like|transport|device|in_flight)=["'](.*?)["']""", r"`\1` \2"),
    (rf"{_ALONE}(like|recipe|calibration|tokenizer)=(?!\w)", r"`\1`"),
    (r"\bconnect (with|without) `", r"run it \1 `"),
)
_ARGUMENT = re.compile(
    "`(layout|like|recipe|calibration|tokenizer|url|timeout|transport|directory|device|address|port"
    "|in_flight|bucket_size)`"
)


def in_flags(message: str) -> str:
    for pattern, replacement in _REWRITES:
        message = re.sub(pattern, replacement, message)
    return _ARGUMENT.sub(lambda name: f"--{name[1].replace('_', '-')}", message)
