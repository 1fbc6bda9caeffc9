"""Chat templates of our own that write tools and reasoning as each family's do, and the text of their calls."""

import json

_GLM = """<s>{% if tools %}<|system|>{{ tools | tojson }}{% endif %}
{% for m in messages %}
<|{{ m.role }}|>{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key>GAP<arg_value>
{{- value if value is string else value | tojson }}</arg_value>{% endfor %}</tool_call>{% endfor %}
{% endfor %}
<|assistant|>"""
_OFF = "enable_thinking is defined and not enable_thinking"
# It refuses what Qwen3.5's does, and has Qwen3.6's switch for the reasoning of earlier turns.
_QWEN = r"""{% set roles = messages | map(attribute='role') | list %}
{{- raise_exception('no user') if 'user' not in roles }}{{ raise_exception('late system') if 'system' in roles[1:] }}
{{- tools | tojson if tools }}
{%- for m in messages %}
{% set inline = m.reasoning_content is undefined and '</think>' in m.content %}
{% set halves = m.content.replace('<think>', '').split('</think>') %}
{% set thought, said = halves if inline else (m.reasoning_content, m.content) %}
<s>{{ m.role }}
{% if m.role == 'assistant' and (preserve_thinking or 'user' not in roles[loop.index:]) %}
<think>
{{ thought | trim }}
</think>

{% endif %}
{{ said | trim }}{{ '\n\n' if said | trim and m.tool_calls }}
{%- for call in m.tool_calls or [] %}{{ '\n' if not loop.first }}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}
<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}</s>
{% endfor %}
<s>assistant
<think>{{ '\n\n</think>\n\n' if enable_thinking is false else '\n' }}"""
TEMPLATES = {
    "glm-4.7": _GLM.replace("GAP", "") + f"{{{{ '</think>' if {_OFF} else '<think>' }}}}",
    "glm-4.5": _GLM.replace("GAP", "\n") + f"{{{{ '<think></think>' if {_OFF} }}}}",
    "minimax": """<s>{{ messages[0].content if messages[0].role == 'system' }}{{ tools | tojson if tools }}</s>
{% for m in messages if m.role != 'system' %}
{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- if m.tool_calls %}<minimax:tool_call>{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}</s>
{% endfor %}
assistant:<think>{{ '\\n' }}""",
    "qwen3.5": _QWEN,
}
_PLAIN = """<s>{{ tools | tojson if tools }}
{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}
<|assistant|>"""
# Those of models that write their calls in JSON, and do not reason.
JSON_TEMPLATES = {
    "hermes": "{# <tool_call> #}" + _PLAIN,
    "llama-3": "{# ipython, parameters #}" + _PLAIN,
    "described": "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}<|assistant|>",
}
NS = "]<]minimax[>["
MINIMAX_M3 = {
    "minimax-m3": """{# ]<]minimax[>[ #}<s>{{ thinking_mode or 'adaptive' }}{{ tools | length if tools }}</s>
{% for m in messages %}
{{ m.role }}:{{ '<mm:think>' + m.reasoning_content if m.reasoning_content }}{{ '</mm:think>' if m.role == 'assistant' }}
{{- m.content }}{{ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls }}</s>
{% endfor %}
assistant:{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '\\n') }}"""
}
TAGGED = list(TEMPLATES)
ALL_TEMPLATES = TEMPLATES | JSON_TEMPLATES | MINIMAX_M3


def elements(value):
    """As MiniMax-M3 writes a value, but for a null, which its template leaves out."""
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else [("item", each) for each in value]
        return "".join(f"{NS}<{key}>{elements(each)}{NS}</{key}>" for key, each in pairs)
    return value if isinstance(value, str) else json.dumps(value)


def written(family, calls):
    """`calls` are pairs of a name and arguments."""

    def bare(value):
        as_python = family == "qwen3.5" and not isinstance(value, list | dict)
        return value if as_python or isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def arguments(form, values):
        return "".join(form.format(key, bare(value)) for key, value in values.items())

    if family == "llama-3":
        return "; ".join(json.dumps({"name": name, "parameters": values}) for name, values in calls)
    if family in JSON_TEMPLATES:
        texts = (json.dumps({"name": name, "arguments": values}, ensure_ascii=False) for name, values in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)
    if family == "qwen3.5":
        form = "<parameter={}>\n{}\n</parameter>\n"
        functions = (f"<function={name}>\n{arguments(form, values)}</function>" for name, values in calls)
        return "".join(f"\n<tool_call>\n{function}\n</tool_call>" for function in functions)
    if family == "minimax-m3":
        invokes = "".join(f'{NS}<invoke name="{name}">{elements(values)}{NS}</invoke>\n' for name, values in calls)
        return f"{NS}<tool_call>\n{invokes}{NS}</tool_call>"
    if family == "minimax":
        form = '<parameter name="{}">{}</parameter>\n'
        invokes = "".join(f'<invoke name="{name}">\n{arguments(form, values)}</invoke>\n' for name, values in calls)
        return f"\n<minimax:tool_call>\n{invokes}</minimax:tool_call>"
    gap = "\n" * (family == "glm-4.5")
    form = f"<arg_key>{{}}</arg_key>{gap}<arg_value>{{}}</arg_value>{gap}"
    return "".join(f"{gap}<tool_call>{name}{gap}{arguments(form, values)}</tool_call>" for name, values in calls)


def tool(name, required=None, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": required or []}
    function = {"name": name, "parameters": parameters} | ({"strict": True} if strict else {})
    return {"type": "function", "function": function}
