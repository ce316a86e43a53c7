"""How a tool fails."""


class ToolError(Exception):
    """Its message goes back to the model, and says what to do differently."""


class RefusedError(ToolError):
    """The tool may not do this."""
