import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from reflectory.engine.scorer import Distribution
from reflectory.training.losses.divergences import Support, generalised_jsd
from reflectory.training.losses.policy_gradient import k3

P, Q = (
    torch.tensor([values], dtype=torch.float64).log()
    for values in ([0.5, 0.3, 0.2], [0.2, 0.2, 0.6])
)
REVERSE, FORWARD = 0.360062, 0.394816
logprobs = st.lists(st.floats(-30, 30), min_size=5, max_size=5).map(
    lambda logits: torch.tensor([logits], dtype=torch.float64).log_softmax(-1)
)


def on(support, p, q, beta=1.0):
    tokens = torch.tensor([0])
    return generalised_jsd(
        *support.restrict(Distribution(p, tokens), Distribution(q, tokens)), beta
    ).item()


@pytest.mark.parametrize(("beta", "expected"), [(1, REVERSE), (0, FORWARD), (0.5, 0.090566)])
def test_known_values(beta, expected):
    assert generalised_jsd(P, Q, beta).item() == pytest.approx(expected, abs=1e-6)


def test_jsd_leans_to_the_right_kl_at_each_end():
    assert generalised_jsd(P, Q, 1e-6).item() / 1e-6 == pytest.approx(FORWARD, abs=1e-4)
    assert generalised_jsd(P, Q, 1 - 1e-6).item() / 1e-6 == pytest.approx(REVERSE, abs=1e-4)


@given(logprobs, logprobs)
def test_jsd_is_bounded(p, q):
    assert -1e-12 <= generalised_jsd(p, q, 0.5).item() <= math.log(2) + 1e-12


@given(
    logprobs,
    logprobs,
    st.integers(1, 6),
    st.sampled_from(["student", "teacher", "union", "intersection"]),
    st.booleans(),
)
def test_top_k_is_never_negative_and_all_tokens_give_the_full_loss(p, q, k, of, tail):
    assume(k > 1 or tail or of == "union")
    found, full = on(Support(k, of, tail), p, q), on(Support(), p, q)
    assert found >= -1e-9
    if tail:
        assert found <= full + 1e-9  # merging outcomes cannot tell distributions further apart
    if k >= 5:
        assert found == pytest.approx(full, abs=1e-9)


def test_one_token_is_refused_when_renormalised_and_says_all_with_a_tail():
    p, q = torch.tensor([[0.6, 0.4]]).log(), torch.tensor([[0.9, 0.1]]).log()
    with pytest.raises(ValueError, match="trains nothing"):
        Support(1)
    assert on(Support(1, tail=True), p, q) == pytest.approx(0.311239, abs=1e-5)


@pytest.mark.parametrize(
    ("of", "tokens"),
    [("student", [0, 1]), ("teacher", [1, 2]), ("union", [0, 1, 2]), ("intersection", [1])],
)
def test_each_support_holds_its_tokens(of, tokens):
    p, q = torch.tensor([[0.5, 0.3, 0.1, 0.1]]).log(), torch.tensor([[0.1, 0.3, 0.5, 0.1]]).log()
    expected = on(Support(), p[:, tokens].log_softmax(-1), q[:, tokens].log_softmax(-1))
    assert on(Support(2, of), p, q) == pytest.approx(expected, abs=1e-6)


def test_k3_keeps_a_finite_gradient_at_a_huge_log_ratio():
    policy = torch.tensor([-100.0, -1.0], requires_grad=True)
    k3(policy, torch.tensor([0.0, -1.5])).clamp(max=10).sum().backward()
    assert policy.grad.tolist() == pytest.approx([0, 1 - math.exp(-0.5)])
