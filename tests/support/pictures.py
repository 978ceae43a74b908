"""Two pictures, and user messages that show them."""

import base64

from burnish.core.images import Picture
from tests.support.tiny_vision import picture

A, B = picture(1), picture(2)
BASE64 = base64.b64encode(A.data).decode()
URL = f"data:image/png;base64,{BASE64}"


def user(*parts):
    typed = ({"type": "text", "text": p} if isinstance(p, str) else p for p in parts)
    return {"role": "user", "content": [{"type": "image", "image": p} if isinstance(p, Picture) else p for p in typed]}
