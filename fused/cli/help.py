"""A command's `--help`, which names arguments by what they are rather than by Python's types."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return ["[OPTIONS]", *map(_usage, arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, kind in (("Arguments", "argument"), ("Options", "option")):
            rows = [_row(each) for each in self.get_params(ctx) if each.param_type_name == kind]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _usage(argument: Any) -> str:
    name = str(argument.metavar) + "..." * (argument.nargs != 1)
    return name if argument.required else f"[{name}]"


def _row(parameter: Any) -> tuple[str, str]:
    names = [*sorted(parameter.opts, key=len), *parameter.secondary_opts]
    flags = ", ".join(name for name in names if name.startswith("-"))
    default = parameter.show_default
    if not isinstance(default, str):
        default = None if getattr(parameter, "is_flag", False) else parameter.default
    text = parameter.help + (f" Default: {default}." if default else "")
    return f"{flags} {parameter.metavar or ''}".strip(), text
