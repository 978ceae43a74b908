"""Ready-made tools."""

from burnish.chat.tools import Toolbox

BUILT_IN: dict[str, Toolbox] = {}
