"""Tests for `leakcheck pytest --leakcheck`, of which those with "leaks" in their names leave handles."""

import pytest
from mpi4py import MPI


@pytest.fixture(scope="module")
def communicator():
    made = MPI.COMM_WORLD.Split()
    yield made
    made.Free()


def test_frees(communicator):
    communicator.Dup().Free()


@pytest.mark.parametrize("turn", [0, 1])
def test_leaks_a_shared_handle(communicator, turn):
    for _ in range(2):
        communicator.Get_group()


@pytest.mark.allow_leaks
def test_is_allowed():
    MPI.Info.Create()
