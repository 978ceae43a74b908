"""How the families of models write reasoning and tool calls, and what their templates want to be given."""
