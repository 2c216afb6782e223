"""Small chat templates that write tool calls as each family does."""

_QWEN_JSON = """<tool_call>
{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}
</tool_call>"""
_QWEN_XML = """<tool_call>
<function={{ f.name }}>
{% for k, v in f.arguments.items() %}<parameter={{ k }}>
{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}
</parameter>
{% endfor %}</function>
</tool_call>"""
_MINICPM = (
    '<function name="{{ f.name }}">{% for k, v in f.arguments.items() %}<param name="{{ k }}">'
    "{% if v is string and ('<' in v or '&' in v or '\\n' in v) %}<![CDATA[{{ v }}]]>{% else %}{{ v }}{% endif %}"
    "</param>{% endfor %}</function>"
)
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_GEMMA = "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>"
_LLAMA = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'


def template(call, between="\\n", end="<|im_end|>", macros=""):
    return (
        macros + "{% if tools %}<|im_start|>system\n{{ tools | tojson }}" + end + "\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}{{ '' if loop.first else '" + between + "' }}"
        f"{call}{{% endfor %}}{end}\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TEMPLATES = {
    "qwen_json": template(_QWEN_JSON),
    "qwen_xml": template(_QWEN_XML),
    "minicpm": template(_MINICPM),
    "gemma": template(_GEMMA, between="", macros=_GEMMA_VALUE),
    "llama": template(_LLAMA),
}
# Special tokens in these families' own vocabularies
TAGS = {
    "minicpm": ["<function", "</function>", "<param", "</param>"],
    "gemma": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
}
