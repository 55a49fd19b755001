import subprocess
import sys

import pytest
import tiny
import torch

from reflectory.engine.cpu import products


@pytest.fixture(params=["Intel", "AMD", "Apple"])
def maker(request, monkeypatch):
    monkeypatch.setattr(products, "_is_made_by", request.param.__eq__)


@pytest.mark.parametrize("shape", [(64, 37), (576, 192), (1536, 576), (960, 2560), (96, 20001)])
def test_packed_weights_give_the_plain_product_for_any_number_of_rows(maker, shape):
    torch.manual_seed(0)
    layer = torch.nn.Linear(*shape)
    inputs = [torch.randn(1, rows, shape[0]) for rows in (1, 2, 7, 31, 32, 33, 64, 513)]
    expected = [layer(rows) for rows in inputs]
    for threads in (2, 1):
        torch.set_num_threads(threads)
        with torch.inference_mode(), products.packed_weights(layer, torch.float32):
            found = [layer(rows) for rows in inputs]
        for product, plain in zip(found, expected, strict=True):
            tiny.assert_close(product, plain, 1e-5)


def test_weights_packed_in_bfloat16_give_autocasts_product():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(96, 80), torch.randn(1, 5, 96)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        expected = layer(rows)
        with products.packed_weights(layer, torch.bfloat16):
            found = layer(rows)
    assert found.dtype == torch.bfloat16
    tiny.assert_close(found.float(), expected.float(), 1e-2)


@pytest.mark.parametrize("biases", [(True,) * 3, (False,) * 3, (True, False, True)])
def test_fused_layers_give_their_own_products_whatever_they_are_asked(maker, biases):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(24, *own) for own in zip((40, 8, 8), biases, strict=True)]
    block = torch.nn.ModuleDict(dict(zip(products.SIBLINGS[0], layers, strict=True)))
    inputs = torch.randn(1, 5, 24), torch.randn(1, 5, 24), torch.randn(3, 24)
    asked = [(layers[a], inputs[b]) for a, b in torch.randint(3, (100, 2)).tolist()]
    with torch.inference_mode():
        expected = [layer(rows) for layer, rows in asked]
        with products.packed_weights(block, torch.float32):
            for (layer, rows), plain in zip(asked, expected, strict=True):
                found = layer(rows)
                assert found.is_contiguous()
                tiny.assert_close(found, plain, 1e-5)
                found.zero_()  # as a model may


@pytest.mark.parametrize("rows", [(0,), (1,), (1, 33), (2, 70)])
def test_a_product_is_the_plain_one_however_its_parts_lie_in_memory(maker, rows):
    torch.manual_seed(0)
    weight, bias, wide = torch.randn(300, 300), torch.randn(300), torch.randn(*rows, 600)
    for given in (wide[..., :300], wide[..., ::2], wide[..., :1].expand(*rows, 300)):
        for rest in ([weight, bias], [weight.T], [weight.T, bias]):
            expected = torch.nn.functional.linear(given, *rest)
            torch.testing.assert_close(products.product(given, *rest), expected, atol=1e-3, rtol=0)


PACKING_AGAIN = """
from reflectory.engine.cpu.allocation import keep_freed_memory
keep_freed_memory()
import psutil, torch
from reflectory.engine.cpu.products import packed_weights
network = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(32)))
before = psutil.Process().memory_info().rss
for _ in range(3):
    with torch.inference_mode(), packed_weights(network, torch.float32):
        network(torch.ones(2, 1024))
print((psutil.Process().memory_info().rss - before) / (32 * 4 * 1024**2))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc is told to keep freed memory")
def test_the_memory_of_packed_weights_is_given_back():
    kept = subprocess.check_output([sys.executable, "-c", PACKING_AGAIN], text=True)
    assert float(kept) < 0.5  # of the weights
