"""The splice on every stock template. The oracle is what the template writes for the real conversation."""

import re

import pytest
import sentencepiece
from transformers import AutoTokenizer, LlamaTokenizer

from burnish.chat.messages import Refused
from burnish.chat.renderer import Renderer
from tests.support import REPOSITORY
from tests.support.marks import slow_except
from tests.support.splicing import LAST, SCENARIOS, Played, loaded
from tests.support.stock_templates import NAMES, stock


def test_there_are_108_templates():
    assert len(NAMES) == 108


@pytest.mark.parametrize("name", slow_except(NAMES, "llama3_1", "qwen3", "gemma3", "gptoss", "mistral", "smollm2"))
def test_a_stock_template_is_spliced_in_every_scenario_or_refused(name):
    for scenario in SCENARIOS:
        try:
            kept = Played(*loaded(name), scenario, "keep")
        except Refused as refusal:
            # Only where the template itself cannot write the conversation.
            assert scenario in ("two calls", "call, result and user"), scenario
            assert re.search("one tool call at a time|refuses these messages", str(refusal))
            continue
        kept.check_extended()
        shown = Played(*loaded(name), scenario, "template")
        seen = shown.renderer.detokenise(shown.second.context_ids)
        if shown.second.fork in (None, "stop_token"):
            shown.check_extended()
            assert "".join(seen.split()) == "".join(shown.deployed.split()), scenario
        else:
            assert seen == shown.deployed, scenario
            # It forks only where keeping the tokens would have shown the model something else.
            assert kept.renderer.detokenise(kept.second.context_ids) != shown.deployed, scenario


@pytest.mark.parametrize(
    ("name", "scenario", "fork"),
    [
        ("smollm2", "reply", None),
        ("smollm2", "call", None),
        ("qwen2_5", "two calls", None),
        ("qwen3", "reply with reasoning", "reasoning"),
        ("qwen3", "call with reasoning", None),
        ("llama3_1", "call", None),
        ("gemma4", "call with reasoning", None),
        ("glm4moe", "reply with reasoning", "reasoning"),
        ("gptoss", "reply", "stop_token"),
        ("gptoss", "call with reasoning", None),
        ("olmo3_instruct", "reply", "stop_token"),
        ("mistral_medium_3_5", "reply with reasoning", None),
    ],
)
def test_what_the_main_families_fork_on(name, scenario, fork):
    assert Played(*loaded(name), scenario, "template").second.fork == fork


@pytest.mark.parametrize(
    ("name", "scenario", "stop"),
    [
        ("glm4moe", "reply", "<|observation|>"),
        ("llama3_1", "call", "<|eom_id|>"),
        ("qwen2_5", "reply", "<|endoftext|>"),
        ("gemma3", "reply", "<eos>"),
    ],
)
def test_another_stop_token_than_the_template_writes_is_a_branch_of_one_token(name, scenario, stop):
    played = Played(*loaded(name), scenario, "keep", stop=stop)
    played.check_extended()
    assert played.second.fork == "stop_token"


@pytest.mark.parametrize(("name", "scenario"), [("gemma3", "reply"), ("phi3_5", "reply"), ("qwen2_5", "call")])
def test_a_turn_is_closed_even_if_its_closer_is_no_stop_token(name, scenario):
    tokenizer, stop_ids = stock(name)
    tokenizer.add_special_tokens({"eos_token": "<|halt|>"})

    class Halting(Played):
        def _said(self, context):
            self.stop_ids = stop_ids
            said, self.stop_ids = super()._said(context), [tokenizer.eos_token_id]
            return said[:-1] + self.stop_ids

    Halting(tokenizer, [tokenizer.eos_token_id], scenario, "keep").check_extended()


@pytest.fixture(scope="module", params=["llama", "legacy llama", "t5"])
def pieces(request, tmp_path_factory):
    """SentencePiece tokenizers, which put a space before a text: T5's own, and one trained here as Llama's was."""
    if request.param == "t5":
        return AutoTokenizer.from_pretrained("google/flan-t5-small")
    folder = tmp_path_factory.mktemp("pieces")
    sentencepiece.SentencePieceTrainer.train(
        input=REPOSITORY / "LICENSE",
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_digits=True,
        minloglevel=2,
    )
    return LlamaTokenizer.from_pretrained(folder, legacy=request.param == "legacy llama")


@pytest.mark.parametrize("name", ["mistral", "phi3_5", "gemma3", "qwen2_5", "llava_next"])
def test_sentencepiece_gets_the_ids_that_it_would_give_the_whole_text(name, pieces):
    tokenizer, stop_ids = stock(name, pieces)
    assert tokenizer.tokenize("a")[0].startswith("▁")
    seven = {id_ for token, id_ in tokenizer.get_vocab().items() if token.endswith(LAST) or token == "<0x37>"}

    def ending(ids):
        return ids[max(place for place, id_ in enumerate(ids) if id_ in seven) + 1 :]

    for scenario in ("reply", "truncated reply"):
        played = Played(tokenizer, stop_ids, scenario, "keep", canonical=True)
        sampled, context = played.first.context_ids + played.first.sampled_ids, played.second.context_ids
        assert context[: len(sampled) - 1] == sampled[:-1]
        assert ending(context) == ending(tokenizer.encode(played.deployed, add_special_tokens=False))


@pytest.mark.parametrize("text", ["a</s>b", "</s></s>", "a＜/s＞b"])
def test_sentencepiece_spells_a_control_token_out_with_no_space_in_it(text, pieces):
    tokenizer, stop_ids = stock("mistral", pieces)
    renderer = Renderer(tokenizer, stop_ids, {})
    ids = renderer.encode(renderer.render([{"role": "user", "content": text}]))
    assert tokenizer.eos_token_id not in ids
    assert text in renderer.detokenise(ids) or tokenizer.unk_token_id in ids  # T5 has no piece for "<"
