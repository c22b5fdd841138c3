"""What `--chat-template` names: a file of Jinja, or the built-in ChatML."""

from mmbpe.errors import Error, UsageError
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path

CHATML_NAME = "chatml"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# What ChatML has no place for is refused, where leaving it out would pass in silence.
CHATML = r"""
{%- if tools %}{{ raise_exception('ChatML has no place for tools.') }}{% endif %}
{%- for message in messages %}
    {%- if message['tool_calls'] %}
        {{- raise_exception('ChatML has no place for tool calls.') }}
    {%- endif %}
    {%- set turn = namespace(text=message['content'] or '') %}
    {%- if turn.text is not string %}
        {%- if turn.text | rejectattr('type', 'equalto', 'text') | list %}
            {{- raise_exception('ChatML has no place for content other than text.') }}
        {%- endif %}
        {%- set turn.text = turn.text | map(attribute='text') | join %}
    {%- endif %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if message['role'] == 'assistant' %}
        {%- generation %}{{ turn.text + '<|im_end|>' }}{% endgeneration %}
    {%- else %}
        {{- turn.text + '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


def read_chat_template(source: StrPath) -> str:
    """The Jinja of `chatml`, or of a file."""
    if source == CHATML_NAME:
        return CHATML
    if isinstance(source, str) and ("{%" in source or "{{" in source):
        raise UsageError("--chat-template takes a file or chatml. Save the template in a file.")
    path = user_path(source)
    try:
        with explained_os_errors(path):
            template = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8. Save the chat template in that encoding.") from None
    if "messages" not in template or template.lstrip().startswith(('{"', "{\n")):
        raise Error(
            f"{path} is not a chat template. Give a file of Jinja that renders `messages`, such "
            "as a model's chat_template.jinja."
        )
    return template
