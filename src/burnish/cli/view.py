"""`burnish view`."""

import argparse
from pathlib import Path

from burnish.core.errors import BurnishError

USAGE = (
    "RUN... [--port N] [--host ADDRESS] [--html FILE]",
    "Show runs in a browser, live while they train, or write them to one page that needs nothing else.",
)
LOOPBACK = "127.0.0.1"


def view_command(words: list[str]) -> None:
    given = _parser().parse_intermixed_args(words)

    from burnish.viewer.reading import Confined

    folders = list({folder.path: folder for folder in map(Confined, given.runs)}.values())
    for folder in folders:
        if not folder.holds_run and (inner := sorted(folder.path.glob("*/run.json"))):
            raise BurnishError(f"{folder.path} is a folder of runs. Name some of them, such as {inner[0].parent}.")
        folder.about()
    if given.html is not None:
        if given.port is not None or given.host is not None:
            raise BurnishError("--html writes a file and serves nothing. Drop --port and --host.")
        if given.html.suffix.lower() not in (".html", ".htm") or given.html.expanduser().is_dir():
            raise BurnishError(f"--html needs the name of an .html file, not {given.html}. Try --html report.html.")

        from burnish.viewer.report import write_report

        count, whole = write_report(folders, given.html.expanduser())
        print(f"Wrote {given.html}, with {'all' if whole else 'a sample of'} {count:,} episodes")
        return

    from burnish.viewer.server import Routes, listen, serve

    host = given.host or LOOPBACK
    with listen(host, given.port) as listener:
        routes = Routes(folders, host)
        shown = {"0.0.0.0": LOOPBACK, "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        print(f"Open http://{shown}:{listener.getsockname()[1]}/?token={routes.token} (Ctrl-C ends it)", flush=True)
        serve(routes, listener)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("burnish view", description=USAGE[1])
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run's folder; several are overlaid")
    parser.add_argument("--port", metavar="N", type=int, help="to listen on [8787, or any if that is taken]")
    parser.add_argument("--host", metavar="ADDRESS", help=f"to listen on [{LOOPBACK}: this machine alone]")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write one self-contained report, and serve nothing")
    return parser
