"""With `freeze`, work on weights is done once, and again whenever they change."""

import gc

import torch
from superopt._prepared import Prepared
from torch.testing import assert_close


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Parameter(torch.randn(32, 512)), torch.nn.Parameter(torch.randn(512, 32) / 20)

    def forward(self, x):
        return x @ (self.a @ self.b).softmax(-1)


def test_new_weights_are_seen(compiled, caplog):
    model, other, x = Mixer().requires_grad_(False), Mixer().requires_grad_(False), torch.randn(4, 32)
    fast = compiled(model, freeze=True)
    assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert "done once" in caplog.text
    model.load_state_dict(other.state_dict())
    assert_close(fast(x), other(x), atol=1e-4, rtol=1e-4)


def fills(prepared, *frozen):
    calls = []
    prepared.get(frozen, torch.device("cpu"), calls.append)
    return calls


def test_a_buffer_is_filled_for_each_set_of_weights_and_again_after_a_write():
    prepared, first, second = Prepared(8), torch.zeros(2, 3), torch.zeros(2, 3)
    home = fills(prepared, first)
    assert len(home) == 1
    assert fills(prepared, second) not in ([], home)
    assert fills(prepared, first) == fills(prepared, first.view(2, 3)) == []
    first[0] = 1
    assert fills(prepared, first) == home


def test_weights_at_the_address_of_freed_ones_are_prepared():
    prepared, memory = Prepared(8), bytearray(8)
    for _ in range(2):
        assert fills(prepared, torch.frombuffer(memory, dtype=torch.uint8))
        gc.collect()


def test_weights_with_no_version_are_prepared_in_every_call():
    with torch.inference_mode():
        prepared, weight = Prepared(8), torch.zeros(3)
        assert all(fills(prepared, weight) for _ in range(2))
