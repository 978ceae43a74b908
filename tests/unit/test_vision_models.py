"""Vision-language models in both tiers, against the stock model on the stock processor's inputs."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from burnish import BurnishError
from burnish.core.images import Picture, Placed
from burnish.core.records import Call, Request, Sampling
from burnish.core.tree import pack
from burnish.learner.microbatch import micro_batches
from burnish.models import vision
from burnish.models.files import ModelFiles
from burnish.models.general import GeneralTier
from burnish.models.policy import Policy
from burnish.models.settings import VisionSettings
from tests.support.numeric import engine, gradient, relative_error, sample
from tests.support.tiny_vision import (
    FAMILIES,
    context,
    picture,
    save_tiny_vision_model,
    tiny_vision_network,
)
from tests.support.vision_calls import TALL, A, B, call_of, forking_calls, processor_of, stock_logp, targets_of

CPU = torch.device("cpu")
TIERS = dict.fromkeys(FAMILIES, "fast") | {"gemma3": "general"}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def policy_of(folder_of):
    """With an encoder that learns. Tests leave its weights as they are."""
    return functools.cache(lambda family: load(folder_of(family), train_encoder=True))


def load(folder, **settings):
    return Policy(ModelFiles.open(folder, VisionSettings(enabled=True, **settings)).load_network(CPU))


def count_encodings(policy, monkeypatch):
    body, counted = policy.network.model, []
    stock = body.get_image_features
    counting = functools.wraps(stock)(lambda **inputs: counted.append(torch.is_grad_enabled()) or stock(**inputs))
    monkeypatch.setattr(body, "get_image_features", counting)
    return counted


def ask(policy, *contexts, members=1, max_tokens=5):
    laid_out = [context(policy.network.picture_processor, *parts) for parts in contexts for _ in range(members)]
    return [Request(ids, Sampling(max_tokens), seed, media=media) for seed, (ids, media) in enumerate(laid_out)]


def assert_sampled_from(family, calls):
    network = tiny_vision_network(family)
    calls = [call for call in calls if network.config.image_token_id not in call.sampled_ids]  # stock would fail
    assert calls
    with torch.no_grad():
        for call in calls:
            np.testing.assert_allclose(call.sampler_logp, stock_logp(family, network, call), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_picture_expands_as_the_stock_processor_expands_it(policy_of, family):
    ours, stock = policy_of(family).network.picture_processor, processor_of(family)
    content = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]
    text = ours.tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    expected = stock(images=[[TALL.image()]], text=[text], add_special_tokens=False)["input_ids"][0]
    (before, after), expansion = text.split(ours.placeholder), ours.expand(TALL)
    assert context(ours, before + expansion.before, TALL, expansion.after + after)[0] == expected
    assert context(ours, before + expansion.text + after)[0] == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradients_equal_the_stock_models_however_the_batch_is_split(policy_of, family):
    policy, stock = policy_of(family), tiny_vision_network(family)
    calls = forking_calls(policy)
    targets = targets_of(calls)
    weights = torch.arange(len(targets.call)).cos()
    expected = torch.cat([stock_logp(family, stock, call) for call in calls])
    (expected @ weights).backward()
    encoder = torch.cat([each.grad.flatten() for each in vision.encoder_parameters(stock) if each.grad is not None])
    whole = gradient(stock)
    assert policy.tier.name == TIERS[family] and "cache" not in policy.tier_reason
    assert encoder.norm() > 0.01 * whole.norm() and (expected[:3] - expected[5:8]).abs().max() > 0.01
    for budget in (1, 10_000):
        for rows, tokens in micro_batches(targets, budget, shares_prefixes=True):
            batch = pack(targets.select(rows))
            logp = policy(batch, recompute=budget == 1).logp
            assert len(batch.tree.ids) == tokens
            torch.testing.assert_close(logp, expected[rows], atol=2e-4, rtol=0)
            (logp @ weights[rows]).backward()
        assert relative_error(gradient(policy.network), whole) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_draws_from_the_stock_model_turn_after_turn(policy_of, family):
    policy = policy_of(family)
    sampler = engine(policy)
    first = sample(sampler, ask(policy, ["see ", A], ["see ", B], ["see ", A, "!"], ["see"], members=2))
    reply = [id_ for id_ in first[0].sampled_ids if id_ < 200]
    later = ask(policy, ["see ", A, reply, TALL, "?"], ["see ", B, reply, "?"], ["see ", TALL], ["see ", A, "!", B])
    ended = sampler.step(later[:1]) | sampler.step(later[1:3])  # these join a reply in flight
    sampler.sleep()  # and all read their pictures again
    ended |= sampler.step(later[3:])
    while len(ended) < len(later):
        ended |= sampler.step([])
    assert all(call.media == request.media for request, call in ended.items())
    assert_sampled_from(family, [*first, *ended.values()])


def test_a_context_may_end_inside_the_cache_of_its_last_picture(policy_of):
    policy = policy_of("qwen3_vl")
    sampler = engine(policy)
    calls = [sample(sampler, ask(policy, parts))[0] for parts in (["a", A, "b", TALL, "c"], ["a", A, "b", TALL])]
    assert_sampled_from("qwen3_vl", calls)


def test_bursts_and_the_uncached_decoder_keep_three_axes(folder_of):
    policy = load(folder_of("qwen2_vl"))
    asked = ask(policy, ["a", A, "b"], ["a", TALL, "b", A, "c"], ["a"], max_tokens=6, members=2)[1:]
    bursting = engine(policy)
    bursting.burst = 16
    calls = sample(bursting, asked)
    policy.network.get_decoder().set_attn_implementation("eager")
    policy.tier = GeneralTier(policy.network, cached=False)
    assert_sampled_from("qwen2_vl", calls + sample(engine(policy), asked))


def test_positions_in_a_tree_are_the_models_own(policy_of):
    policy, processor = policy_of("qwen2_5_vl"), processor_of("qwen2_5_vl")
    calls = forking_calls(policy)[:4]
    tree = pack(targets_of(calls)).tree
    positions = policy.tier._vision_inputs.positions(tree)
    for call, path in zip(calls, tree.paths, strict=True):
        ids = torch.as_tensor(tree.ids[path])[None]
        grid = processor.image_processor([each.picture.image() for each in call.media], return_tensors="pt")
        own, _ = policy.network.model.get_rope_index(ids, (ids == processor.image_token_id).int(), grid.image_grid_thw)
        assert positions[:, path].tolist() == own[:, 0].tolist()
    assert (positions[1] != positions[2]).any() and (positions[0] != tree.depth).any()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"])
@torch.no_grad()
def test_the_token_of_a_picture_is_a_plain_one_in_a_reply(policy_of, family):
    policy, stock = policy_of(family), tiny_vision_network(family)
    stray, table = stock.config.image_token_id, stock.get_input_embeddings().weight
    head = stock.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    table[99] = table[stray]
    expected = stock_logp(family, stock, call_of(policy, [99, 40, 41], [99], "a", A, "b"))[1:]
    call = call_of(policy, [stray, 40, 41], [stray], "a", A, "b")
    torch.testing.assert_close(policy(pack(targets_of([call]))).logp[1:], expected, atol=2e-4, rtol=0)
    decoder, call.sampled_ids = policy.tier.decoder(), []
    decoder.step([call])
    call.sampled_ids = [stray]
    torch.testing.assert_close(
        policy.logits(decoder.step([call])).log_softmax(-1)[0, 40], expected[0], atol=2e-4, rtol=0
    )


def test_a_call_follows_another_only_as_far_as_their_pictures_agree():
    parent = Call([1, 7, 7, 2], Sampling(1), [3], media=(Placed(1, 3, A),))
    for shown, shared in ((Picture(A.data), 5), (B, 1)):
        call = Call([1, 7, 7, 2, 3, 4], Sampling(1), media=(Placed(1, 3, shown),))
        call.follow(parent)
        assert (call.shared, call.context_ids) == (shared, [1, 7, 7, 2, 3, 4])


def test_a_frozen_encoder_sees_a_picture_once_for_sampler_learner_and_reference(folder_of, monkeypatch):
    monkeypatch.setattr(vision, "_KEPT", type(vision._KEPT)())
    policy, reference = load(folder_of("idefics3")), load(folder_of("idefics3"))
    counted, by_reference = count_encodings(policy, monkeypatch), count_encodings(reference, monkeypatch)
    for _ in range(2):
        batch = pack(targets_of(sample(engine(policy), ask(policy, ["a", A, "b"], ["a", B, "b"], members=3))))
        policy(batch).logp.sum().backward()
        reference(batch)
        policy.network.lm_head.weight.data *= 0.9
    assert (counted, by_reference) == ([False, False], [])
    encoder = set(vision.encoder_parameters(policy.network))
    assert all((each.grad is None) == (each in encoder) for each in policy.network.parameters())


def test_features_are_dropped_when_the_encoder_changes_or_memory_is_short(folder_of, monkeypatch):
    monkeypatch.setattr(vision, "_KEPT", type(vision._KEPT)())
    monkeypatch.setattr(vision, "free_memory", lambda _: 2.5 * 16 * 32 * 4 / vision.MEMORY_SHARE)
    policy, stock = load(folder_of("llava"), train_encoder=True), tiny_vision_network("llava")
    counted = count_encodings(policy, monkeypatch)
    policy(pack(targets_of(sample(engine(policy), ask(policy, ["a", A], members=3))))).logp.sum().backward()
    assert counted == [False, True]
    for network in (policy.network, stock):
        network.model.multi_modal_projector.linear_2.weight.data *= 2
    (call,) = sample(engine(policy), ask(policy, ["a", A]))
    np.testing.assert_allclose(call.sampler_logp, stock_logp("llava", stock, call).detach(), atol=2e-4)
    counted.clear()
    for shown, total in ((B, 1), (A, 1), (TALL, 2), (A, 2), (B, 3)):  # there is room for two
        sample(engine(policy), ask(policy, ["a", shown], max_tokens=1))
        assert len(counted) == total


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_model_with_a_form_for_text_keeps_it_unless_asked(folder_of, policy_of, tmp_path, family):
    files = ModelFiles.open(folder_of(family))
    policy, stock = Policy(files.load_network(CPU)), AutoModelForCausalLM.from_pretrained(folder_of(family))
    assert files.processor is None and list(policy.weights()) == list(dict(stock.named_parameters()))
    assert all(each.requires_grad for each in policy.parameters())
    assert policy.tier.name == "fast"
    files.describe(tmp_path, torch.float32)
    assert (tmp_path / "processor_config.json").exists() == (family == "gemma3")  # only that keeps its encoder
    with pytest.raises(BurnishError, match=r"vision\.enabled = true"):
        policy(pack(targets_of(forking_calls(policy_of(family)))))


def test_a_saved_model_has_its_processor_as_it_was_set(folder_of, tmp_path):
    whole = VisionSettings(
        processor={"do_image_splitting": False, "max_image_size": {"longest_edge": 8}, "image_seq_len": 1}
    )
    files = ModelFiles.open(folder_of("idefics3"), whole)
    assert len(files.processor.expand(A).ids) == 4 < len(ModelFiles.open(folder_of("idefics3")).processor.expand(A).ids)
    files.save(Policy(files.load_network(CPU)).network, tmp_path / "saved")
    files.describe(tmp_path / "described", torch.float32)
    for again in (ModelFiles.open(str(tmp_path / name)) for name in ("saved", "described")):
        assert again.processor.expand(A) == files.processor.expand(A) and again.fingerprint() == files.fingerprint()
    saved = AutoModelForImageTextToText.from_pretrained(tmp_path / "saved").state_dict()
    assert all(weight.equal(saved[name]) for name, weight in tiny_vision_network().state_dict().items())


def test_the_settings_of_a_video_processor_are_passed_on(tmp_path):
    path = Path(save_tiny_vision_model(tmp_path / "model", "qwen3_vl"), "processor_config.json")
    video = {"video_processor_type": "Qwen3VLVideoProcessor", "fps": 3}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"video_processor": video}))
    ModelFiles.open(str(path.parent)).describe(tmp_path / "out", torch.float32)
    assert json.loads((tmp_path / "out" / "video_preprocessor_config.json").read_text()) == video


def test_what_cannot_be_done_exactly_is_refused(folder_of, policy_of, model, monkeypatch):
    for folder, settings, message in (
        (model, {"train_encoder": True}, "reads only text"),
        (folder_of("llava"), {"enabled": False, "train_encoder": True}, "would be ignored"),
        (folder_of("llava"), {"processor": {"do_image_splitting": False}}, "processor.do_image_splitting is not"),
    ):
        with pytest.raises(BurnishError, match=message):
            ModelFiles.open(folder, VisionSettings(**settings))
    for shown, message in ((Picture(A.data[:200]), "cannot be read"), (picture(0, (900, 2)), "900 by 2")):
        with pytest.raises(BurnishError, match=message):
            policy_of("qwen2_vl").network.picture_processor.expand(shown)
    with pytest.raises(BurnishError, match=r"gives a picture 9 tokens.* 12 features.*image_seq_len"):
        load(folder_of("idefics3"), processor={"image_seq_len": 3})
    with pytest.raises(BurnishError, match="the same processor"):
        policy_of("llava")(pack(targets_of(forking_calls(policy_of("idefics3")))))
    kind = type(policy_of("llava").network.model)
    forward = kind.forward
    monkeypatch.setattr(  # a family that does more to its pictures than burnish knows of
        kind, "forward", lambda self, pixel_values=None, **rest: forward(self, **rest, **_negated(pixel_values))
    )
    with pytest.raises(BurnishError, match="cannot be trained exactly with pictures"):
        load(folder_of("llava"))


def _negated(pixels):
    return {} if pixels is None else {"pixel_values": -pixels}


def test_a_picture_is_upright_and_on_white(tmp_path):
    turned, exif = Image.new("RGBA", (3, 2)), Image.Exif()
    turned.putpixel((0, 0), (9, 8, 7, 255))
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    turned.save(tmp_path / "turned.png", exif=exif)
    Image.new("I;16", (1, 1), 257 * 100).save(tmp_path / "deep.png")
    image, deep = (Picture((tmp_path / name).read_bytes()).image() for name in ("turned.png", "deep.png"))
    assert (image.size, image.getpixel((1, 0)), image.getpixel((0, 0))) == ((2, 3), (9, 8, 7), (255, 255, 255))
    assert deep.getpixel((0, 0)) == (100, 100, 100)
