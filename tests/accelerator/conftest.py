"""These tests need a process of their own, since a device cannot be removed again."""

import shutil
import sys

import pytest
import simulated
import torch


@pytest.fixture(scope="session")
def device(tmp_path_factory):
    """A CUDA device if there is one, or else a simulated one."""
    if torch.cuda.is_available():
        return "cuda"
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs a CUDA device, or Linux and g++ to simulate a device")
    simulated.install(tmp_path_factory.mktemp("device"))
    return simulated.NAME
