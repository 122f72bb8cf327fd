import pytest
import torch


@pytest.fixture
def gpu():
    """The device for the Triton kernels: a real one if there is one, or else the CPU in emulation."""
    pytest.importorskip("triton")
    from scripts.gpu_checks.emulator import emulated_gpu

    torch.manual_seed(0)
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        with emulated_gpu():
            yield torch.device("cpu")
