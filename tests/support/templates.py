"""Chat templates in the styles of well-known models, written with the tiny tokenizer's special tokens."""

from tests.support.tiny import CHATML

STYLES = {
    "chatml": CHATML,
    # Writes its own start token, and trims each turn.
    "llama3": (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '</s>\n\n' + m.content | trim + '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant</s>\n\n' }}{% endif %}"
    ),
    # Has no generation prompt, and shows the system message only while the question is the last turn.
    "mistral": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
        "{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content + '</s>' }}{% endif %}{% endfor %}"
    ),
    # Refuses a system message, and speakers who do not alternate.
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system role here') }}{% endif %}"
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Take turns') }}{% endif %}"
        "{{ '<|im_start|>' + ('user' if m.role == 'user' else 'model') + '\n' + m.content + '<|im_end|>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>model\n' }}{% endif %}"
    ),
    # Keeps the reasoning of the last turn only.
    "qwen3": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' and loop.last %}"
        "{{ '<think>' + m.get('reasoning_content', '') + '</think>' }}{% endif %}"
        "{{ m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
}
