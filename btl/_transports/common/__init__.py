"""Base classes and library loading that several shipped transports share."""
