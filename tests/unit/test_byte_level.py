"""The table of bytes decodes as the tokenizer does, half characters and added tokens included."""

from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.chat.renderer import Renderer
from tests.support.tiny import END, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TOKENIZER.add_tokens(["two words", "caf\xe9", "<\uff5cUser\uff5c>"])
CODEC = Renderer(TOKENIZER, {END}, {})


@settings(max_examples=500)
@given(st.lists(st.integers(0, len(TOKENIZER) + 3)), st.text(), st.integers(0, 9))
def test_any_ids_give_the_tokenizers_own_text(ids, text, cut):
    ids = [*ids, *TOKENIZER.encode(text)[cut:], *TOKENIZER.encode(text)[:-cut], *ids]
    assert CODEC._bytes is not None
    assert CODEC.detokenise(ids) == TOKENIZER.decode(ids, clean_up_tokenization_spaces=False)
