"""Chat templates, and the formats in which models write thoughts and tool calls."""
