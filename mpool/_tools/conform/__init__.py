"""`mpool conform`: a conformance kit for transports. It calls them directly, each check in a process of its own."""
