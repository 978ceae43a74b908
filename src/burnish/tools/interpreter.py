"""The `python` tool runs the policy's code in the sandbox."""

import dataclasses
import re
import textwrap
from collections.abc import Sequence

from burnish.chat.tools import Tool, Toolbox, ToolError, as_tool
from burnish.sandbox.sandbox import Sandbox

# This program runs code as a notebook's cell does, and prints a final expression. Its errors show no local path.
_CELL = """
def _run(source):
    import ast, sys
    try:
        body = ast.parse(source, "<code>").body
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
        exec(compile(ast.Module(body, []), "<code>", "exec", dont_inherit=True), globals())
        value = last and eval(compile(ast.Expression(last), "<code>", "eval"), globals())
        if value is not None:
            print(value)
    except Exception as error:
        import traceback
        lines = [at for frame, at in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == "<code>"]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        where = f"Line {line}: {''.join(source.splitlines()[line - 1 : line]).strip()}\\n" if line else ""
        what = error.msg if isinstance(error, SyntaxError) else str(error)
        sys.exit(f"{where}{type(error).__name__}: {what}".rstrip(": "))
"""


class Python(Toolbox, Sandbox):
    """Let the policy run Python in a sandbox. Each call is a new process."""

    name = "python"

    async def tools(self) -> Sequence[Tool]:
        return [dataclasses.replace(as_tool(self.python), timed=True)]

    async def python(self, code: str) -> str:
        """Run Python code and return what it prints.

        Args:
            code: A whole program.
        """
        fenced = re.fullmatch(r"```\w*\n(.*)```", code.strip(), re.DOTALL)
        source = textwrap.dedent(fenced[1] if fenced else code).strip()
        outcome = await self.run(f"{_CELL}_run({source!a})\n")
        printed = outcome.stdout.rstrip()
        if outcome.clean:
            return printed or "Nothing was printed."
        if outcome.timed_out:
            cause = f"The code did not finish within {self.timeout:g} seconds."
        elif outcome.output_full:
            cause = "The code printed too much."
        else:
            cause = outcome.stderr[-1000:].strip() or f"The code ended with status {outcome.status}."
        raise ToolError(f"{printed}\n{cause}" if printed else cause)
