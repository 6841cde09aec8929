"""Top-p sampling, against transformers' warper."""

import pytest
import torch
from transformers import TopPLogitsWarper

from tunefork._generation.sampling.gumbel import draw, nucleus, seed_of


@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.9])
@pytest.mark.parametrize(("vocabulary", "spread"), [(7, 1), (1000, 0.5), (1000, 6)])
def test_the_nucleus_is_that_of_transformers(vocabulary, spread, top_p, device):
    logits = torch.randn(8, vocabulary, generator=torch.Generator().manual_seed(0)) * spread
    assert torch.equal(nucleus(logits.to(device), top_p).cpu(), TopPLogitsWarper(top_p)(None, logits))


def test_tokens_are_drawn_from_the_nucleus_of_the_tempered_distribution():
    logits, seeds = torch.tensor([[0.0, 2, -1, 1.5, 1]]), torch.tensor([seed_of([0], n) for n in range(4000)])
    tokens, logprobs = draw(logits.expand(4000, -1), 0.7, seeds, 0, top_p=0.8)
    expected = TopPLogitsWarper(0.8)(None, logits / 0.7).softmax(dim=1)[0]
    assert set(tokens.tolist()) == {1, 3}
    torch.testing.assert_close(tokens.bincount(minlength=5) / 4000, expected, atol=0.025, rtol=0)
    torch.testing.assert_close(logprobs.exp(), expected[tokens])


def test_a_row_draws_the_same_beside_rows_with_a_far_larger_nucleus():
    logits = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0)) * torch.tensor([[4.0], [0.1]] * 4)
    seeds = torch.tensor([seed_of([0], n) for n in range(8)])
    alone = [draw(logits[row : row + 1], 1, seeds[row : row + 1], 3, 0.9)[0].item() for row in range(8)]
    assert draw(logits, 1, seeds, 3, 0.9)[0].tolist() == alone


def test_logits_that_are_not_finite_still_show():
    assert draw(torch.tensor([[0, torch.nan, 1]]), 1, torch.tensor([[1, 2]]), 0, 0.5)[1].isnan().all()
