"""The heap's mechanism: spans, where a block fits, its life, and the checking mode's patterns."""
