"""These tests need an RDMA adapter, so they are collected only in the guest that run.py starts."""

import os

collect_ignore_glob = [] if os.environ.get("IN_RDMA_GUEST") else ["test_*.py"]
