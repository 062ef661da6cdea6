import faiss
import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """These fits are too small for more to help."""
    before = torch.get_num_threads(), faiss.omp_get_max_threads()
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    yield
    torch.set_num_threads(before[0])
    faiss.omp_set_num_threads(before[1])
