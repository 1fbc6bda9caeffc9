"""/tokenize and /detokenize, with the fields of both vLLM and llama.cpp."""

from pydantic import AliasChoices, Field, StrictInt

from engine.api.bodies import Items, Json, Parsed
from engine.chat.prompts.prompter import Chat
from engine.core.service import Service
from engine.errors import RequestError


class TokenizeBody(Parsed):
    prompt: str | None = None
    content: str | None = None
    messages: Items[Json] | None = None
    tools: Items[Json] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special: bool | None = Field(default=None, validation_alias=AliasChoices("add_special_tokens", "add_special"))

    def answer(self, service: Service) -> Json:
        text = self.content if self.prompt is None else self.prompt
        if self.messages is not None:
            variables = {"add_generation_prompt": self.add_generation_prompt, **self.chat_template_kwargs}
            chat = Chat(self.messages, variables, self.tools, continues=self.continue_final_message)
            prompt = service.prompter.chat(chat)
            tokens = (service.prompter.with_special_tokens(prompt) if self.add_special else prompt).tokens
        elif text is not None:
            special = self.add_special
            if special is None:
                special = self.prompt is not None  # vLLM's `prompt` gets them; llama.cpp's `content` does not.
            tokens = service.prompter.encode(text, "prompt", special)
        else:
            raise RequestError("prompt", "give prompt, content or messages")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": service.max_context}


class DetokenizeBody(Parsed):
    tokens: Items[StrictInt]

    def answer(self, service: Service) -> Json:
        service.check_ids(self.tokens, "tokens")
        return dict.fromkeys(["prompt", "content"], service.tokenizer.decode(self.tokens))
