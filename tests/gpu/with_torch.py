"""On a real GPU: torch takes our registrations for pinned memory, and copies through them asynchronously."""

import pytest
import torch

import mpool

with mpool.Runtime("cuda") as runtime:
    pool, source, target = runtime.pool(), torch.randn(1 << 22), torch.zeros(1 << 22)
    assert not source.is_pinned()
    with pool.register_many([source, target]):
        assert source.is_pinned() and target[100:].is_pinned()
        target.copy_(source.to("cuda", non_blocking=True), non_blocking=True)
        torch.cuda.synchronize()
    assert torch.equal(source, target)
    theirs = torch.ones(1 << 20).pin_memory()
    pool.register(theirs).release()
    with pytest.raises(mpool.RegistrationError):
        pool.register_range(4096, 4096)
    assert torch.ones(8, device="cuda").sum() == 8  # The refusal left no error behind.
assert theirs.is_pinned() and not source.is_pinned()
