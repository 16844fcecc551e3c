"""The cuda transport: its device, the contexts that it uses, and fences on the work queued in them."""
