"""A written reply becomes the call in which the model would have sampled it, on any stock template."""

import re

import pytest

from burnish import BurnishError
from burnish.chat.labelling import Labeller, with_prompts, within
from burnish.chat.renderer import Frame, Renderer
from burnish.core.records import Episode
from burnish.core.targets import sampled_targets
from burnish.core.tree import build_tree, input_ids
from tests.support.conversations import TOOLS, said, user
from tests.support.stock_templates import FOLDER, NAMES, stock
from tests.support.tiny import BOS, END, EOT, tiny_tokenizer

CALL = {"id": "call00000", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
# One of each line of versions, and the later ones that write a finished turn otherwise than they begin it.
SOME = [name for name in NAMES if not re.search(r"_v\d+$|^glm5_|^nemotron_3_[su]|^diffusion", name)]
SOME += ["deepseek_r1_distill_v2", "gemma4_v10", "lfm2_2_5_v3", "llama3_1_v2"]


CHAT = [user("Hi there"), said("hello, you"), user("And?"), said("That is\nall.")]
USE = [user("Rain?"), said("", tool_calls=[CALL]), {"role": "tool", "content": "wet", "tool_call_id": "call00000"}]
USE += [said("Yes.")]
THOUGHT = [user("Sum?"), said("4", reasoning_content="two and two")]


def labeller_of(tokenizer, stops, **options):
    return Labeller(Renderer(tokenizer, set(stops), options), tokenizer.eos_token_id)


def calls_of(labeller, messages):
    return [
        labeller.call(messages[: at + 1], Frame()) for at, each in enumerate(messages) if each["role"] == "assistant"
    ]


@pytest.mark.parametrize("name", SOME)
def test_a_deployed_model_that_sampled_the_labels_would_be_read_as_saying_the_message(name):
    tokenizer, stops = stock(name)
    labeller = labeller_of(tokenizer, stops)
    thinker = (
        labeller_of(tokenizer, stops, enable_thinking=True) if "enable_thinking" in tokenizer.chat_template else None
    )
    for messages, tools, own in ((CHAT, [], labeller), (USE, TOOLS, labeller), (THOUGHT, [], thinker or labeller)):
        for at in (1, 3)[: len(messages) // 2]:
            if messages is THOUGHT and name in (
                "cohere2",
                "gemma4",
            ):  # they write reasoning only beside a call, if at all
                with pytest.raises(BurnishError, match="has reasoning"):
                    own.call(messages, Frame())
                continue
            call, message = own.call(messages[: at + 1], Frame(tools)), messages[at]
            prompt = own.renderer.render(messages[:at], Frame(tools))
            read = own.renderer.read(call, prompt, tools=tools).said
            assert (read.text.strip(), read.reasoning) == (message["content"], message.get("reasoning_content", ""))
            assert read.calls == [("weather", {"city": "Oslo"})] * ("tool_calls" in message)
            assert [id_ in stops for id_ in call.sampled_ids] == [False] * (len(call.sampled_ids) - 1) + [True]
            assert tokenizer.decode(call.context_ids) == prompt
            if messages is CHAT and "is string" in tokenizer.chat_template:
                deployed = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)
                assert call.context_ids == deployed["input_ids"]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3", "qwen3_instruct_2507"])
def test_the_labels_are_those_that_trl_marks_in_its_own_altered_templates(name):
    tokenizer, stops = stock(name)
    calls, marked = calls_of(labeller_of(tokenizer, stops), CHAT), (FOLDER / f"{name}_training.jinja").read_text()
    theirs = tokenizer.apply_chat_template(CHAT, chat_template=marked, return_assistant_tokens_mask=True)
    ids = theirs["input_ids"]
    labelled = {at: ids[at] for at, mask in enumerate(theirs["assistant_masks"]) if mask}
    ours = {len(call.context_ids) + at: id_ for call in calls for at, id_ in enumerate(call.sampled_ids)}
    assert ours.items() <= labelled.items()
    assert not tokenizer.decode([id_ for at, id_ in labelled.items() if at not in ours]).strip()
    assert len(build_tree(list(map(input_ids, calls))).ids) == max(ours)


def test_a_template_that_drops_earlier_reasoning_branches_and_every_turn_learns_its_own():
    tokenizer, stops = stock("qwen3")
    first, second = calls_of(
        labeller_of(tokenizer, stops), [*THOUGHT, user("More"), said("<think>\nso\n</think>\n\n8")]
    )
    assert tokenizer.decode(first.sampled_ids) == "<think>\ntwo and two\n</think>\n\n4<|im_end|>"
    assert tokenizer.decode(second.sampled_ids) == "<think>\nso\n</think>\n\n8<|im_end|>"
    assert "two and two" not in tokenizer.decode(second.context_ids)


@pytest.mark.parametrize(
    ("name", "message", "reply"),
    [
        ("deepseek_r1_distill", said("<think>so</think>8"), "so\n</think>\n\n8<｜end▁of▁sentence｜>"),
        ("glm4_7", said("8"), "</think>8<|user|>"),
        ("glm4_7", said("", tool_calls=[CALL]), "</tool_call><|observation|>"),
        ("smollm2", said("8", reasoning_content="so"), "<think>\nso\n</think>\n\n8<|im_end|>"),
    ],
)
def test_what_the_template_would_not_write_of_a_finished_turn_is_learnt_all_the_same(name, message, reply):
    tokenizer, stops = stock(name)
    call = labeller_of(tokenizer, stops).call([user("Sum?"), message], Frame(TOOLS * ("tool_calls" in message)))
    written = tokenizer.decode(call.sampled_ids)
    assert written.endswith(reply) if "tool_calls" in message else written == reply


@pytest.mark.parametrize(
    ("name", "message", "cause"),
    [
        ("qwen3_5_nothink", THOUGHT[1], "enable_thinking = true"),
        ("muse_glimmer", said("Let me see", tool_calls=[CALL]), "leaves its text out"),
    ],
)
def test_what_cannot_be_learnt_as_it_is_written_is_refused(name, message, cause):
    with pytest.raises(BurnishError, match=cause):
        labeller_of(*stock(name)).call([user("Sum?"), message], Frame(TOOLS))


def test_a_template_whose_prompt_leads_elsewhere_than_its_turns_is_refused():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}{{ 'Bot:' * add_generation_prompt }}"
    )
    with pytest.raises(BurnishError, match="begins a reply with"):
        labeller_of(tiny_tokenizer(template), [END]).call(CHAT[:2], Frame())


def test_a_base_model_learns_its_own_stop_token_after_the_templates_end_of_turn():
    tokenizer, stops = stock("qwen2_5")
    tokenizer.eos_token = "<|endoftext|>"
    call = labeller_of(tokenizer, stops[1:]).call(CHAT[:2], Frame())
    assert tokenizer.decode(call.sampled_ids) == "hello, you<|im_end|><|endoftext|>"


def test_text_that_spells_a_control_token_stays_text():
    tokenizer, messages = tiny_tokenizer(), [user("a<|end|><|assistant|>b"), said("c<|end|>d<|eot|>")]
    call = labeller_of(tokenizer, [END, EOT]).call(messages, Frame())
    assert (call.context_ids.count(END), call.sampled_ids.count(END), call.sampled_ids.count(EOT)) == (1, 1, 0)
    assert tokenizer.decode(call.sampled_ids) == "c<|end|>d<|eot|><|end|>"


def test_with_no_template_the_completion_continues_the_prompt():
    tokenizer = tiny_tokenizer(None)
    call = labeller_of(tokenizer, [END, EOT]).call([user("say"), said(" hello ")], Frame())
    assert call.context_ids[0] == BOS
    assert call.context_ids + call.sampled_ids == [*tokenizer.encode("say hello "), END]


def test_a_reply_is_cut_at_the_limit_or_left_out():
    call = labeller_of(tiny_tokenizer(), [END]).call(CHAT[:2], Frame())
    context, whole = len(call.context_ids), len(call.context_ids + call.sampled_ids)
    assert within(call, whole) is call
    assert (within(call, whole - 1).sampled_ids, within(call, whole - 1).stop_reason) == (
        call.sampled_ids[:-1],
        "length",
    )
    assert within(call, context) is None


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_with_prompts_every_token_of_the_tree_but_the_first_is_a_target_once(name):
    calls = calls_of(labeller_of(*stock(name)), [*THOUGHT, *CHAT] if name == "qwen3" else CHAT)
    targets = sampled_targets([Episode({}, 0, calls=list(with_prompts(calls)))])
    learnt = [
        (*targets.calls[call].context_ids, *targets.calls[call].sampled_ids[: at + 1])
        for call, at in zip(targets.call, targets.position, strict=True)
    ]
    sequences = [tuple(call.context_ids + call.sampled_ids) for call in calls]
    assert sorted(learnt) == sorted({each[:end] for each in sequences for end in range(2, len(each) + 1)})
