"""The `kvlink` tool."""
