"""Report formats for programs and browsers, each rendered from a `Findings`."""
