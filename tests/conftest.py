import pytest
import torch


@pytest.fixture
def x():
    """A batch the size of the digits; it also seeds whatever the test draws next."""
    torch.manual_seed(0)
    return torch.randn(32, 64)
