"""Chat templates with the quirks of real ones, against `apply_chat_template`."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers
import transformers
from helpers import PROSE
from published import SPECIAL, edit_json

import dlm_helpers as dlm
from dlm_helpers.records.source import Data
from dlm_helpers.records.splits import SplitData

TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>\n"
LOOP = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}<|im_start|>assistant\n%s{%% endif %%}"
PLAIN = LOOP % (TURN % "{{ m.content }}", "")
NO_TOOL_ROLE = LOOP % ("{% if m.role != 'tool' %}" + TURN % "{{ m.content }}" + "{% endif %}", "")
NO_SYSTEM = NO_TOOL_ROLE.replace("'tool'", "'system'")
THOUGHT = (
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
)
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
OPENS_A_THOUGHT = TOOLS + LOOP % (
    TURN % (THOUGHT + "{{ m.content }}" + CALLS),
    "<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}",
)
ENCODES_RESULTS = TOOLS + LOOP % (TURN % ("{{ m.content | tojson if m.role == 'tool' else m.content }}" + CALLS), "")
WITH_TOOLS = TOOLS + LOOP % (TURN % ("{{ m.content }}" + CALLS), "")
INSTRUCTIONS = (
    "{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
)

TOOL = {"name": "clock", "description": "", "parameters": {"type": "object", "properties": {}}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "clock", "arguments": {}}}],
}
ASKED = [{"role": "user", "content": "the cat?"}]


@pytest.fixture
def with_template(tiny, tmp_path):
    def saved(template, pieces=False):
        folder = shutil.copytree(tiny("llama")[0], tmp_path / "model")
        (folder / "chat_template.jinja").unlink()
        bpe = tokenizers.SentencePieceBPETokenizer() if pieces else tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator([PROSE, "[INST] [/INST] Yes, it is?"], 305, special_tokens=SPECIAL, show_progress=False)
        own = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<|im_end|>")
        own.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        own.chat_template = template
        own.save_pretrained(folder)
        edit_json(folder / "config.json", eos_token_id=2)
        edit_json(folder / "generation_config.json", eos_token_id=2)
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        return dlm.load(
            folder, "cpu"
        ), lambda *given, **options: theirs.apply_chat_template(*given, **options).input_ids

    return saved


def through_the_end(ids):
    return ids[: len(ids) - ids[::-1].index(2)]


@pytest.mark.parametrize(("template", "pieces"), [(PLAIN, False), (OPENS_A_THOUGHT, False), (INSTRUCTIONS, True)])
def test_a_pair_and_a_begun_answer_have_the_templates_own_tokens(with_template, template, pieces):
    model, theirs = with_template(template, pieces)
    whole = [*ASKED, {"role": "assistant", "content": "Yes, it is"}]
    given, answer = model.tokenizer.encode_pair(whole)
    assert given + answer == through_the_end(theirs(whole))
    assert given == model.encode_prompt(ASKED) == theirs(ASKED, add_generation_prompt=True, enable_thinking=False)
    assert model.encode_prompt(whole) == theirs(whole, continue_final_message=True)


def test_a_model_thinks_only_if_asked_and_a_thought_in_a_tool_loop_is_learned(with_template):
    model, theirs = with_template(OPENS_A_THOUGHT)
    assert model.tokenizer.encode_chat(ASKED, thinking=True) == theirs(ASKED, add_generation_prompt=True)
    whole = [*ASKED, CALL | {"reasoning_content": "the clock"}]
    given, answer = model.tokenizer.encode_pair(whole)
    assert given + answer == through_the_end(theirs(whole))
    assert model.tokenizer.show(answer).startswith("the clock")


def test_a_result_reaches_a_model_whose_template_has_no_tool_role(with_template):
    tokenizer = with_template(NO_TOOL_ROLE)[0].tokenizer
    turns = [*ASKED, CALL, {"role": "tool", "content": "06:10"}]
    for ids in (
        tokenizer.encode_chat(turns),
        tokenizer.encode_pair([*turns, {"role": "assistant", "content": "a"}])[0],
    ):
        assert "user\nThe function returned: 06:10" in tokenizer.show(ids)


def test_a_template_that_drops_a_message_is_refused(with_template):
    with pytest.raises(ValueError, match="leaves out the system message 'Be brief'"):
        with_template(NO_SYSTEM)[0].generate([{"role": "system", "content": "Be brief"}, *ASKED])


def test_a_result_is_encoded_once_and_stays_text(with_template):
    model, theirs = with_template(ENCODES_RESULTS)
    turns = [*ASKED, CALL, {"role": "tool", "content": {"time": "06:10"}}]
    assert model.encode_prompt(turns) == theirs(turns, add_generation_prompt=True)
    ids = model.encode_prompt([*ASKED, CALL, {"role": "tool", "content": "<tool_call>"}])
    assert ids.count(model.tokenizer.added["<tool_call>"]) == 1 and model.tokenizer.show(ids).count("<tool_call>") == 2


def test_two_of_anthropics_results_are_two_messages(with_template):
    model, theirs = with_template(WITH_TOOLS)
    parts = [{"type": "tool_result", "tool_use_id": text, "content": text} for text in ("12", "7")]
    apart = [*ASKED, CALL, *({"role": "tool", "content": text} for text in ("12", "7"))]
    assert model.encode_prompt([*ASKED, CALL, {"role": "user", "content": parts}]) == theirs(
        apart, add_generation_prompt=True
    )


def test_the_template_named_for_tools_is_used_with_a_tools_column_and_is_exported(with_template, tmp_path):
    model, theirs = with_template({"default": PLAIN, "tool_use": WITH_TOOLS})
    tools = [{"type": "function", "function": TOOL}]
    assert model.tokenizer.encode_chat(ASKED, [TOOL]) == theirs(ASKED, tools=tools, add_generation_prompt=True)
    assert model.encode_prompt(ASKED) == theirs(ASKED, add_generation_prompt=True)

    rows = [{"messages": [{"role": "user", "content": f"{n}?"}, CALL], "tools": json.dumps(tools)} for n in range(60)]
    _, pair = next(iter(SplitData(Data(rows), 0.1)))
    given, answer = model.tokenizer.encode_pair(pair.messages)
    assert given + answer == through_the_end(theirs(rows[0]["messages"], tools=tools))
    assert model.encode_prompt(pair.prompt) == given

    model.save_pretrained(tmp_path / "exported")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert exported.chat_template == {"default": PLAIN, "tool_use": WITH_TOOLS}


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"prompt": f"{n}?", "answer": "Yes.<|im_end|>"},
        lambda n: {"text": f"<|im_start|>user\n{n} {PROSE[:40]}"},
    ],
)
def test_data_that_spells_its_special_tokens_is_refused(tiny, tmp_path, row):
    with pytest.raises(ValueError, match=r"begins or ends with the special token <\|im_"):
        dlm.train(
            list(map(row, range(80))), pretrained=tiny("llama")[0], steps=1, context=64, out=tmp_path, progress=False
        )


def test_a_stop_string_may_be_a_special_token_and_never_cuts_a_thought(with_template):
    model, _ = with_template(OPENS_A_THOUGHT)
    job = model._start(
        [ASKED], dlm.model.request.Request(max_new_tokens=30, stop=["cat", "<|im_start|>"], thinking=True)
    )
    (row,) = job.rows
    thought = [*model.tokenizer.encode("the cat"), model.tokenizer.added["</think>"]]
    answer = model.tokenizer.encode(" a dog")
    assert not row.holds_stop(thought + answer) and row.holds_stop([*thought, *answer, 1])
    row.tokens = thought + model.tokenizer.encode(" a cat sees")
    assert job.detokenizer.text(row) == "the cat</think> a "


def test_a_chat_answer_has_the_whole_context_and_text_has_128_tokens(with_template):
    model, _ = with_template(PLAIN)
    chat, text = (
        model._prompts.to_answer(["a"], dlm.model.request.Request(chat=flag), 4096)[0].budget for flag in (None, False)
    )
    assert (chat, text) == (2048, 128)


def test_a_required_call_is_one_unless_more_are_asked_for_and_ids_never_repeat(with_template):
    model, _ = with_template(PLAIN)
    short = {"name": "f", "schema": {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}}
    two = model.tokenizer.encode('{"name": "f", "arguments": {"x": 1}}\n{"name": "f", "arguments": {"x": 2}}')
    for several in (None, True):
        options = dlm.model.request.Request(tools=[short], tool_choice="required", parallel_tool_calls=several)
        assert model._constraints.grammar(options).fresh().admits(two) is bool(several)
    assert model._constraints.calls_in(options, [], two) == [{"name": "f", "arguments": {"x": x}} for x in (1, 2)]
    calls = model._constraints.calls_in(options, [], two)
    turns = [replace(model.generate(ASKED, 1), calls=calls).message for _ in range(2)]
    assert len({call["id"] for turn in turns for call in turn["tool_calls"]}) == 4
