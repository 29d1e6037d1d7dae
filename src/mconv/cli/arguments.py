"""The arguments and help of the `mconv` command. It imports nothing heavy, so that `--help` is quick."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from mconv.converters.registry import FORMATS, TARGET_SUFFIXES, TARGETS
from mconv.support.presets import PRESETS
from mconv.support.wording import alternatives

_PATH = click.Path(readable=False)  # for shell completion; a missing file is exit 3, not wrong usage


def _path(name: str, **settings: Any) -> click.Parameter:
    return click.Argument([name], type=_PATH, **settings)


def _option(flag: str, metavar: str, text: str, *names: str, **settings: Any) -> click.Parameter:
    if metavar.startswith(("FILE", "DIR")):
        settings["type"] = _PATH
    return click.Option([flag, *names], metavar=metavar, help=text, **settings)


def _repeatable(flag: str, name: str, metavar: str, text: str) -> click.Parameter:
    return _option(flag, metavar, text, name, multiple=True)


_shapes = _repeatable("--input-shape", "input_shapes", "NAME=1,3,H,W", "Batch first. H, ? and 28..1024 are dynamic.")
_trust = click.Option(["--trust-source"], is_flag=True, help="Load a PyTorch file, although it can hold code.")
_selection = [
    _shapes,
    _repeatable("--input-tensor", "input_tensors", "NAME", "Start at this tensor."),
    _repeatable("--output-tensor", "output_tensors", "NAME", "Stop at this tensor."),
    _repeatable("--fix-input", "fix_inputs", "NAME=VALUE", "Make an input a constant: numbers, or a .npy file."),
    _option("--weights", "FILE", "The weights, if they are not beside the graph."),
    _trust,
]
_writing = [
    click.Option(
        ["--precision"],
        type=click.Choice(["keep", "fp32", "fp16", "int8"]),
        default="keep",
        show_default=True,
        help="How weights are stored. int8 also rounds activations.",
    ),
    _option("--opset", "N", "ONNX opset.  [default: 17, or what the model needs]", type=int),
    _option("--ncnn-release", "YYYYMMDD", "Use only the layers and params of this release of ncnn.", type=int),
    _option(
        "--compressed-weights",
        "fast|exact",
        "Run int8 and int4 weights on kernels that round activations, or not.  [default: fast for decoders]",
    ),
    click.Option(["--check/--no-check"], default=True, show_default=True, help="Run source and target, and compare."),
]
_devices = [
    _repeatable("--device", "devices", "arm|vulkan", "Also run an ncnn target as a phone does, in fp16."),
    _option("--device-python", "PATH", "The interpreter for the device, such as an emulated ARM one."),
    click.Option(["--fp32-only"], is_flag=True, help="The ncnn target never runs in fp16, so do not simulate a phone."),
]
_presets = f"[NAME=]{'|'.join(PRESETS)}"
_checking = [
    _repeatable("--input-range", "input_ranges", "[NAME=]LOW..HIGH", "The values that an input takes."),
    _repeatable("--input", "inputs", "NAME=FILE", "Test on a .npy or .npz file, an image, or a folder of them."),
    _option("--samples", "N", "Inputs for each range of values.  [default: 2, or all that are given]", type=int),
    _option("--seed", "N", "Picks the generated inputs.", type=int, default=0),
    _option("--tolerance", "LIMIT", "fp32, fp16, int8, or the largest error as a share of an output's spread."),
    _option("--min-cosine", "X", "Judge outputs by their cosine instead.", type=float),
    _option("--min-top-1", "SHARE", "The best class must agree on this share of the samples.", type=float),
    _option("--top-k", "K", "How many of the best classes to compare.", type=int, default=5, show_default=True),
    _option("--timeout", "SECONDS", "For each run of a model.  [default: 900]", type=float),
    *_devices,
    _repeatable("--preprocess", "preprocess", _presets, "The target takes RGB from 0 to 255, and applies this recipe."),
    _repeatable("--mean", "mean", "NAME=R,G,B", "The target subtracts this from its input."),
    _repeatable("--scale", "scale", "NAME=R,G,B", "The target then divides by this."),
    click.Option(["--reverse-channels"], is_flag=True, help="The target first swaps RGB and BGR."),
    _repeatable("--rename", "rename", "OLD=NEW", "The name of an input or output in the target."),
    _option("--port-names", "keep|numbered", "With numbered, the target's ports are in0, in1, out0 and so on."),
    _repeatable("--channels-first", "channels_first", "NAME", "This port has its channels first in the target."),
    _option("--report", "FILE.html", "Write the check as a web page."),
    _option("--junit", "FILE.xml", "Write the check for a CI server."),
    _option("--save-reference", "FILE.npz", "Keep the source's inputs and outputs, for checks without it."),
]
_reduce = _option("--reduce", "DIR", "On a mismatch, write the smallest part that shows it into this new folder.")
_conversion = [
    *_selection,
    *_writing,
    _repeatable("--calibrate", "calibrate", "NAME=FOLDER", "Samples from which int8 takes its ranges."),
    _repeatable("--keep-float", "keep_float", "LAYER", "Exempt a layer from fp16 and int8."),
    click.Option(["--c-headers"], is_flag=True, help="Beside NAME.param.bin, write its blob ids and bytes as headers."),
    *_checking,
    _reduce,
]
_resolving = [
    _option("--models", "DIR", "Where a pipeline's models are.  [default: beside the descriptor]"),
    _repeatable("--bind", "bind", "NAME=FILE", "The file for one of a pipeline's models."),
]
_many = [
    click.Option(["--to"], type=click.Choice(list(TARGETS)), required=True, help="The format to write."),
    _option("--out", "DIR", "Where to write.", "folder", required=True),
    _option("--jobs", "N", "How many models to convert at a time.  [default: half the cores]", type=int),
    *_writing,
    _trust,
]
_common = [
    _repeatable("--plugin", "plugins", "FILE.py", "Describes custom ncnn layers."),
    click.Option(["--verbose", "-v"], is_flag=True, help="Also show the notes that ask nothing of you."),
    click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object; all else goes to stderr."),
]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="mconv")
def group() -> None:
    """Convert models between OpenVINO IR, ncnn and ONNX, or from TFLite, PyTorch and Paddle, and check the result
    in the real runtimes.

    \b
    Exit codes: 0 done and equivalent, 1 not equivalent, 2 wrong usage,
    3 cannot read, convert or write, 4 the check could not decide.
    """


def _command(
    name: str,
    summary: str,
    example: str,
    *parameters: click.Parameter,
    action: str = "",
    parent: click.Group = group,
    **fixed: Any,
) -> None:
    """`action`, or else `name`, is the function in `mconv.cli.actions` that does the work."""

    def run(**arguments: Any) -> None:
        from mconv.cli import actions

        if name in ("convert", "check") and (record := os.environ.get("MCONV_RECORD")):
            from mconv.cli import make

            sys.exit(make.run(getattr(actions, action or name), record, arguments))
        sys.exit(actions.run(getattr(actions, action or name), **arguments, **fixed))

    # The commands share their options, as making each anew would delay every start.
    epilog = f"\b\nExample:\n  mconv {example}"
    parent.add_command(click.Command(name, callback=run, params=[*parameters, *_common], help=summary, epilog=epilog))


_command(
    "convert",
    f"Convert SOURCE to the format of TARGET: {alternatives(TARGET_SUFFIXES)}.",
    "convert model.xml model.onnx",
    _path("source"),
    _path("target"),
    *_conversion,
)
for _source, _target in [(a, b) for a in FORMATS.values() for b in TARGETS.values() if a is not b]:
    _command(
        f"{_source.key}2{_target.key}",
        f"Convert {_source.name} to {_target.name}. TARGET defaults to SOURCE with the new suffix.",
        f"{_source.key}2{_target.key} model{_source.suffix}",
        _path("source"),
        _path("target", required=False),
        *_conversion,
        action="convert",
        expected=_source.key,
        to=_target.key,
    )
_command(
    "check",
    "Tell whether two models compute the same. FIRST may be a saved reference.",
    "check model.onnx model.param",
    _path("first"),
    _path("second", required=False),
    *_selection,
    *_checking,
    _reduce,
)
_command(
    "inspect",
    "Show a model and what blocks each target, or a pipeline's stages.",
    "inspect model.xml --layers",
    _path("source"),
    *_selection,
    click.Option(["--layers", "with_layers"], is_flag=True, help="List every layer with its shapes."),
    click.Option(["--snippet"], type=click.Choice(["python", "cpp"]), help="Print only the code that runs the model."),
    _repeatable("--preprocess", "preprocess", _presets, "A snippet for ncnn applies this recipe to the pixels."),
    _repeatable("--mean", "mean", "NAME=R,G,B", "A snippet for ncnn subtracts this from the pixels."),
    _repeatable("--scale", "scale", "NAME=R,G,B", "It then divides by this."),
    click.Option(["--reverse-channels"], is_flag=True, help="It first swaps RGB and BGR."),
    *_resolving,
)
_command(
    "synth",
    "Copy an ncnn graph cleanly to TARGET.param, with random weights.",
    "synth graph.param filled.param",
    _path("source"),
    _path("target"),
    _shapes,
    click.Option(["--seed"], type=int, default=0, show_default=True, help="Picks the weights."),
)
_command(
    "batch",
    "Convert many files, or all models below folders.",
    "batch models --to ncnn --out build --junit build/models.xml",
    _path("sources", nargs=-1, required=True),
    *_many,
    *_devices,
    _option("--options", "FILE.toml", "Options for single models."),
    _option("--junit", "FILE.xml", "Write one test case for each model."),
    _option("--scheduler", "ADDRESS", "Run on this Dask cluster."),
    click.Option(["--force"], is_flag=True, help="Also convert what has not changed."),
)


@group.command(epilog="\b\nExample, in a Makefile:\n  include $(shell mconv rules)")
def rules() -> None:
    """Print the path of the rules for make."""
    from pathlib import Path

    click.echo(Path(__file__).with_name("rules.mk"))


@group.command("up-to-date", hidden=True)
@click.argument("folder", type=_PATH)
def up_to_date(folder: str) -> None:
    """For the make rules: list the results whose records in FOLDER still hold."""
    from mconv.cli import make

    make.print_up_to_date(folder)


@group.group(epilog="\b\nExample:\n  mconv pipeline export camera.txt camera.json")
def pipeline() -> None:
    """Export, convert or fuse the models of a pipeline descriptor."""


_command(
    "export",
    "Write a descriptor as JSON (TARGET.json), or JSON as a descriptor.",
    "pipeline export camera.txt camera.json",
    _path("source"),
    _path("target"),
    *_resolving,
    action="export_pipeline",
    parent=pipeline,
)
_command(
    "convert",
    "Convert every model, copy the assets, and write a new descriptor.",
    "pipeline convert camera.txt --models models --to ncnn --out build",
    _path("source"),
    *_resolving,
    *_many,
    click.Option(["--skip-missing"], is_flag=True, help="Go on without the models that are not there."),
    action="convert_pipeline",
    parent=pipeline,
)
_command(
    "fuse",
    "Join the stages of a group into one model.",
    "pipeline fuse camera.txt night.onnx --group night --wire encoder:output_0=unet:input_0",
    _path("source"),
    _path("target"),
    _option("--group", "NAME", "As `mconv inspect` lists it. Needed if there are several."),
    _repeatable("--wire", "wires", "STAGE:OUT=STAGE:IN", "Feed an input from an earlier stage."),
    *_resolving,
    _repeatable("--input-shape", "input_shapes", "STAGE:IN=1,3,H,W", "Without STAGE, an input of the first."),
    _trust,
    *_writing,
    *_checking,
    action="fuse_pipeline",
    parent=pipeline,
)
