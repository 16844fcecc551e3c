"""Knowing where an object's bytes are, and whether the pages at an address are still the same ones.

`buffers` and `foreign` find the bytes. `owners` observes the objects that they belong to. `monitors` chooses between
the two ways of seeing unmaps from outside, `userfaultfd` and `hooks`, which relies on `patches` and `machine_code`.
`buffer_ids` asks CUDA about device memory.
"""
