"""The bottom layer: errors, settings, arguments, alignment, libc and interrupt safety. It knows no table."""
