"""MCP and SMCP servers. Only `peer` and `stdio` import the SDK, which is slow to load."""
