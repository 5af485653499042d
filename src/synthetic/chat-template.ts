/** Marks turns, thinking and tool calls as the real model does, so that the same reply parser serves both. */
export const CHAT_TEMPLATE = String.raw`{%- macro text_of(content) -%}
  {%- if content is string -%}
    {{- content -}}
  {%- elif content -%}
    {%- for part in content -%}
      {%- if part.type == 'image' -%}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
      {%- elif part.text is defined -%}
        {{- part.text -}}
      {%- else -%}
        {{- raise_exception('A synthetic pack takes text and images only.') -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}

{%- if not messages -%}
  {{- raise_exception('The conversation is empty.') -}}
{%- endif -%}

{%- if tools -%}
  {{- '<|im_start|>system\nThese tools can be called.\n<tools>\n' -}}
  {%- for tool in tools -%}
    {{- (tool | tojson) + '\n' -}}
  {%- endfor -%}
  {{- '</tools><|im_end|>\n' -}}
{%- endif -%}

{%- for turn in messages -%}
  {%- set text = text_of(turn.content) | trim -%}
  {%- if turn.role in ['system', 'user'] -%}
    {{- '<|im_start|>' + turn.role + '\n' + text -}}
  {%- elif turn.role == 'tool' -%}
    {{- '<|im_start|>user\n<tool_response>\n' + text + '\n</tool_response>' -}}
  {%- elif turn.role == 'assistant' -%}
    {%- set thought = text_of(turn.reasoning_content) | trim -%}
    {{- '<|im_start|>assistant\n<think>\n' + thought + '\n</think>\n\n' + text -}}
    {%- for entry in turn.tool_calls or [] -%}
      {%- set request = entry.function or entry -%}
      {%- if not loop.first -%}
        {{- '\n' -}}
      {%- elif text -%}
        {{- '\n\n' -}}
      {%- endif -%}
      {{- '<tool_call>\n<function=' + request.name + '>\n' -}}
      {%- for key, value in (request.arguments or {}) | items -%}
        {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' -}}
      {%- endfor -%}
      {{- '</function>\n</tool_call>' -}}
    {%- endfor -%}
  {%- else -%}
    {{- raise_exception('The role ' + turn.role + ' is not system, user, assistant or tool.') -}}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}

{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n<think>\n' -}}
  {%- if enable_thinking is defined and not enable_thinking -%}
    {{- '\n</think>\n\n' -}}
  {%- endif -%}
{%- endif -%}
`;
