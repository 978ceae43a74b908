"""A base model that has no chat template, and the settings of an SFT run that gives it one."""

from tests.support.tiny import EOT, VOCABULARY, tiny_network, tiny_tokenizer

ASKED = [{"role": "user", "content": "Tree?"}]
ROWS = [{"messages": [*ASKED, {"role": "assistant", "content": "Oak"}]}]
GIVEN = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT: {% endif %}"
)


def save_base(folder, tied=True, spare=20):
    """A model with no template, for which <|eot|> is no stop token, and is as untrained as its `spare` last ids."""
    network = tiny_network(vocab_size=VOCABULARY + spare, tie_word_embeddings=tied)
    network.lm_head.weight.data[VOCABULARY:] = network.lm_head.weight.data[EOT]
    network.model.norm.weight.data *= 2  # Its logits can then part widely, although this weight stays frozen.
    network.save_pretrained(folder)
    tiny_tokenizer(None).save_pretrained(folder)
    return str(folder)


def sft(model, out, **changes):
    fixed = {"precision": "fp32", "device": "cpu", "threads": 1, "quiet": True, "rollout": {"groups": 1}}
    settings = {"method": "sft", "tasks": ROWS, "steps": 1, "chat": {"template": GIVEN}, "optim": {"lr": 1e-2}}
    return {"model": model, "out": str(out), **fixed, **settings, **changes}
