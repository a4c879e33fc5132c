"""The `cnnx` command and its subcommands."""

import json
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import cnnx
from cnnx.cli import bench, evaluate, export, inspect, optimize, quantize, run, verify


class _JsonErrorGroup(TyperGroup):
    """With `--json`, print a usage error as a JSON document too."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        context.meta["is_json"] = "--json" in arguments
        return self._call_reporting_errors(context, super().parse_args, arguments)

    def invoke(self, context: Any) -> Any:
        return self._call_reporting_errors(context, super().invoke)

    def _call_reporting_errors(self, context: Any, method: Any, *arguments: Any) -> Any:
        try:
            return method(context, *arguments)
        except typer.TyperException as error:
            if context.meta["is_json"]:
                print(json.dumps({"error": error.format_message()}, indent=2))
            raise


app = typer.Typer(
    cls=_JsonErrorGroup,
    help="Export TensorFlow models to verified, optimized ONNX files.",
    epilog="Exit status: 0 success, 1 a check failed, 2 invalid or unsupported input.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("export")(export.export_model)
app.command("verify")(verify.verify_model)
app.command("optimize")(optimize.optimize_model)
app.command("run")(run.run_model)
app.command("inspect")(inspect.inspect_model)
app.command("bench")(bench.benchmark_models)
app.command("quantize")(quantize.quantize_model)
app.command("evaluate")(evaluate.evaluate_models)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cnnx {cnnx.__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Show the version and exit.")


@app.callback()
def _declare_options(version: Annotated[bool, _VERSION] = False) -> None:
    pass
