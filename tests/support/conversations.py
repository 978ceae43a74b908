"""Messages, tools and a template from which tests make conversations."""

# Like the templates of reasoning models, it leaves out the reasoning of every turn before the last question.
FORGETFUL = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}<|assistant|>"
)
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Which"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up", "parameters": PARAMETERS}}]
SUM = '<add>{"a": 1, "b": 2}</add>'


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


async def two_turns(chat, task):
    await chat.ask("one")
    await chat.ask("two")
    return 1


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def extends(later, earlier):
    before = earlier.context_ids + earlier.sampled_ids
    return later.context_ids[: len(before)] == before
