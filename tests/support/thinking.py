"""A tiny model whose chat template thinks, and conversations of several turns for it."""

import shutil

from nemo_ext.models.pretrained import Pretrained

# As Qwen's Thinking templates do, it opens a thought for the model, and forgets those before the last user turn.
TEMPLATE = """
{%- set roles_backwards = messages | map(attribute='role') | list | reverse | list %}
{%- set forgets_until = messages | length - roles_backwards.index('user') %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\\n' }}
    {%- if message.role == 'assistant' and loop.index > forgets_until %}
        {{- '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' }}
    {%- endif %}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {{- part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}
"""


def thinking_copy(model, folder):
    shutil.copytree(model.folder, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE.strip())
    return Pretrained(folder)


def asks(text, image=None, role="user"):
    pictures = [{"type": "image", "image": image}] if image else []
    return {"role": role, "content": [*pictures, {"type": "text", "text": text}]}


def replies(thought, text, **keys):
    return {"role": "assistant", "content": text, "reasoning_content": thought, **keys}
