"""The stand-in for a CUDA device."""

import pytest
import torch
from stand_in_device import GPU


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda there, here: there + here, "same device"),
        (lambda there, here: here[there.long()], "same device"),
        (lambda there, _: there.numpy(), "numpy"),
        (lambda there, _: there.bernoulli(generator=torch.Generator()), "generator"),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake, complaint, stand_in):
    with pytest.raises((RuntimeError, TypeError), match=complaint):
        mistake(torch.ones(2, device=GPU), torch.ones(2))


def test_its_graphs_read_addresses_and_keep_no_tensor_alive(stand_in):
    graph, given = torch.cuda.CUDAGraph(), torch.ones(777, device=GPU)
    graph.capture_begin()
    doubled = 2 * given
    graph.capture_end()
    address = given.data_ptr()
    del given
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()
    other = torch.full([777], 5.0, device=GPU)
    assert other.data_ptr() == address
    graph.replay()
    assert doubled[0].item() == 10 and stand_in.waits.total() == 1
