"""Everything that crosses a process boundary: messages, the study spec, framing, addresses."""
