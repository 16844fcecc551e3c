"""What a process or a runtime has one of: the tables, call sites, operations in flight, and their fate at a fork."""
