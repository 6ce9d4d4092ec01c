"""Chat messages in the formats of OpenAI, Anthropic and ShareGPT."""

import json

from spectral_lens.data.source_tables import make_column_argument
from spectral_lens.data.values import is_missing, parse_json_cell, parse_string
from spectral_lens.errors import ParameterError

Messages = list[dict[str, str]]

NO_CHAT = "null"
"""The `prompt_messages` of a row that has none, in JSON."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
REPLY_KEYS = ("message", "content", "text")

_ROLE_ALIASES = {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = (*REASONING_KEYS, "reasoning_text", "redacted_thinking")
_OUTPUT_ITEM_TYPES = ("message", "reasoning")  # of OpenAI's Responses API; these contain parts


def is_chat(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value)


def extract_message_text(message: dict) -> str:
    """Return the content of `message`, after a `<think>` block if it has reasoning."""
    thoughts = [message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)]
    reasoning = next(filter(str.strip, thoughts), "")
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        reasoning_in_parts, content = _join_parts(content)
        reasoning = reasoning or reasoning_in_parts
    content = parse_string(content)
    if not reasoning or (content.lstrip().startswith("<think>") and reasoning in content):
        return content
    return parse_string(f"<think>\n{reasoning}\n</think>\n\n{content}")


def extract_reply(choice: dict) -> str:
    """Return the text under the first of `REPLY_KEYS` in a message or a completion's choice."""
    if isinstance(choice.get("message"), dict):
        return extract_message_text(choice["message"])
    for key in REPLY_KEYS:
        if key in choice:
            return extract_message_text(choice | {"content": choice[key]})
    cause = f"is an object with the keys {', '.join(map(str, choice))[:200]}"
    raise ParameterError(f"{cause}; give its text's path with ", make_column_argument("text"))


def parse_conversation(value: object) -> tuple[str, str]:
    """Return the messages before the assistant's final reply, as JSON, and that reply."""
    if is_missing(value):
        return NO_CHAT, ""
    messages = _parse_messages(value)
    if not _ends_with_reply(messages):
        raise ValueError("must end with the assistant's reply to an earlier message")
    return json.dumps(messages[:-1]), messages[-1]["content"]


def parse_history(value: object) -> str:
    """Return the messages as JSON, without a final reply, which another column replaces."""
    if is_missing(value):
        return NO_CHAT
    messages = _parse_messages(value)
    return json.dumps(messages[:-1] if _ends_with_reply(messages) else messages)


def parse_prompt(value: object) -> tuple[str, str]:
    """Return a plain prompt and `NO_CHAT`, or an empty string and the messages as JSON."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        [value] = value  # lm-evaluation-harness stores a chat as a list that holds its JSON text
    if isinstance(value, list) or is_chat(parse_json_cell(value)):
        return "", parse_prompt_messages(value)
    return parse_string(value), NO_CHAT


def parse_prompt_messages(value: object) -> str:
    return NO_CHAT if is_missing(value) or value == NO_CHAT else json.dumps(_parse_messages(value))


def _ends_with_reply(messages: Messages) -> bool:
    return len(messages) > 1 and messages[-1]["role"] == "assistant"


def _parse_messages(value: object) -> Messages:
    chat = parse_json_cell(value)
    if not isinstance(chat, list) or not is_chat(chat):
        raise ValueError(f"{value!r:.40} is not a list of objects with role and content, in JSON")
    messages = []
    for message in chat:
        if not message.keys() & {"content", "value", "tool_calls", *REASONING_KEYS}:
            raise ValueError(f"a message has no content, only {', '.join(map(str, message))}")
        role = parse_string(message.get("role") or message.get("from")).strip().lower()
        content = extract_message_text(message)
        messages.append({"role": _ROLE_ALIASES.get(role, role), "content": content})
    return messages


def _join_parts(parts: list) -> tuple[str, str]:
    """Concatenate the reasoning parts and the text parts of a message's content."""
    reasoning = reply = ""
    for part in parts:
        if not isinstance(part, dict):
            reply += parse_string(part)
            continue
        part_type = part.get("type", "text")
        if part_type in _OUTPUT_ITEM_TYPES and isinstance(part.get("content"), list):
            item_reasoning, item_reply = _join_parts(part["content"])
            reasoning = "\n\n".join(filter(None, [reasoning, item_reasoning]))
            reply = "\n\n".join(filter(None, [reply, item_reply]))
            continue
        if part_type not in _TEXT_TYPES + _REASONING_TYPES:
            raise ValueError(f"a part of type {part_type!r:.40} is not text")
        content = part.get("text") or part.get(part_type)
        text = parse_string("".join(_join_parts(content)) if isinstance(content, list) else content)
        if part_type in _TEXT_TYPES:
            reply += text
        else:
            reasoning += text
    return reasoning, reply
