"""The command line's entry point."""

import sys
from typing import Annotated

import typer

from casemate.base.errors import CasemateError
from casemate.base.startup import collect_seldom
from casemate.cli import (
    audit,
    backup,
    cloud,
    cve,
    diff,
    fleet,
    freeze,
    host,
    image,
    init,
    key,
    policy,
    release,
    report,
    response,
    rollout,
    run,
    secret,
    suggest,
    workspace,
)
from casemate.cli.common import Policies, default_policies, note, say
from casemate.cli.help import Root

app = typer.Typer(
    cls=Root,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (init, policy, diff, suggest, host, rollout, fleet, cloud, run, response, freeze):
    app.add_typer(module.app)
for name, module in (
    ("secret", secret),
    ("key", key),
    ("image", image),
    ("cve", cve),
    ("audit", audit),
    ("release", release),
    ("workspace", workspace),
    ("backup", backup),
):
    app.add_typer(module.app, name=name, no_args_is_help=True)
app.add_typer(report.app, name="report")


def _print_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from importlib.metadata import version

        from casemate.base.origin import source

        say(f"casemate {version('casemate')}, from {source() or 'an unknown source'}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
]


@app.callback()
def root(context: typer.Context, policies: Policies = None, version: Version = False) -> None:
    """Run AI agents' untrusted code in microVMs, from one folder of YAML policy.

    Examples:
      casemate init sandboxes
      casemate --policies sandboxes/policies up --local
      casemate run --help
    """
    context.obj = policies or default_policies()


def main() -> None:
    collect_seldom()
    try:
        app(prog_name="casemate")
    except CasemateError as error:
        note(f"casemate: {error}")
        sys.exit(error.exit_status)
    except ImportError as error:
        note(f"casemate: the installation in {sys.prefix} is incomplete; reinstall it: {error}")
        sys.exit(2)
    except OSError as error:
        note(f"casemate: {error}")
        sys.exit(2)
