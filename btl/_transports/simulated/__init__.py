"""A transport with any layout of devices and ports, which checks its caller and fails on request."""
