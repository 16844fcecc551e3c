"""The ofi transport: libfabric's domains as devices, and put and get between processes."""
