"""Choosing transports, and the gate through which every call reaches one."""
