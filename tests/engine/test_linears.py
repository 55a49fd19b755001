import pytest
import tiny
import torch

from reflectory.engine.cpu import decoding


@pytest.mark.parametrize("intel", [True, False])
@pytest.mark.parametrize("shape", [(64, 37), (576, 192), (1536, 576), (960, 2560), (96, 20001)])
def test_packed_weights_give_the_plain_product_for_any_number_of_rows(monkeypatch, intel, shape):
    monkeypatch.setattr(decoding, "_is_intel", lambda: intel)
    torch.manual_seed(0)
    layer = torch.nn.Linear(*shape)
    inputs = [torch.randn(1, rows, shape[0]) for rows in (1, 2, 7, 31, 32, 33, 64, 513)]
    expected = [layer(rows) for rows in inputs]
    for threads in (2, 1):
        torch.set_num_threads(threads)
        with torch.inference_mode(), decoding.packed_weights(layer, torch.float32):
            found = [layer(rows) for rows in inputs]
        for product, plain in zip(found, expected, strict=True):
            tiny.assert_close(product, plain, 1e-5)
