"""FlexAttention through the back end."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def attends(compiled, caplog, **how):
    q, (k, v) = torch.randn(2, 4, 21, 16), torch.randn(2, 2, 2, 37, 16)

    def attention(q, k, v):
        return flex_attention(q, k, v, enable_gqa=True, **how)

    got = compiled(attention, budget=1)(q, k, v)
    assert caplog.text.count("  region ") == 1
    return got, (q, k, v)


def test_scores_are_modified_by_positions_and_captured_tensors(compiled, caplog):
    slopes = torch.rand(4)
    how = {"score_mod": lambda score, b, h, row, key: 3 * torch.tanh(score / 3) + slopes[h] * (key - row)}
    got, inputs = attends(compiled, caplog, **how)
    assert_close(got, flex_attention(*inputs, enable_gqa=True, **how), rtol=1e-4, atol=1e-5)


def test_a_mask_from_data_hides_keys_and_gives_blind_rows_zeros(compiled, caplog):
    documents = torch.arange(37) // 16

    def admits(b, h, row, key):
        return (documents[row] == documents[key]) & (key < row + b)

    how = {"block_mask": create_block_mask(admits, 2, None, 21, 37, documents.device, BLOCK_SIZE=8)}
    got, inputs = attends(compiled, caplog, **how)
    assert not got[0, :, 0].any()
    assert_close(got, flex_attention(*inputs, enable_gqa=True, **how), rtol=1e-4, atol=1e-5)


def test_rows_that_the_scores_function_hides_give_zeros(compiled, caplog):
    how = {"score_mod": lambda score, b, h, row, key: torch.where(key < row, score, -torch.inf)}
    got, inputs = attends(compiled, caplog, **how)
    assert not got[:, :, 0].any()
    assert_close(got, flex_attention(*inputs, enable_gqa=True, **how), rtol=1e-4, atol=1e-5)


def test_blocks_that_are_not_listed_are_hidden(compiled, caplog):
    counts, blocks = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0, 2], [2, 0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=16, seq_lengths=(21, 37))
    got, inputs = attends(compiled, caplog, block_mask=mask)
    visible = (torch.arange(21)[:, None] < 16) == (torch.arange(37) // 16 == 1)
    wanted = torch.nn.functional.scaled_dot_product_attention(*inputs, visible, enable_gqa=True)
    assert_close(got, wanted, rtol=1e-4, atol=1e-5)
