"""The built-in prompts. Speculation gains very differently on the three kinds, so they are never averaged."""

from engine.chat.prompts.corpus import Conversation

CHARACTERS_PER_TOKEN = 4.0

LIGHTHOUSE = """\
The keeper climbed the tower every evening at dusk, carrying a can of oil and a clean cloth. From the gallery she \
could see the harbour, the long breakwater and, on clear nights, the lamps of the mainland eleven miles away. Her \
logbook recorded the wind, the tide and each vessel that passed. In February a storm cracked two panes of the lantern, \
and she spent the night holding canvas over the gap so that the flame would not go out. Nobody on the ferry knew. When \
the inspector arrived in spring he noted only that the brass was polished and the stores were in good order, and he \
left on the afternoon boat without staying for tea."""

NOTICE = """\
Starting on Monday, the east entrance will be closed while contractors replace the lift. Visitors should use the \
doors on Mill Street, where a temporary ramp has been installed. Deliveries must be booked a day ahead and left \
with the porter, who will store parcels for up to one week. The work is expected to last until the end of \
October, and there may be some drilling between nine and four. If the noise disturbs a meeting, rooms on the \
fifth floor can be reserved at no charge. We are sorry for the inconvenience, and we thank all tenants for their \
patience during these repairs."""

INVENTORY = """\
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, quantity):
        if quantity <= 0:
            raise ValueError("quantity must be positive")
        self.items[name] = self.items.get(name, 0) + quantity

    def remove(self, name, quantity):
        if self.items.get(name, 0) < quantity:
            raise KeyError(f"not enough {name} in stock")
        self.items[name] -= quantity

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return "\\n".join(lines)
"""

SCORES = """\
def summarize(path):
    totals = {}
    with open(path) as f:
        for line in f:
            name, score = line.strip().split(",")
            totals.setdefault(name, []).append(float(score))
    result = []
    for name, scores in totals.items():
        average = sum(scores) / len(scores)
        result.append((name, round(average, 2), max(scores)))
    result.sort(key=lambda row: row[1], reverse=True)
    return result
"""

DOWNLOAD = """\
def download(url, target, attempts=3):
    for attempt in range(attempts):
        try:
            response = requests.get(url, timeout=10)
            response.raise_for_status()
        except requests.RequestException as error:
            print("attempt", attempt + 1, "failed:", error)
            time.sleep(2 ** attempt)
            continue
        with open(target, "wb") as out:
            out.write(response.content)
        return len(response.content)
    raise RuntimeError("could not download " + url)
"""


def _copy(text: str) -> str:
    return f"Repeat the following text exactly, word for word.\n\n{text}"


def _edit(code: str, change: str) -> str:
    return f"```python\n{code}```\n\nRewrite this code: {change} Show the whole code."


_PROMPTS = {
    "copying": [_copy(LIGHTHOUSE), _copy(NOTICE), _copy(INVENTORY)],
    "editing": [
        _edit(INVENTORY, "rename `items` to `stock`."),
        _edit(SCORES, "skip empty lines."),
        _edit(DOWNLOAD, "use logging instead of print."),
    ],
    "prose": [
        "Why do leaves change colour in autumn?",
        "Invent a legend about how a small fishing village got its name.",
        "My neighbour's trumpet practice keeps me awake. How can I raise it politely?",
    ],
}
WORKLOADS: dict[str, list[Conversation]] = {
    name: [[{"role": "user", "content": prompt}] for prompt in prompts] for name, prompts in _PROMPTS.items()
}


def long_prompt(tokens: int) -> Conversation:
    """Of about so many tokens. Only its first token is timed, so it does not matter that it repeats itself."""
    text = "\n\n".join([LIGHTHOUSE, INVENTORY, NOTICE, SCORES, DOWNLOAD, ""])
    length = round(tokens * CHARACTERS_PER_TOKEN)
    return [{"role": "user", "content": (text * (length // len(text) + 1))[:length] + "\n\nSum this up."}]
