"""A call on its way to the client, while its arguments are still being read."""

from engine.chat.parsers.reply_parts import Parts

HELD_ARGUMENTS = 256  # Characters. A call that is shorter gains nothing from streaming, and can still become text.


class HeldCall:
    def __init__(self, parts: Parts, name: str) -> None:
        self._parts = parts
        self._name = name
        self._held: str | None = "{"  # The arguments so far, until the call is sent.

    def write(self, text: str) -> None:
        if self._held is None:
            return self._parts.add("arguments", text)
        self._held += text
        if len(self._held) > HELD_ARGUMENTS:
            self.send()

    def send(self) -> None:
        if self._held is not None:
            self._parts.open_call(self._name)
            self._parts.add("arguments", self._held)
            self._held = None

    def close(self) -> None:
        self.send()
        self.write("}")
        self._parts.close_call()
