"""Each part against a plain statement of its paper's equations, or against an established library."""

import math

import pandas as pd
import pytest
import torch
from torch.nn.functional import conv2d, scaled_dot_product_attention

from training.baselines.objectives import instance_loss, survival_loss
from training.baselines.ridge import cox_regression, logistic_regression
from w2t_hf.models.configuration_mil import POOLINGS, MILConfig
from w2t_hf.models.modeling_mil import MILModel
from w2t_hf.models.modeling_slide import IGNORED
from w2t_hf.models.pooling import GatedAttentionPooling, MaxPooling, TransformerPooling, nystrom_attention

SIZES = [7, 1, 30, 9, 2]
TASK = {"name": "marker", "kind": "label", "classes": ["no", "yes"], "excluded": []}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_slides_scores_do_not_depend_on_its_batch(pooling):
    model = MILModel(MILConfig(pooling=pooling, feature_dim=6, hidden_size=8, landmarks=12, tasks=[TASK])).eval()
    features = torch.randn(sum(SIZES), 6)
    alone = [model(bag, torch.tensor([len(bag)]))["marker"] for bag in features.split(SIZES)]
    torch.testing.assert_close(model(features, torch.tensor(SIZES))["marker"], torch.cat(alone))


@pytest.mark.parametrize("pooling", ["mean", "attention", "transformer"])
def test_every_patch_of_a_large_bag_counts(pooling):
    model = MILModel(MILConfig(pooling=pooling, feature_dim=6, hidden_size=32, landmarks=16, tasks=[TASK])).eval()
    features = torch.randn(1003, 6, requires_grad=True)
    model(features, torch.tensor([1003]))["marker"].sum().backward()
    assert features.grad.abs().sum(1).gt(0).all()


def test_max_and_gated_attention_follow_their_equations():
    patches, gated = torch.randn(sum(SIZES), 8), GatedAttentionPooling(MILConfig(hidden_size=8))
    bags = patches.split(SIZES)
    assert torch.equal(MaxPooling()(patches, SIZES).slides, torch.stack([bag.amax(0) for bag in bags]))
    weights = [gated.score(gated.content(bag).tanh() * gated.gate(bag).sigmoid()).softmax(0) for bag in bags]
    expected = torch.cat([weight.T @ bag for weight, bag in zip(weights, bags, strict=True)])
    torch.testing.assert_close(gated(patches, SIZES).slides, expected)


def test_transmil_equals_its_steps_done_one_by_one():
    pool, bag = TransformerPooling(MILConfig(hidden_size=8, heads=2)), torch.randn(7, 8)

    def attend(layer, tokens):
        parts = (layer.split_heads(one(layer.norm(tokens))) for one in (layer.q_proj, layer.k_proj, layer.v_proj))
        return tokens + layer.o_proj(scaled_dot_product_attention(*parts).transpose(0, 1).flatten(1))

    tokens = attend(pool.first, torch.cat([pool.class_token.weight, bag, bag[:2]]))
    image = tokens[1:].T.reshape(8, 3, 3)
    image = image + sum(
        conv2d(image, one.weight, one.bias, padding="same", groups=8) for one in pool.positions.convolutions
    )
    tokens = attend(pool.second, torch.cat([tokens[:1], image.flatten(1).T]))
    torch.testing.assert_close(pool(bag, [7]).slides, pool.norm(tokens[:1]))


def test_nystrom_attention_is_exact_when_its_landmarks_describe_the_tokens():
    tokens = (2 * torch.eye(8) + 0.3 * torch.randn(2, 8, 8)).repeat_interleave(5, dim=1)[None]
    values = torch.randn(1, 2, 40, 8)
    exact = scaled_dot_product_attention(tokens, tokens, values)
    torch.testing.assert_close(nystrom_attention(tokens, tokens, values, landmarks=8), exact, atol=1e-3, rtol=0)
    assert not torch.allclose(nystrom_attention(tokens, tokens, values, landmarks=2), exact, atol=1e-2)


def test_the_instance_loss_equals_clams_slide_by_slide():
    scores, attention, classes = torch.randn(sum(SIZES), 3, 2), torch.rand(sum(SIZES)), [2, 0, 1, IGNORED, 0]

    def smooth_svm(pairs, cluster):
        return ((pairs + 1 - torch.eye(2)[cluster]).logsumexp(1) - pairs[:, cluster]).mean()

    expected = 0
    for bag, weights, own in zip(scores.split(SIZES), attention.split(SIZES), classes, strict=True):
        if (count := min(8, len(bag) // 2)) and own != IGNORED:
            top, bottom = bag[weights.topk(count).indices], bag[(-weights).topk(count).indices]
            expected += (smooth_svm(top[:, own], 1) + smooth_svm(bottom[:, own], 0)) / 2
            expected += sum(smooth_svm(top[:, other], 0) for other in range(3) if other != own)
    found = instance_loss(scores[..., 1] - scores[..., 0], attention, SIZES, torch.tensor(classes), 8)
    torch.testing.assert_close(found, expected / 3 / len(SIZES))


def test_the_survival_loss_is_least_at_the_true_hazard_ratio_despite_censoring():
    deaths, last_seen = torch.empty(4000).exponential_(2.0), 0.3 * torch.rand(4000)
    risks = torch.linspace(-1, 2, 61)
    losses = [survival_loss(risk, (deaths < last_seen).long(), torch.minimum(deaths, last_seen)) for risk in risks]
    assert risks[torch.stack(losses).argmin()] == pytest.approx(math.log(2), abs=0.1)


def correlated(patients, width=12):
    inputs = torch.randn(patients, width) + 2 * torch.randn(patients, 1)
    return (inputs - inputs.mean(0)) / inputs.std(0)


def test_the_probe_equals_scikit_learns():
    from sklearn.linear_model import LogisticRegression

    inputs = correlated(200)
    answers = (3 * inputs[:, :3] + torch.randn(200, 3)).argmax(1)
    weights, bias = logistic_regression(inputs, answers, 3).fit(0.5)
    expected = LogisticRegression(C=2, tol=1e-7, max_iter=1000).fit(inputs.double().numpy(), answers.numpy())
    assert (inputs @ weights + bias).softmax(1).numpy() == pytest.approx(
        expected.predict_proba(inputs.numpy()), abs=5e-3
    )


def test_the_cox_model_equals_lifelines():
    from lifelines import CoxPHFitter

    inputs = correlated(150, 4)
    times, events = torch.empty(150).exponential_() / inputs[:, 0].exp(), (torch.rand(150) < 0.4).float()
    table = pd.DataFrame(inputs.numpy()).assign(time=times.numpy(), event=events.numpy())
    expected = CoxPHFitter(penalizer=5 / 150).fit(table, "time", "event").params_.to_numpy()
    assert cox_regression(inputs, times, events).fit(5)[0][:, 0].numpy() == pytest.approx(expected, abs=5e-3)


def test_inner_cross_validation_penalises_noise_and_frees_a_signal():
    inputs = torch.randn(80, 10)
    noise, signal = (
        logistic_regression(inputs, answers, 2).choose_penalty(answers)[0]
        for answers in (torch.arange(80) % 2, (inputs[:, 0] > 0).long())
    )
    assert signal <= 1 and noise >= 30
